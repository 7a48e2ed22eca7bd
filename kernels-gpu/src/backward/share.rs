//! Which part of the gradients each warp computes, and how that reaches global memory.

use core::marker::PhantomData;

use super::key_rows::{Gradient, KeyRows, wait_for};
use super::strips::QueryRows;
use super::{Config, DsTile, KeyGradients, Panel};
use crate::abi::{Backward, Strips};
use crate::attention::{KeyWork, Step};
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{global, thread};
use crate::tile::{Accumulator, Extent, Operand, uniform, warp_index};

/// One warp's part of a tile.
///
/// Warps take one or two strips of 16 rows each: of keys for dK and dV, and of queries for dQ. Where
/// the rows run out, the next warps start again from the top, on the next columns. Warps with the
/// same keys need the same scores, which they either trade or all compute.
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
    const DQ_PANELS: u32 = C::TILE.dq_panels() / C::DQ_STRIPS;

    /// This warp's. Asking at each use saves the registers that would hold all that follows from it.
    pub fn own() -> Self {
        Self::of_warp(thread::thread_idx_x() / 32)
    }

    /// That of a warpgroup's first warp, where the warpgroup's products start.
    pub fn of_warpgroup(group: u32) -> Self {
        Self::of_warp(4 * group)
    }

    /// The same for this warp's warpgroup. The whole warp must call it.
    pub fn of_own_warpgroup() -> Self {
        Self::of_warpgroup(warp_index() / 4)
    }

    /// That of any of `warps` consecutive warps.
    fn of_warp(warp: u32) -> Self {
        let row = 16 * C::STRIPS * (warp % C::TILE.warps);
        let dq_row = row / (C::STRIPS / C::DQ_STRIPS);
        Self {
            key_row: row % C::Keys::LEN,
            dk_column: row / C::Keys::LEN * C::DkColumns::LEN,
            dv_column: row / C::Keys::LEN * C::DvColumns::LEN,
            query_row: dq_row % C::Queries::LEN,
            dq_column: dq_row / C::Queries::LEN * Self::DQ_PANELS * Panel::LEN,
            config: PhantomData,
        }
    }

    /// The part of it that starts with its `nth` strip of keys, and of queries.
    pub fn strip(&self, nth: usize) -> Self {
        let rows = 16 * nth as u32;
        Self { key_row: self.key_row + rows, query_row: self.query_row + rows, ..*self }
    }

    /// The first column of each panel of dQ that it computes.
    pub fn dq_panels(&self) -> impl Iterator<Item = u32> + use<C> {
        let first = self.dq_column;
        (0..Self::DQ_PANELS).map(move |panel| first + panel * Panel::LEN)
    }

    /// Stores its keys' `dSᵀ` for the queries from `query_row` on, unless another warp with the same
    /// keys does. The whole warp must call it.
    ///
    /// # Safety
    /// No warp may be reading the tile.
    pub unsafe fn store_ds(
        &self,
        tile: DsTile<C>,
        query_row: u32,
        ds: &Operand<C::Element, C::Part>,
    ) {
        if C::TILE.warps_per_key(C::STRIPS) == 1 || uniform(self.dk_column) == 0 {
            // SAFETY: the caller vouches for the tile, and these rows are this warp's.
            unsafe { tile.store_rows(self.key_row, query_row, ds) }
        }
    }

    /// Adds the panel of a step's dQ from `column` on to the sums. The whole warp must call it.
    pub fn add_dq(
        &self,
        strips: &Strips,
        work: &KeyWork,
        step: Step,
        column: u32,
        dq: &Accumulator<Panel>,
    ) {
        let columns = strips.columns_from(column);
        let strip = self.wait_for_turn(strips, step, column);
        // SAFETY: the sums are aligned, and this kernel only adds to them.
        unsafe { dq.add_to_dump(strips.sums_at(strip, column), columns) }
        if let Some(turn) = strips.turn_of(strip, column) {
            // SAFETY: that is a turn.
            unsafe { Self::pass_turn(work, lane_id() == 0, turn) }
        }
    }

    /// Writes that panel instead, where no other block of keys adds to it.
    pub fn store_dq(
        &self,
        params: &Backward,
        work: &KeyWork,
        step: Step,
        column: u32,
        dq: Accumulator<Panel>,
    ) {
        let rows = QueryRows::new(work.queries, step.first_query + self.query_row, step.head);
        rows.store_dq::<C::Element, _>(params, column, dq);
        sync_warp();
    }

    /// Waits until the step may add to that panel, and returns its strip. The whole warp must call it.
    pub fn wait_for_turn(&self, strips: &Strips, step: Step, column: u32) -> u32 {
        let strip = step.strip + self.query_row / Strips::ROWS;
        let has_turn = column < strips.columns;
        let turn = strips.turn_at(strip, column);
        // Those blocks were drawn earlier, so they are running or done, and never wait for this one.
        // SAFETY: a step has a turn only if the workspace has.
        unsafe { wait_for(turn, if has_turn { step.turn } else { 0 }) };
        strip
    }

    /// Lets later blocks of keys add to a panel, in each lane that `has_turn`. The whole warp must
    /// call it, once its own additions are done.
    ///
    /// # Safety
    /// In those lanes, `turn` must be a panel's.
    pub unsafe fn pass_turn(work: &KeyWork, has_turn: bool, turn: u64) {
        sync_warp();
        let blocks_past = work.first_key / C::Keys::LEN + 1;
        // SAFETY: the caller vouches for the turn.
        unsafe { global::raise_releasing_if(has_turn, turn, blocks_past) }
        sync_warp();
    }

    /// Hands in its dK and dV. The whole warp must call it.
    pub fn store(
        &self,
        params: &Backward,
        work: &KeyWork,
        KeyGradients { dk, dv }: KeyGradients<C>,
    ) {
        let rows = KeyRows { params, work, key_row: self.key_row };
        rows.in_turn(C::TILE.warps * C::STRIPS, |slot| {
            rows.put::<C::Element, _>(slot, Gradient::Dv, self.dv_column, dv);
            rows.put::<C::Element, _>(slot, Gradient::Dk, self.dk_column, dk);
        });
    }
}
