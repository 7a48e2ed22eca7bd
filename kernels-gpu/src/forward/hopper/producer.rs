//! The warps that schedule and load. Each operand has its own, so that none waits behind another's
//! full ring.

use core::hint::select_unpredictable;
use core::mem::replace;

use super::{Config, KTile, QTile, Shared, VTile};
use crate::abi::{Forward, MAX_ROWS, PANEL_COLUMNS, Problem};
use crate::attention::{Items, Work};
use crate::isa::barrier::MBarrier;
use crate::isa::tma::Map;
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{Half, thread};
use crate::tile::{Barrier, Cluster, Extent, SharedTile};

/// The loader of K asks the scheduler for more work when this few keys are left to load, which hides
/// the drawing of the work and the loading of its Q. Drawing any earlier would balance the blocks worse.
const KEYS_LEFT_WHEN_ASKING: u32 = 384;

/// Draws the cluster's work, and tells the block's other warps.
pub fn schedule<C: Config>(params: &Forward, mut shared: Shared<C>, k_map: Map, v_map: Map) {
    let Problem { queries, keys, pages, .. } = &params.problem;
    if params.reads_keys_once() {
        prefetch_first_blocks::<C>(params, k_map, v_map);
    }
    // Where nothing on the device decides it, the first tile is found while earlier kernels run.
    if queries.is_on_device() || keys.is_on_device() || pages.table != 0 {
        thread::wait_for_earlier_kernels();
        // The prefetch may have left stale lengths and page numbers in L1.
        thread::device_fence();
    }
    for item in Items::new(&params.schedule, C::CLUSTER, shared.announcer) {
        let Some(work) = Work::of_item(params, item, C::Keys::LEN) else { continue };
        shared.work.acquire().send_work(Some(work));
        Barrier::MoreWork.wait();
        // The kernel before this one zeroes the counter.
        thread::wait_for_earlier_kernels();
    }
    shared.work.acquire().send_work(None);
}

/// Loads K.
pub fn load_keys<C: Config>(params: &Forward, mut shared: Shared<C>, map: Map) {
    while let Some((work, message)) = shared.work.next_work() {
        message.release();
        let mut has_asked = false;
        for_each_block::<C>(&params.problem, &work, map, |block| {
            shared.k.acquire().fill(|tile, done| block.copy_to(tile, done, C::CLUSTER));
            if !has_asked && block.first_key + C::Keys::LEN + KEYS_LEFT_WHEN_ASKING >= work.key_end
            {
                Barrier::MoreWork.arrive();
                has_asked = true;
            }
        });
    }
}

/// Loads V. Whatever follows a sequence in memory must not stay in its last block: the mask hides
/// such keys, but a weight of 0 would not hide a NaN in their values.
pub fn load_values<C: Config>(params: &Forward, mut shared: Shared<C>, map: Map) {
    while let Some((work, message)) = shared.work.next_work() {
        message.release();
        for_each_block::<C>(&params.problem, &work, map, |block| {
            let rows = rows_left(&params.problem, &work, block.first_key);
            // The wait for a block that will be patched counts on this warp's own copies alone.
            let cluster = if rows < C::Keys::LEN { Cluster::LONE } else { C::CLUSTER };
            let copy = |tile, done| block.copy_to(tile, done, cluster);
            shared.v.acquire().fill_rows(rows, &mut shared.v_patch, copy);
        });
    }
}

/// Brings the first keys and values into L2 while earlier kernels may still run. What it reads of
/// lengths and pages may then be stale, which is harmless: it is clamped, and only a hint.
fn prefetch_first_blocks<C: Config>(params: &Forward, k_map: Map, v_map: Map) {
    let problem = &params.problem;
    let item = thread::block_idx_x() / C::CLUSTER.blocks;
    let Some(work) = Work::of_item(params, item, C::Keys::LEN) else { return };
    let offset = lane_id() * problem.pages.chunk_rows.get();
    let key = work.key_begin + offset;
    if offset < C::TILE.stages * C::Keys::LEN && key < work.key_end {
        let (entry, row) = problem.pages.locate(work.keys, key);
        let corner = |panel: u32| [panel * PANEL_COLUMNS, row, work.kv_head(problem), entry];
        (0..KTile::<C>::PANELS).for_each(|panel| k_map.prefetch_4d(corner(panel)));
        (0..VTile::<C>::PANELS).for_each(|panel| v_map.prefetch_4d(corner(panel)));
    }
    sync_warp();
}

