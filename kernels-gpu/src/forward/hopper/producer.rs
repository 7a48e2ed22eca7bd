//! The warps that schedule and load. Each operand has its own, so that none waits behind another's
//! full ring. The rings may hold any type.

use core::mem::replace;

use super::blocks::Block;
use super::{Config, KTile, QTile, VTile, WorkBox, blocks};
use crate::abi::{Forward, Problem, Schedule};
use crate::attention::{Item, Items, KeyBlocks, Run, Work};
use crate::isa::loops::opaque;
use crate::isa::tma::Map;
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{Stored, cp_async, thread};
use crate::tile::{Announcer, Barrier, Cluster, Extent, Patch, Ring};

/// The loader of K asks the scheduler for more work when this few keys are left to load, which hides
/// the drawing of the work and the loading of its Q. Drawing any earlier would balance the blocks worse.
const KEYS_LEFT_WHEN_ASKING: u32 = 384;

/// Draws the cluster's work, and tells the block's other warps. The `maps` are those of Q, K and V,
/// and the last two hold `E`.
pub fn schedule<C: Config, E: Stored>(
    params: &Forward,
    messages: Ring<WorkBox>,
    announcer: Announcer,
    maps: [Map; 3],
) {
    schedule_and::<C, E>(params, messages, announcer, maps, |_| {});
}

/// [`schedule`], for a warp that has more to do for each work once it is `sent`.
pub fn schedule_and<C: Config, E: Stored>(
    params: &Forward,
    mut messages: Ring<WorkBox>,
    announcer: Announcer,
    maps: [Map; 3],
    sent: impl FnMut(&Work),
) {
    if C::TILE.takes_runs() && params.schedule.runs.are_given() {
        send_run::<C, E>(params, &mut messages, maps, sent);
    } else {
        let items = Items::new(&params.schedule, C::CLUSTER, announcer);
        send_items::<C, E>(params, items, &mut messages, maps, sent);
    }
    messages.acquire().send_work(None);
}

/// The work comes from numbered items.
fn send_items<C: Config, E: Stored>(
    params: &Forward,
    items: Items,
    messages: &mut Ring<WorkBox>,
    maps: [Map; 3],
    mut sent: impl FnMut(&Work),
) {
    let Forward { problem: Problem { queries, keys, pages, .. }, schedule, .. } = params;
    let is_decode = schedule.order.tiles_per_column == 1 || schedule.shares.are_given();
    let mut prefetches = is_decode && !C::TILE.listed;
    let mut is_first_sent =
        C::TILE.plans_ahead() && send_first_if_dense::<C, E>(params, messages, prefetches, maps);
    prefetches &= !is_first_sent;
    // Where nothing on the device decides it, the first tile is found while earlier kernels run.
    // Otherwise the host's numbering is a guess at it, which keeps memory busy meanwhile.
    if C::TILE.listed || queries.is_on_device() || keys.is_on_device() || pages.table != 0 {
        let number = thread::block_idx_x() / C::CLUSTER.blocks;
        if replace(&mut prefetches, false)
            && number < schedule.items_by_host
            && let Some(work) =
                Work::of(params, Item::numbered_by_host(params, number), C::Keys::LEN)
        {
            prefetch::<C, E>(params, &work, maps);
        }
        thread::wait_for_earlier_kernels();
    }
    for number in items {
        let item = Item::numbered(params, number);
        let find = if C::TILE.listed { Work::listed } else { Work::of };
        let Some(work) = find(params, item, C::Keys::LEN) else { continue };
        if !replace(&mut is_first_sent, false) {
            messages.acquire().send_work(Some(work));
        }
        if replace(&mut prefetches, false) {
            prefetch::<C, E>(params, &work, maps);
        }
        sent(&work);
        Barrier::MoreWork.wait();
        // The kernel before this one zeroes the counter.
        thread::wait_for_earlier_kernels();
    }
}

