//! Which part of the gradients each warp computes, and how that reaches global memory.

use core::marker::PhantomData;

use super::Config;
use crate::abi::{Backward, Strips, View};
use crate::attention::{KeyWork, Step};
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{global, thread};
use crate::tile::{Accumulator, Extent, Place, per_row, uniform};

/// One warp's part of a tile.
///
/// Warps take 16 rows each: of keys for dK and dV, and of queries for dQ. Where the rows run out,
/// the next warps start again from the top, on the next columns. Warps with the same keys compute
/// the same scores, which is the price of a head too wide for one warp's registers.
#[derive(Clone, Copy)]
pub struct Share<C> {
    /// The first of its keys, counted within the block.
    pub key_row: u32,
    /// Its first column of dK.
    pub dk_column: u32,
    /// Its first column of dV.
    pub dv_column: u32,
    /// The first of its queries, counted within the block.
    pub query_row: u32,
    /// Its first column of dQ.
    pub dq_column: u32,
    config: PhantomData<C>,
}

impl<C: Config> Share<C> {
    /// This warp's. Asking at each use saves the registers that would hold all that follows from it.
    pub fn own() -> Self {
        Self::of_warp(thread::thread_idx_x() / 32)
    }

    /// That of any of `warps` consecutive warps.
    pub fn of_warp(warp: u32) -> Self {
        let row = 16 * (warp % C::TILE.warps);
        Self {
            key_row: row % C::Keys::LEN,
            dk_column: row / C::Keys::LEN * C::DkColumns::LEN,
            dv_column: row / C::Keys::LEN * C::DvColumns::LEN,
            query_row: row % C::Queries::LEN,
            dq_column: row / C::Queries::LEN * C::TILE.dq_pieces() * C::DqColumns::LEN,
            config: PhantomData,
        }
    }

    /// Whether it is the one that hands its keys' `dSᵀ` to the other warps.
    pub fn shares_ds(&self) -> bool {
        self.dk_column == 0
    }

    /// Has `add` add one `piece` of a step's dQ to the dump at the address that it is given. If the order is to be
    /// fixed, that is after the block of keys before this one has, and `flush` must then wait for it
    /// to be done. The whole warp must call it.
    pub fn add_dq(
        &self,
        strips: &Strips,
        first_key: u32,
        step: Step,
        piece: u32,
        add: impl FnOnce(u64),
        flush: impl FnOnce(),
    ) {
        let strip = step.strip + self.query_row / Strips::ROWS;
        let column = self.dq_column + piece * C::DqColumns::LEN;
        let turn = strips.turn_at(strip, column);
        // Those blocks were drawn earlier, so they are running or done, and never wait for this one.
        if uniform(step.turn) != 0 {
            // SAFETY: a step has a turn only if the workspace has.
            while unsafe { global::load_acquire(turn) } < step.turn {}
            sync_warp();
        }
        add(strips.sums_at(strip, column));
        if strips.turns != 0 {
            flush();
            sync_warp();
            // SAFETY: there is a turn for each strip and each warp's columns.
            unsafe {
                global::raise_releasing_if(lane_id() == 0, turn, first_key / C::Keys::LEN + 1)
            }
        }
    }

    /// Writes dK and dV for those of its keys that exist. The whole warp must call it.
    pub fn store(
        &self,
        Backward { problem, gradients, .. }: &Backward,
        work: &KeyWork,
        mut dk: Accumulator<C::DkColumns>,
        dv: Accumulator<C::DvColumns>,
    ) {
        dk.scale_rows([problem.scale; 2]);
        self.store_columns(work, &gradients.dv, problem.dim_v, self.dv_column, dv);
        self.store_columns(work, &gradients.dk, problem.dim_qk, self.dk_column, dk);
        sync_warp();
    }

    fn store_columns<N: Extent>(
        &self,
        work: &KeyWork,
        to: &View,
        dim: u32,
        first_column: u32,
        tile: Accumulator<N>,
    ) {
        let keys = per_row(|row| work.first_key + self.key_row + Place::rows()[row]);
        let addresses = per_row(|row| {
            to.at(work.keys.entry, work.keys.start + keys[row], work.kv_head)
                + 2 * first_column as u64
        });
        let columns =
            per_row(
                |row| if keys[row] < work.keys.len { dim.saturating_sub(first_column) } else { 0 },
            );
        // SAFETY: these columns of a key that exists lie within the gradient, and are this quad's.
        unsafe { tile.store_rounded::<C::Element>(addresses, columns) }
    }
}
