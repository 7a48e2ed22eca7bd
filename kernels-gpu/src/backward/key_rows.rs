//! How dK and dV reach global memory: directly, or through the slots of [`KeyShares`].

use core::hint::select_unpredictable;

use crate::abi::{Backward, KeyShares, Strips, View};
use crate::attention::{KeyWork, Slot};
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{Half, global};
use crate::tile::{Accumulator, DUMP_COLUMN_BYTES, Extent, Place, per_row, uniform};

/// One of the two gradients that a key has.
#[derive(Clone, Copy, PartialEq)]
pub enum Gradient {
    Dk,
    Dv,
}

/// The gradients of one strip of a block's keys. The whole warp must call each function.
#[derive(Clone, Copy)]
pub struct KeyRows<'a> {
    pub params: &'a Backward,
    pub work: &'a KeyWork,
    /// The strip's first key, counted within the block.
    pub key_row: u32,
}

impl KeyRows<'_> {
    /// Has `write` [put](Self::put) this warp's columns, once it is their turn. All the warps of a
    /// work item call this `calls` times between them.
    #[inline(always)]
    pub fn in_turn(self, calls: u32, write: impl FnOnce(Option<Slot>)) {
        let (shares, slot) = (&self.params.shares, self.work.slot());
        if let Some(slot) = slot {
            // SAFETY: each slot has a turn. The earlier shares were drawn earlier, so they are
            // running or done, and never wait for this one.
            unsafe { wait_for(shares.turn_at(slot.index), calls * slot.earlier_shares()) }
        }
        write(slot);
        sync_warp();
        if let Some(slot) = slot {
            // SAFETY: each slot has a turn.
            unsafe { global::count_releasing_if(lane_id() == 0, shares.turn_at(slot.index)) }
        }
        sync_warp();
    }

    /// Hands in the columns of a gradient from `first_column` on.
    #[inline(always)]
    pub fn put<E: Half, N: Extent>(
        self,
        slot: Option<Slot>,
        gradient: Gradient,
        first_column: u32,
        mut tile: Accumulator<N>,
    ) {
        if gradient == Gradient::Dk {
            tile.scale_rows([self.params.problem.scale; 2]);
        }
        let Some(slot) = slot else { return self.store::<E, N>(gradient, first_column, &tile) };
        let (dump, columns) = self.dump(slot.index, gradient, first_column);
        // SAFETY: the dump lies within the slot, and is this warp's during its turn.
        unsafe {
            if slot.earlier_shares() == 0 {
                tile.to_dump(dump, columns);
            } else {
                tile.add_to_dump(dump, columns);
            }
        }
    }

    /// Where a slot has a gradient from `first_column` on, and how many columns follow there.
    pub fn dump(self, slot: u32, gradient: Gradient, first_column: u32) -> (u64, u32) {
        let (shares, [of_dk, of_dv]) =
            (&self.params.shares, KeyShares::columns(&self.params.problem));
        let (before, columns) = if gradient == Gradient::Dk { (0, of_dk) } else { (of_dk, of_dv) };
        let strip = slot * shares.sweep.rows.get() + self.key_row / Strips::ROWS;
        let column = strip as u64 * (of_dk + of_dv) as u64 + (before + first_column) as u64;
        (shares.sums + column * DUMP_COLUMN_BYTES as u64, columns.saturating_sub(first_column))
    }

    /// Writes finished columns, for those of the keys that exist.
    pub fn store<E: Half, N: Extent>(
        self,
        gradient: Gradient,
        first_column: u32,
        tile: &Accumulator<N>,
    ) {
        let (Backward { problem, gradients, .. }, work) = (self.params, self.work);
        let keys = per_row(|row| work.first_key + self.key_row + Place::rows()[row]);
        let addresses = per_row(|row| {
            let at = |to: &View| to.at(work.keys.entry, work.keys.start + keys[row], work.kv_head);
            let (in_dk, in_dv) = (at(&gradients.dk), at(&gradients.dv));
            2 * first_column as u64 + if gradient == Gradient::Dk { in_dk } else { in_dv }
        });
        let dim = select_unpredictable(gradient == Gradient::Dk, problem.dim_qk, problem.dim_v);
        let columns =
            per_row(
                |row| if keys[row] < work.keys.len { dim.saturating_sub(first_column) } else { 0 },
            );
        // SAFETY: these columns of a key that exists lie within the gradient, and are this quad's.
        unsafe { tile.store_rounded::<E>(addresses, columns) }
    }
}

impl KeyShares {
    pub(super) fn turn_at(&self, slot: u32) -> u64 {
        self.turns + 4 * slot as u64
    }
}

/// Waits until the `u32` at `turn` has reached `awaited`. The whole warp must call it.
///
/// # Safety
/// Unless `awaited` is 0, the `u32` must only be accessed atomically while the kernel runs.
pub unsafe fn wait_for(turn: u64, awaited: u32) {
    let awaited = uniform(awaited);
    if awaited != 0 {
        // SAFETY: the caller vouches for the turn.
        while uniform(unsafe { global::load_acquire(turn) }) < awaited {}
        sync_warp();
    }
}
