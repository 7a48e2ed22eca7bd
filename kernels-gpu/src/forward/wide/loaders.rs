//! The warps that schedule and load: one for the work and Q, one for K, one for each half of V.
//!
//! They use TMA as the `hopper` family does. Chosen keys and small pages are gathered row by row.

use core::marker::PhantomData;

use super::{Config, HalfTile, KeyRings, Shared, Side};
use crate::abi::{View, WideForward};
use crate::attention::{ChosenKeys, KeyBlocks, Work};
use crate::forward::hopper::blocks::{self, Block};
use crate::forward::hopper::{self, producer};
use crate::isa::tma::Map;
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{E4m3, Half, Stored, thread};
use crate::tile::{Cluster, Empty, Extent, SharedTile};
use crate::variants::{Hopper, ROW_GROUP};

/// The configuration as the loaders of the `hopper` family see it.
struct Loads<C>(PhantomData<C>);

impl<C: Config> hopper::Config for Loads<C> {
    const TILE: Hopper = C::TILE.loads();
    type Narrow = E4m3;
    type Given = C::Element;
    type Element = C::Element;
    type Keys = Side;
    type DimQk = C::OwnDim;
    type DimV = C::DimV;
}

/// The role of a `warp` in the first warpgroup, which loads K and V into these `rings`.
pub fn run<C: Config, E: Stored>(
    params: &WideForward,
    shared: &Shared<C>,
    rings: &KeyRings<C, E>,
    maps @ [_, k_map, v_map, _]: [Map; 4],
    warp: u32,
) {
    match warp {
        0 => schedule::<C, E>(params, shared, maps),
        1 if C::TILE.own_dim() == 0 => producer::for_each_work(shared.work, |_| {}),
        1 => load_keys(params, shared, KeyRings { ..*rings }, k_map),
        _ => load_values(params, shared, rings, warp - 2, v_map),
    }
}

/// Draws the work, and loads the queries of each tile.
fn schedule<C: Config, E: Stored>(params: &WideForward, shared: &Shared<C>, maps: [Map; 4]) {
    let [q_map, k_map, v_map, qv_map] = maps;
    let Shared { mut q, mut q_extra, work, announcer, .. } = *shared;
    let schedule = &params.forward.schedule;
    let rows = schedule.queries_per_group * schedule.heads_per_group();
    // Idle rows have no result, but their weights still have a vote.
    q.zero_rows_from(rows);
    q_extra.zero_rows_from(rows);
    let load_queries = |work: &Work| {
        let corner = |column| producer::query_corner(schedule, work, C::CLUSTER.rank(), column);
        // The buffer comes free just before it is needed again: too late for a trip to memory.
        let column = lane_id() * HalfTile::<C>::PANEL_COLUMNS;
        if column < C::DimV::LEN {
            qv_map.prefetch_4d(corner(column));
        }
        sync_warp();
        let (qv_map, q_map) = (qv_map.streaming(), q_map.streaming());
        copy_queries(q.acquire(), rows, qv_map, corner(0));
        if C::TILE.has_extra() {
            copy_queries(q_extra.acquire(), rows, q_map, corner(params.first_extra_column));
        }
        copy_queries(q.acquire(), rows, qv_map, corner(C::HalfDim::LEN));
    };
    let (forward, maps) = (&params.forward, [q_map, k_map, v_map]);
    producer::schedule_and::<Loads<C>, E>(forward, work, announcer, maps, load_queries);
}

/// Fills the first `rows` of a stage from a `corner` of Q on.
fn copy_queries<E: Half, D: Extent>(
    stage: Empty<SharedTile<E, Side, D>>,
    rows: u32,
    map: Map,
    [column, head, query, entry]: [u32; 4],
) {
    const { assert!(Side::LEN == ROW_GROUP) };
    let (tile, done) = stage.expect(rows * D::LEN * E::BYTES);
    thread::wait_for_earlier_kernels();
    if lane_id() == 0 {
        for panel in 0..SharedTile::<E, Side, D>::PANELS {
            let column = column + panel * SharedTile::<E, Side, D>::PANEL_COLUMNS;
            // SAFETY: the stage is ours to fill, and the box is at most one panel.
            unsafe { map.load_4d(tile.panel_row(panel, 0), [column, head, query, entry], done) }
        }
    }
    sync_warp();
}

