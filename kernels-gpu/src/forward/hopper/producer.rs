//! The warps that load. Each operand has its own, so that none waits behind another's full ring.

use super::{Config, QTile, Shared};
use crate::abi::{Forward, PANEL_COLUMNS, Problem};
use crate::attention::{Items, Work};
use crate::isa::tma::Map;
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{Half, thread};
use crate::tile::{Buffer, Extent, Ring, SharedTile};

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
        load_blocks(problem, &work, &mut shared.k, map);
    }
    shared.work.acquire().send_work(None);
}

/// Loads V.
pub fn load_values<C: Config>(params: &Forward, mut shared: Shared<C>, map: Map) {
    while let Some((work, message)) = shared.work.next_work() {
        message.release();
        load_blocks(&params.problem, &work, &mut shared.v, map);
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

/// Loads the blocks of K or V for `work`, with zeros past its last key. Work without keys gets one
/// block of zeros, so that the consumers need no special case.
///
/// Each lane copies one chunk of rows: lane 0 the whole block, unless pages are smaller.
fn load_blocks<E: Half, Keys: Extent, Dim: Extent>(
    problem: &Problem,
    work: &Work,
    ring: &mut Ring<SharedTile<E, Keys, Dim>>,
    map: Map,
) {
    let head = work.kv_head(problem);
    let chunk_rows = problem.pages.chunk_rows.get();
    let row_in_block = lane_id() * chunk_rows;
    let mut first_key = work.key_begin;
    thread::wait_for_earlier_kernels();
    loop {
        let key = first_key + row_in_block;
        let rows = if row_in_block < Keys::LEN {
            work.key_end.saturating_sub(key).min(chunk_rows)
        } else {
            0
        };
        let (entry, row) = if rows > 0 { problem.pages.locate(work.keys, key) } else { (0, 0) };

        let (tile, done) = ring.acquire().expect(SharedTile::<E, Keys, Dim>::BYTES);
        if row_in_block < Keys::LEN {
            for panel in 0..SharedTile::<E, Keys, Dim>::PANELS {
                // `HopperForward::k_map` explains why this reads `rows` rows and no more.
                let corner = [panel * PANEL_COLUMNS, chunk_rows - rows, row + rows, head, entry];
                // SAFETY: the stage is ours to fill, and the box is this lane's chunk of a panel.
                unsafe { map.load_5d(tile.panel_row(panel, row_in_block), corner, done) }
            }
        }
        sync_warp();
        first_key += Keys::LEN;
        if first_key >= work.key_end {
            break;
        }
    }
}