/// Loads each row group of Q.
pub fn load_queries<C: Config>(
    Forward { schedule, .. }: &Forward,
    mut shared: Shared<C>,
    map: Map,
) {
    let rows = schedule.queries_per_group * schedule.heads_per_tile.get();
    let panels = 0..QTile::<C>::PANELS;
    // Idle rows have no result, but their weights still have a vote.
    shared.q.zero_rows_from(rows);
    while let Some((work, message)) = shared.work.next_work() {
        message.release();
        let corner = |group: u32, panel: u32| {
            let offset = C::CLUSTER.dealt(group) * schedule.queries_per_group;
            let query = work.queries.start + work.first_query + offset;
            [panel * PANEL_COLUMNS, work.first_head, query, work.queries.entry]
        };
        // A lone buffer comes free just before it is needed again: too late for a trip to memory.
        if C::TILE.q_stages() == 1 && lane_id() == 0 {
            for group in 0..C::TILE.row_groups() {
                panels.clone().for_each(|panel| map.prefetch_4d(corner(group, panel)));
            }
        }
        sync_warp();
        for group in 0..C::TILE.row_groups() {
            let (tile, done) = shared.q.acquire().expect(panels.end * rows * QTile::<C>::ROW_BYTES);
            thread::wait_for_earlier_kernels();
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

/// Goes through the blocks of K or V for `work`: the same number for each key group, and at least
/// one, so that the consumers need no special case. Those past its keys are zeros.
fn for_each_block<C: Config>(
    problem: &Problem,
    work: &Work,
    map: Map,
    mut load: impl FnMut(Block),
) {
    let (pages, head) = (&problem.pages, work.kv_head(problem));
    let row_in_block = lane_id() * pages.chunk_rows.get();
    let mut first_key = work.key_begin;
    let mut next_page = pages.look_up(work.keys, first_key + row_in_block);
    loop {
        for _ in 0..C::TILE.key_groups {
            let key = first_key + row_in_block;
            // The next block's page number is on its way while this one waits for a stage.
            let page = replace(&mut next_page, pages.look_up(work.keys, key + C::Keys::LEN));
            let (entry, row) = pages.locate_in(page, work.keys, key);
            // Out of bounds, the copy engine writes zeros.
            let row = select_unpredictable(key < work.key_end, row, MAX_ROWS);
            load(Block { first_key, map, row_in_block, source: [row, head, entry] });
            first_key += C::Keys::LEN;
        }
        if first_key >= work.key_end {
            break;
        }
    }
}

/// A block of K or V. Each lane copies one chunk of its rows. There is one chunk for each member of
/// the cluster, unless pages are smaller.
struct Block {
    first_key: u32,
    map: Map,
    /// Where this lane's chunk starts; past the end if it has none.
    row_in_block: u32,
    /// The row, head and batch entry of that chunk.
    source: [u32; 3],
}

impl Block {
    /// The members of `cluster` take the chunks in turn, and copy each to all of them.
    fn copy_to<E: Half, R: Extent, D: Extent>(
        &self,
        tile: SharedTile<E, R, D>,
        done: MBarrier,
        cluster: Cluster,
    ) {
        let [row, head, entry] = self.source;
        // As late as can be, so that the first copy starts the moment that it may.
        thread::wait_for_earlier_kernels();
        if self.row_in_block < R::LEN && cluster.is_dealt(lane_id()) {
            for panel in 0..SharedTile::<E, R, D>::PANELS {
                let to = tile.panel_row(panel, self.row_in_block);
                let corner = [panel * PANEL_COLUMNS, row, head, entry];
                // SAFETY: the stage is ours to fill, and the box is this lane's part of a panel.
                unsafe {
                    match cluster.blocks {
                        1 => self.map.load_4d(to, corner, done),
                        blocks => self.map.multicast_4d(to, corner, done, (1 << blocks) - 1),
                    }
                }
            }
        }
    }
}

/// How many rows from `first_key` on are the sequence's, if other rows follow them in the tensor.
fn rows_left(problem: &Problem, work: &Work, first_key: u32) -> u32 {
    let ends_with_tensor =
        problem.pages.table == 0 && work.keys.start + work.keys.len == problem.keys.rows;
    if ends_with_tensor || first_key >= work.key_end { u32::MAX } else { work.keys.len - first_key }
}
