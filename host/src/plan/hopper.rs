//! What is particular to the `hopper` family: its speed and its tensor maps.

use flashcore_kernels::abi::{
    Backward, Divisor, Forward, PANEL_COLUMNS, PANEL_ROW_BYTES, Pages, Problem, Sequences, View,
};
use flashcore_kernels::variants::{BackwardTile, Element, Hopper};

use super::family::{Family, Grid, Tile};
use super::launch::{Axis, MapElement, Parameters, TensorMapLayout};
use super::needs::{Needs, Uses};
use super::wide;

/// Multiply-adds that an SM's tensor cores do in a cycle.
pub(super) const PRODUCTS_PER_CYCLE: u32 = 2048;
/// What a step costs beyond its products, for its waits and for the part of its softmax that the
/// other warpgroups do not hide: a fixed part, and a part for every two keys.
const STEP_CYCLES: u32 = 240;
const CYCLES_PER_TWO_KEYS: u32 = 7;
/// From a tile's first load to its first product, and from its last product to its last store.
const LATENCY_CYCLES: u32 = 3500;
/// What it adds to that for a cluster's blocks to agree on their work.
const CLUSTER_LATENCY_CYCLES: u32 = 1000;
/// What it adds if one warpgroup computes alone, so that no other fills its waits.
const LONE_LATENCY_CYCLES: u32 = 1250;
/// What L2 delivers to each SM in a cycle. That bounds a tile of 64 rows.
const BYTES_PER_CYCLE: u32 = 32;
/// A cluster's steps take this share of a lone block's time, since they leave power for a higher clock.
const CLUSTER_STEP_PERCENT: u32 = 97;

impl Family for Hopper {
    /// The constants are fitted to an H100's times on lengths of 1,024 and 4,096, and to an H200's on
    /// 1,090 shapes drawn at random, most of them small.
    fn tile(&self, needs: &Needs, _: u32) -> Tile {
        let &Hopper { dim_qk, dim_v, block_m, block_n, key_groups, cluster_blocks, scores, .. } =
            self;
        let products = block_m * block_n * (dim_qk + dim_v) / PRODUCTS_PER_CYCLE;
        let rest = (STEP_CYCLES + block_n / 2 * CYCLES_PER_TWO_KEYS) / key_groups;
        let percent = if cluster_blocks == 1 { 100 } else { CLUSTER_STEP_PERCENT };
        let latency = LATENCY_CYCLES
            + CLUSTER_LATENCY_CYCLES * (cluster_blocks - 1)
            + LONE_LATENCY_CYCLES * u32::from(self.consumers() == 1);
        Tile {
            dim_qk,
            dim_v,
            scores,
            block_m: self.tile_rows(),
            block_n,
            most_heads: self.tile_rows(),
            grid: Grid::Persistent,
            key_groups,
            takes_runs: self.takes_runs(),
            items_per_sm: 1,
            sms_per_item: cluster_blocks,
            cycles_per_block: ((products + rest) * percent / 100).max(load_cycles(self, needs)),
            cycles_per_item: latency + block_m * dim_v / 8,
        }
    }

    fn refusal(&self, needs: &Needs) -> Option<&'static str> {
        let Uses {
            attention_chunk: _,
            softcap: _,
            alibi_slopes: _,
            bias: _,
            mask: _,
            block_mask: _,
            tree_mask: _,
            qv,
            key_indices,
            dropout: _,
            block_table: _,
            small_pages: _,
            sm_margin: _,
            scale_above_one: _,
        } = needs.uses;
        wide::refusal_by_others(qv, key_indices)
    }

    /// Sets the rows of one copy of K or V.
    fn prepare(&self, Problem { pages, .. }: &mut Problem) {
        let share = self.block_n / self.cluster_blocks;
        let chunk = match pages.rows.get() {
            _ if pages.table == 0 => share,
            rows if rows.is_multiple_of(Pages::TMA_ROWS) => gcd(share, rows),
            _ => 1,
        };
        pages.chunk_rows = Divisor::new(chunk);
    }

    fn parameters(&self, element: Element, forward: Forward) -> Parameters {
        let cache = match self.narrow_panel_bytes() {
            _ if !self.has_fp8_cache() => element.into(),
            PANEL_ROW_BYTES => MapElement::Byte,
            _ => MapElement::NarrowByte,
        };
        forward_parameters(element.into(), cache, forward)
    }
}