/// Sends the first item's work by a short cut if the batch is dense, and says whether it is. After a
/// kernel that lets no other start early, a small problem waits for every instruction here.
fn send_first_if_dense<C: Config, E: Stored>(
    params: &Forward,
    messages: &mut Ring<WorkBox>,
    prefetches: bool,
    maps: [Map; 3],
) -> bool {
    let Some(problem) = params.problem.if_dense() else { return false };
    let dense = Forward { problem, ..*params };
    let item = Item::numbered_by_host(&dense, thread::block_idx_x());
    let Some(work) = Work::of(&dense, item, C::Keys::LEN) else { return false };
    messages.acquire().send_work(Some(work));
    if prefetches {
        prefetch::<C, E>(&dense, &work, maps);
    }
    true
}

/// The run is found while earlier kernels may still change the lengths, and again if they have.
fn send_run<C: Config, E: Stored>(
    params: &Forward,
    messages: &mut Ring<WorkBox>,
    maps: [Map; 3],
    mut sent: impl FnMut(&Work),
) {
    let (mut run, mut is_early) = (Run::new(params), true);
    loop {
        let has_piece = run.advance(C::Keys::LEN * C::TILE.key_groups);
        // One copy of that code serves both times.
        if opaque(replace(&mut is_early, false).into()) != 0 {
            if has_piece {
                prefetch::<C, E>(params, &run.work(), maps);
            }
            thread::wait_for_earlier_kernels();
            if run.is_stale() {
                run = Run::new(params);
                continue;
            }
        }
        if has_piece {
            messages.acquire().send_work(Some(run.work()));
        }
        run.note_cut();
        if !has_piece {
            return;
        }
        sent(&run.work());
        Barrier::MoreWork.wait();
    }
}

/// Loads K.
pub fn load_keys<C: Config, E: Stored>(
    params: &Forward,
    messages: Ring<WorkBox>,
    mut ring: Ring<KTile<C, E>>,
    map: Map,
) {
    let problem = &params.problem;
    if problem.pages.are_gathered() {
        return for_each_work(messages, |work| {
            let keys = (&problem.k, problem.dim_qk);
            blocks::gather::<C, _, _>(params, work, keys, &mut ring, ask_for_more());
        });
    }
    let mut ring = ring.with_gap(|tile| tile.zero_gap(problem.dim_qk));
    for_each_work(messages, |work| {
        let mut started = ask_for_more();
        blocks::for_each::<C>(params, work, map, |block, left| {
            ring.acquire().fill(|tile, done| block.copy_to(tile, done, C::CLUSTER));
            started(left);
        });
    });
}

/// What the loader of K calls after it has started each block of a tile.
pub fn ask_for_more() -> impl FnMut(&KeyBlocks) {
    let mut has_asked = false;
    move |left| {
        if !has_asked && left.ends_within(KEYS_LEFT_WHEN_ASKING) {
            Barrier::MoreWork.arrive();
            has_asked = true;
        }
    }
}

/// Loads V.
pub fn load_values<C: Config, E: Stored>(
    params: &Forward,
    messages: Ring<WorkBox>,
    (mut ring, mut patch): (Ring<VTile<C, E>>, Patch),
    map: Map,
) {
    let problem = &params.problem;
    if problem.pages.are_gathered() {
        return for_each_work(messages, |work| {
            blocks::gather::<C, _, _>(params, work, (&problem.v, problem.dim_v), &mut ring, |_| {});
        });
    }
    let mut ring = ring.with_gap(|tile| tile.zero_gap(problem.dim_v));
    for_each_work(messages, |work| {
        blocks::for_each::<C>(params, work, map, |block, _| {
            let (rows, cluster) = rows_and_copiers::<C>(problem, work, &block);
            let copy = |tile, done| block.copy_to(tile, done, cluster);
            ring.acquire().fill_rows(rows, &mut patch, copy);
        });
    });
}

/// The rows to keep of a `block` of V, and who copies it. Whatever follows a sequence in memory must
/// not stay in its last block: the mask hides such keys, but a weight of 0 would not hide a NaN.
pub fn rows_and_copiers<C: Config>(
    problem: &Problem,
    work: &Work,
    block: &Block,
) -> (u32, Cluster) {
    let rows = rows_left(problem, work, block);
    // The wait for a block that will be patched counts on this warp's own copies alone.
    (rows, if rows < C::Keys::LEN { Cluster::LONE } else { C::CLUSTER })
}