/// Loads what K does not share with V.
fn load_keys<C: Config, E: Stored>(
    params: &WideForward,
    shared: &Shared<C>,
    mut rings: KeyRings<C, E>,
    map: Map,
) {
    let problem = &params.forward.problem;
    if problem.pages.are_gathered() {
        return producer::for_each_work(shared.work, |work| {
            for_each_gathered(params, work, (&problem.k, problem.dim_qk), |rows, _| {
                fill_keys(params, &mut rings, &rows);
            });
        });
    }
    producer::for_each_work(shared.work, |work| {
        blocks::for_each::<Loads<C>>(&params.forward, work, map, |block, _| {
            fill_keys(params, &mut rings, &(block, C::CLUSTER));
        });
    });
}

fn fill_keys<C: Config, E: Stored>(
    params: &WideForward,
    rings: &mut KeyRings<C, E>,
    keys: &impl Source,
) {
    if !C::TILE.latent {
        keys.fill(rings.k.acquire(), 0);
        keys.fill(rings.k.acquire(), C::HalfDim::LEN);
    }
    if C::TILE.has_extra() {
        keys.fill(rings.extra.acquire(), params.first_extra_column);
    }
}

/// Loads the first or the second `half` of V. The first also asks the scheduler for more work.
fn load_values<C: Config, E: Stored>(
    params: &WideForward,
    shared: &Shared<C>,
    rings: &KeyRings<C, E>,
    half: u32,
    map: Map,
) {
    let (problem, first_column) = (&params.forward.problem, half * C::HalfDim::LEN);
    let mut ring = rings.values(half);
    let ask_for_more = || {
        let mut started = producer::ask_for_more();
        move |left: &KeyBlocks| {
            if half == 0 {
                started(left)
            }
        }
    };
    if problem.pages.are_gathered() {
        return producer::for_each_work(shared.work, |work| {
            let mut started = ask_for_more();
            for_each_gathered(params, work, (&problem.v, problem.dim_v), |rows, left| {
                rows.fill(ring.acquire(), first_column);
                started(left);
            });
        });
    }
    let mut patch = if half == 0 { shared.v_patches[0] } else { shared.v_patches[1] };
    producer::for_each_work(shared.work, |work| {
        let mut started = ask_for_more();
        blocks::for_each::<Loads<C>>(&params.forward, work, map, |block, left| {
            let (rows, cluster) = producer::rows_and_copiers::<Loads<C>>(problem, work, &block);
            let copy = |tile, done| block.copy_columns(first_column, tile, done, cluster);
            ring.acquire().fill_rows(rows, &mut patch, copy);
            started(left);
        });
    });
}

/// Hands `load` the rows of each block in a tensor of so many `columns`, and the blocks left after it.
fn for_each_gathered(
    params: &WideForward,
    work: &Work,
    (view, columns): (&View, u32),
    mut load: impl FnMut(Scattered, &KeyBlocks),
) {
    thread::wait_for_earlier_kernels();
    let (chosen, head) = (ChosenKeys::of(params, work), work.kv_head(&params.forward.problem));
    let mut blocks = work.key_blocks(Side::LEN).in_rounds_of(1);
    while let Some(first_key) = blocks.next() {
        load(Scattered { addresses: chosen.locate(view, head, first_key), columns }, &blocks);
    }
}

/// A block of K or V in global memory.
trait Source {
    /// Fills `stage` with its columns from `first_column` on, and with zeros where they end.
    fn fill<E: Stored, D: Extent>(&self, stage: Empty<SharedTile<E, Side, D>>, first_column: u32);
}

impl Source for (Block, Cluster) {
    fn fill<E: Stored, D: Extent>(&self, stage: Empty<SharedTile<E, Side, D>>, first_column: u32) {
        stage.fill(|tile, done| self.0.copy_columns(first_column, tile, done, self.1));
    }
}

/// Rows that lie anywhere, two for each lane.
struct Scattered {
    addresses: [u64; 2],
    columns: u32,
}

impl Source for Scattered {
    fn fill<E: Stored, D: Extent>(&self, stage: Empty<SharedTile<E, Side, D>>, first_column: u32) {
        let skipped_bytes = (first_column * E::BYTES) as u64;
        let locate = |group: u32| self.addresses[group as usize] + skipped_bytes;
        let columns = self.columns.saturating_sub(first_column);
        // SAFETY: `ChosenKeys::locate` gives rows of the tensor, or 0.
        unsafe { stage.gather_where(columns, true, locate, |start| start != skipped_bytes) }
    }
}