/// The parameters of a kernel that loads Q, and a `cache` of K and V, by TMA.
pub(super) fn forward_parameters(
    query: MapElement,
    cache: MapElement,
    forward: Forward,
) -> Parameters {
    let problem = &forward.problem;
    let maps = [
        query_map(query, &forward, (problem.q, problem.dim_qk)),
        cache_map(cache, problem, &problem.k, problem.dim_qk),
        cache_map(cache, problem, &problem.v, problem.dim_v),
    ];
    Parameters::Hopper { maps, forward }
}

/// The time that a block's K and V take to load, where that can exceed the time of its step. The copy
/// engine is slow on rows that straddle its 128-byte lines, and slower still off their 32-byte sectors.
fn load_cycles(config: &Hopper, needs: &Needs) -> u32 {
    let cycles_per_row = |dim: u32| {
        let per_panel = match dim {
            _ if dim <= PANEL_COLUMNS || dim.is_multiple_of(PANEL_COLUMNS) => 0,
            _ if dim.is_multiple_of(16) => 3,
            _ => 8,
        };
        per_panel * dim.div_ceil(PANEL_COLUMNS)
    };
    let rows = config.block_n / config.cluster_blocks;
    let from_l2 = needs.storage.cache_bytes() * (config.dim_qk + config.dim_v) / BYTES_PER_CYCLE;
    rows * from_l2.max(cycles_per_row(needs.dim_qk) + cycles_per_row(needs.dim_v))
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

pub(super) fn backward_parameters(
    element: Element,
    tile: &BackwardTile,
    backward: Backward,
) -> Parameters {
    let Backward { problem, dout, schedule, .. } = &backward;
    let Problem { q, k, v, queries, keys, heads, dim_qk, dim_v, .. } = problem;
    let map = |view, sequences: &Sequences, heads, dim, chunk| {
        let shape = [sequences.entries, sequences.rows, heads, dim];
        rows_map(element.into(), view, shape, chunk)
    };
    let maps = [
        map(q, queries, *heads, *dim_qk, tile.part_m),
        map(k, keys, schedule.kv_heads.get(), *dim_qk, tile.block_n),
        map(v, keys, schedule.kv_heads.get(), *dim_v, tile.block_n),
        map(dout, queries, *heads, *dim_v, tile.part_m),
    ];
    Parameters::HopperBackward { maps, backward }
}

fn axis(size: u32, stride_bytes: u64, copied: u32) -> Axis {
    Axis { size: size.max(1), stride_bytes, copied }
}

/// The map of so many columns of queries.
pub(super) fn query_map(
    element: MapElement,
    Forward { problem, schedule, .. }: &Forward,
    (q, dim): (View, u32),
) -> TensorMapLayout {
    let axes = [
        element.columns(dim),
        axis(problem.heads, q.head_stride, schedule.heads_per_group()),
        axis(problem.queries.rows, q.row_stride, schedule.queries_per_group),
        axis(problem.queries.entries, q.batch_stride, 1),
    ];
    TensorMapLayout::new(element, q.address, &axes)
}

/// The map of K or V.
pub(super) fn cache_map(
    element: MapElement,
    problem: &Problem,
    view: &View,
    dim: u32,
) -> TensorMapLayout {
    let Problem { keys, pages, .. } = problem;
    let (entries, rows) =
        if pages.table == 0 { (keys.entries, keys.rows) } else { (pages.count, pages.rows.get()) };
    let shape = [entries, rows, problem.head_ratio.quotient(problem.heads), dim];
    rows_map(element, view, shape, pages.chunk_rows.get())
}

/// A map that copies `chunk` rows of one head.
fn rows_map(element: MapElement, view: &View, shape: [u32; 4], chunk: u32) -> TensorMapLayout {
    let [entries, rows, heads, dim] = shape;
    let axes = [
        element.columns(dim),
        axis(rows, view.row_stride, chunk),
        axis(heads, view.head_stride, 1),
        axis(entries, view.batch_stride, 1),
    ];
    TensorMapLayout::new(element, view.address, &axes)
}