/// The loop of a loader.
pub fn for_each_work(mut messages: Ring<WorkBox>, mut load: impl FnMut(&Work)) {
    while let Some((work, message)) = messages.next_work() {
        message.release();
        load(&work);
    }
    // No thread may end before its own copies.
    cp_async::commit();
    cp_async::wait::<0>();
}

/// Brings the queries and the first keys and values of `work` into L2, while earlier kernels may still
/// run. Lengths and pages may then be stale, which is harmless: they are clamped, and only a hint.
fn prefetch<C: Config, E: Stored>(params: &Forward, work: &Work, [q_map, k_map, v_map]: [Map; 3]) {
    let Forward { problem, schedule, .. } = params;
    let panels = QTile::<C>::PANELS.max(1);
    let (group, column) = (lane_id() / panels, lane_id() % panels * QTile::<C>::PANEL_COLUMNS);
    if C::TILE.has_roomy_loaders() && group < C::TILE.row_groups() {
        q_map.prefetch_4d(query_corner(schedule, work, group, column));
    }
    let offset = lane_id() * problem.pages.chunk_rows.get();
    let key = work.key_begin + offset;
    if offset < (C::TILE.stages + C::TILE.fp8_stages) * C::Keys::LEN && key < work.key_end {
        let (entry, row) = problem.pages.locate(work.keys, key);
        let corner =
            |panel: u32| [panel * KTile::<C, E>::PANEL_COLUMNS, row, work.kv_head(problem), entry];
        (0..KTile::<C, E>::PANELS).for_each(|panel| k_map.prefetch_4d(corner(panel)));
        (0..VTile::<C, E>::PANELS).for_each(|panel| v_map.prefetch_4d(corner(panel)));
    }
    sync_warp();
}

/// Loads each row group of Q.
pub fn load_queries<C: Config, E: Stored>(
    Forward { problem, schedule, .. }: &Forward,
    mut messages: Ring<WorkBox>,
    ring: Ring<QTile<C, E>>,
    map: Map,
) {
    let rows = schedule.queries_per_group * schedule.heads_per_group();
    let panels = 0..QTile::<C, E>::PANELS;
    let mut ring = ring.with_gap(|tile| tile.zero_gap(problem.dim_qk));
    // Idle rows have no result, but their weights still have a vote.
    ring.zero_rows_from(rows);
    while let Some((work, message)) = messages.next_work() {
        message.release();
        let corner = |group: u32, panel: u32| {
            let column = panel * QTile::<C, E>::PANEL_COLUMNS;
            query_corner(schedule, &work, C::CLUSTER.dealt(group), column)
        };
        // A lone buffer comes free just before it is needed again: too late for a trip to memory.
        if ring.stages() == C::TILE.row_groups() && lane_id() == 0 {
            for group in 0..C::TILE.row_groups() {
                panels.clone().for_each(|panel| map.prefetch_4d(corner(group, panel)));
            }
        }
        sync_warp();
        for group in 0..C::TILE.row_groups() {
            let (tile, done) = ring.acquire().expect_rows(rows);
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

/// Where the tile's row `group` starts in the map of Q, from a `column` on.
pub fn query_corner(schedule: &Schedule, work: &Work, group: u32, column: u32) -> [u32; 4] {
    let query = work.queries.start + work.first_query + group * schedule.query_step;
    [column, work.first_head + group * schedule.head_step, query, work.queries.entry]
}

/// How many rows from the start of a `block` on are the sequence's, if other rows follow them in the tensor.
fn rows_left(problem: &Problem, work: &Work, block: &Block) -> u32 {
    let ends_with_tensor =
        problem.pages.table == 0 && work.keys.start + work.keys.len == problem.keys.rows;
    if ends_with_tensor || block.is_past_end { u32::MAX } else { work.keys.len - block.first_key }
}
