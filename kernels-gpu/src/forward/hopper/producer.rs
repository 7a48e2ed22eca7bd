//! The warps that load. Each operand has its own, so that none waits behind another's full ring.

use super::{Config, QTile, Shared};
use crate::abi::{Forward, MAX_ROWS, PANEL_COLUMNS, Problem};
use crate::attention::{Items, Work};
use crate::isa::tma::Map;
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{Half, thread};
use crate::tile::{Extent, Patch, Ring, SharedTile};

/// Draws the block's work, tells the other warps, and loads K.
///
/// The loader of K is the first to finish with a tile, just far enough ahead of the consumers to
/// hide the drawing of the next. Drawing any earlier would balance the blocks worse.
pub fn schedule_and_load_keys<C: Config>(params: &Forward, mut shared: Shared<C>, map: Map) {
    let problem = &params.problem;
    // Where nothing on the device decides it, the first tile is found while earlier kernels run.
    if problem.queries.is_on_device() || problem.keys.is_on_device() {
        thread::wait_for_earlier_kernels();
    }
    for item in Items::new(&params.schedule) {
        let Some(work) = Work::of_item(params, item, C::Keys::LEN) else { continue };
        shared.work.acquire().send_work(Some(work));
        load_blocks(problem, &work, &mut shared.k, map, None);
    }
    shared.work.acquire().send_work(None);
}

/// Loads V. Whatever follows a sequence in memory must not stay in its last block: the mask hides
/// such keys, but a weight of 0 would not hide a NaN in their values.
pub fn load_values<C: Config>(params: &Forward, mut shared: Shared<C>, map: Map) {
    while let Some((work, message)) = shared.work.next_work() {
        message.release();
        load_blocks(&params.problem, &work, &mut shared.v, map, Some(&mut shared.v_patch));
    }
}

/// Loads each consumer warpgroup's rows of Q.
pub fn load_queries<C: Config>(
    Forward { schedule, .. }: &Forward,
    mut shared: Shared<C>,
    map: Map,
) {
    let rows = schedule.queries_per_group * schedule.heads_per_tile.get();
    let panels = 0..QTile::<C>::PANELS;
    while let Some((work, message)) = shared.work.next_work() {
        message.release();
        let corner = |group: u32, panel: u32| {
            let query = work.queries.start + work.first_query + group * schedule.queries_per_group;
            [panel * PANEL_COLUMNS, work.first_head, query, work.queries.entry]
        };
        thread::wait_for_earlier_kernels();
        // A buffer comes free only just before it is needed again: too late for a trip to memory.
        if lane_id() == 0 {
            for group in 0..C::TILE.consumers() {
                panels.clone().for_each(|panel| map.prefetch_4d(corner(group, panel)));
            }
        }
        sync_warp();
        for group in 0..C::TILE.consumers() {
            let (tile, done) = shared.q.acquire().expect(panels.end * rows * QTile::<C>::ROW_BYTES);
            if lane_id() == 0 {
                for panel in panels.clone() {
                    // SAFETY: the stage is ours to fill, and the box is at most one panel.
                    unsafe { map.load_4d(tile.panel_row(panel, 0), corner(group, panel), done) }
                }
            }
            sync_warp();
        }
    }
}

/// Loads the blocks of K or V for `work`. Work without keys gets one block of zeros, so that the
/// consumers need no special case. With a `patch`, rows past the sequence's end become zeros too.
///
/// Each lane copies one chunk of rows: lane 0 the whole block, unless pages are smaller.
fn load_blocks<E: Half, Keys: Extent, Dim: Extent>(
    problem: &Problem,
    work: &Work,
    ring: &mut Ring<SharedTile<E, Keys, Dim>>,
    map: Map,
    mut patch: Option<&mut Patch>,
) {
    let head = work.kv_head(problem);
    let row_in_block = lane_id() * problem.pages.chunk_rows.get();
    let mut first_key = work.key_begin;
    thread::wait_for_earlier_kernels();
    loop {
        let key = first_key + row_in_block;
        let is_needed = row_in_block < Keys::LEN && key < work.key_end;
        // Out of bounds, the copy engine writes zeros.
        let (entry, row) =
            if is_needed { problem.pages.locate(work.keys, key) } else { (0, MAX_ROWS) };
        let copy = |tile: SharedTile<E, Keys, Dim>, done| {
            if row_in_block < Keys::LEN {
                for panel in 0..SharedTile::<E, Keys, Dim>::PANELS {
                    let corner = [panel * PANEL_COLUMNS, row, head, entry];
                    // SAFETY: the stage is ours to fill, and the box is this lane's part of a panel.
                    unsafe { map.load_4d(tile.panel_row(panel, row_in_block), corner, done) }
                }
            }
        };
        match &mut patch {
            Some(patch) => {
                ring.acquire().fill_rows(rows_left(problem, work, first_key), patch, copy)
            }
            None => ring.acquire().fill(copy),
        }
        first_key += Keys::LEN;
        if first_key >= work.key_end {
            break;
        }
    }
}

/// How many rows from `first_key` on are the sequence's, if other rows follow them in the tensor.
fn rows_left(problem: &Problem, work: &Work, first_key: u32) -> u32 {
    let ends_with_tensor =
        problem.pages.table == 0 && work.keys.start + work.keys.len == problem.keys.rows;
    if ends_with_tensor { u32::MAX } else { work.keys.len - first_key }
}
