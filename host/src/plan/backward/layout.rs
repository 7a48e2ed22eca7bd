//! The work items and the workspace of one kernel on one backward call.

use flashcore_kernels::abi::{
    Backward, BlockMask, Divisor, KeySchedule, KeyShares, Order, PANEL_COLUMNS, Problem,
    QuerySchedule, Sequences, Strips,
};
use flashcore_kernels::variants::BackwardTile;

use super::cost::Sharing;
use super::family::{Description, Dq};
use crate::Result;
use crate::plan::workload::Workload;
use crate::plan::{LINE_BYTES, contiguous, schedule};
use crate::validate::{BackwardRequest, sweep};

/// The keys of the average query, up to which [`first_stores`] gains.
const MOST_KEYS_TO_STORE: u32 = 4224;

/// The parameters with no block shared, and the workspace's addresses left out.
pub(super) fn unshared(request: &BackwardRequest, kernel: &Description) -> Result<Backward> {
    let mut params = Backward {
        problem: request.forward.problem,
        out: request.out,
        lse: request.lse,
        dlse: request.dlse.unwrap_or_default(),
        dout: request.dout.rows,
        ..Backward::default()
    };
    let problem = &mut params.problem;
    let has_queries = ![problem.batch, problem.heads, problem.queries.rows].contains(&0);
    if has_queries && problem.keys.rows > 0 {
        params.schedule = number_key_blocks(request, kernel)?;
        if let Dq::OwnPass { rows, .. } = kernel.dq {
            params.query_schedule = number_query_tiles(request, rows)?;
        }
    } else {
        // Only zeros are left to write, and perhaps the gradient of the sinks.
        problem.keys = unused(problem.keys, request.kv_heads);
        if !has_queries {
            problem.queries = unused(problem.queries, problem.heads);
        }
        params.schedule.kv_heads = Divisor::new(request.kv_heads.max(1));
    }
    params.schedule.is_general = kernel.tile.scores.are_unbounded().into();
    params.strips = strips(problem, kernel)?;
    params.strips.is_ordered = request.deterministic.into();
    params.strips.first_stores =
        (params.schedule.items > 0 && first_stores(request, kernel)).into();
    params.shares.first_block = params.schedule.items;
    Ok(params)
}

/// Cuts the last blocks of keys.
pub(super) fn share(params: &mut Backward, tile: &BackwardTile, sharing: Sharing) -> Result<()> {
    let Sharing { blocks, most, steps, slots } = sharing;
    let [dk, dv] =
        KeyShares::columns(&params.problem).map(|columns| columns.div_ceil(PANEL_COLUMNS));
    params.shares = KeyShares {
        first_block: params.schedule.items - blocks,
        most: Divisor::new(most),
        steps: Divisor::new(steps),
        slots: Divisor::new(slots),
        sweep: sweep("k", [blocks, tile.block_n / Strips::ROWS, dk + dv, 1])?,
        block_n: Divisor::new(tile.block_n),
        slot_count: blocks * slots,
        ..KeyShares::default()
    };
    params.schedule.items += blocks * (most - 1);
    Ok(())
}

/// The size of one of the [`KeyShares`]' slots.
pub(super) fn slot_bytes(problem: &Problem, block_n: u32) -> u64 {
    4 * u64::from(block_n * KeyShares::columns(problem).iter().sum::<u32>())
}

/// The size of the sums that become dQ.
pub(super) fn sum_bytes(strips: &Strips) -> u64 {
    u64::from(strips.sweep.count) * u64::from(4 * Strips::ROWS * strips.columns)
}

/// The most that the workspace holds besides sums, slots and a copy of dO, whatever the options.
pub(super) fn bookkeeping_bytes(strips: &Strips) -> u64 {
    let per_strip = Strips::STATISTICS_BYTES + 4 * strips.columns.div_ceil(PANEL_COLUMNS) + 4;
    u64::from(strips.sweep.count) * u64::from(per_strip) + 6 * LINE_BYTES
}

/// Lays the workspace out from `address` on, and returns where it ends.
pub(super) fn place_workspace(
    params: &mut Backward,
    request: &BackwardRequest,
    mut address: u64,
) -> u64 {
    let Backward { problem, strips, schedule, shares, query_schedule, dout, loose_dout, .. } =
        params;
    let mut reserve = |bytes: u64| {
        let start = address;
        address += bytes.next_multiple_of(LINE_BYTES);
        start
    };
    let per_strip = |bytes: u32| u64::from(strips.sweep.count) * u64::from(bytes);
    strips.sums = reserve(sum_bytes(strips));
    strips.statistics = reserve(per_strip(Strips::STATISTICS_BYTES));
    schedule.counter = reserve(8);
    query_schedule.counter = schedule.counter + 4;
    if strips.is_ordered | strips.first_stores != 0 && strips.columns > 0 {
        strips.turns = reserve(per_strip(4 * strips.columns.div_ceil(PANEL_COLUMNS)));
    }
    if problem.sinks != 0 {
        strips.sink_terms = reserve(per_strip(4));
    }
    if shares.slot_count > 0 {
        let slots = u64::from(shares.slot_count);
        shares.sums = reserve(slots * slot_bytes(problem, shares.block_n.get()));
        shares.turns = reserve(4 * slots);
    }
    if !request.dout_is_aligned {
        let Sequences { entries, rows, .. } = problem.queries;
        *dout = contiguous(0, rows, problem.heads, 2 * u64::from(problem.dim_v));
        dout.address = reserve(u64::from(entries) * dout.batch_stride);
        *loose_dout = request.dout;
    }
    address
}

/// The same tensor of this many `heads`, with every sequence empty.
fn unused(Sequences { entries, rows, .. }: Sequences, heads: u32) -> Sequences {
    Sequences { entries: entries * heads.min(1), rows, ..Sequences::default() }
}

fn strips(problem: &Problem, &Description { tile, dq, .. }: &Description) -> Result<Strips> {
    let blocks = problem.queries.tiles_per_entry(problem.batch, tile.block_m);
    let strips_per_head = blocks.saturating_mul(tile.block_m / Strips::ROWS);
    let direct_keys = match dq {
        Dq::Summed | Dq::SummedOrStored => 0,
        Dq::SummedOrDirect => tile.block_n,
        Dq::OwnPass { .. } => u32::MAX,
    };
    Ok(Strips {
        sweep: sweep("q", [problem.queries.entries, strips_per_head, problem.heads, 1])?,
        block_m: Divisor::new(tile.block_m),
        columns: if problem.keys.longest <= direct_keys {
            0
        } else {
            problem.dim_qk.next_multiple_of(16)
        },
        direct_keys,
        ..Strips::default()
    })
}

/// Whether the sums are better stored by their first block of keys than cleared. That saves each
/// query's a trip to memory and back, but later blocks wait for the first.
fn first_stores(request: &BackwardRequest, kernel: &Description) -> bool {
    let (keys, _) = Workload::of(&request.forward).keys_visited(kernel.tile.block_m);
    kernel.dq == Dq::SummedOrStored && (keys <= MOST_KEYS_TO_STORE || request.deterministic)
}

fn number_key_blocks(request: &BackwardRequest, kernel: &Description) -> Result<KeySchedule> {
    let (problem, kv_heads) = (&request.forward.problem, request.kv_heads);
    let mut tiles_per_column = problem.keys.tiles_per_entry(problem.batch, kernel.tile.block_n);
    if kernel.tile.listed {
        // Any line of the mask may take the last one's place.
        tiles_per_column = tiles_per_column.next_multiple_of(BlockMask::TILE / kernel.tile.block_n);
    }
    let items = sweep("k", [problem.keys.entries, tiles_per_column, kv_heads, 1])?.count;

    // A column goes over the Q, the dO and the sums of its query heads.
    let sums = if let Dq::OwnPass { .. } = kernel.dq { 0 } else { 4 * problem.dim_qk };
    let query_bytes = 2 * (problem.dim_qk + problem.dim_v) + sums;
    let queries = u64::from(request.forward.max_queries) * u64::from(problem.head_ratio.get());
    let columns = problem.keys.entries * kv_heads;
    // In a fixed order, a block waits for the one before it. Sections of twice the size give that
    // one more of a start, which at dim 64 is worth the misses in L2.
    let spread = if request.deterministic && problem.dim_qk <= 64 { 2 } else { 1 };
    let section = section(request, columns, queries.saturating_mul(query_bytes.into()) / spread);
    Ok(KeySchedule {
        items,
        kv_heads: Divisor::new(kv_heads),
        order: Order::new(columns, tiles_per_column, section),
        ..KeySchedule::default()
    })
}

fn number_query_tiles(request: &BackwardRequest, rows: u32) -> Result<QuerySchedule> {
    let Problem { queries, batch, heads, head_ratio, dim_qk, dim_v, .. } = request.forward.problem;
    let tiles_per_column = queries.tiles_per_entry(batch, rows);
    let items = sweep("q", [queries.entries, tiles_per_column, heads, 1])?.count;
    let kv_head_bytes = u64::from(request.forward.max_keys) * u64::from(2 * (dim_qk + dim_v));
    let kv_heads = section(request, queries.entries * request.kv_heads, kv_head_bytes);
    let order = Order::new(queries.entries * heads, tiles_per_column, kv_heads * head_ratio.get());
    Ok(QuerySchedule { items, order, ..QuerySchedule::default() })
}

/// How many of `count` KV heads, each of which goes over these `bytes`, are worked on together.
fn section(request: &BackwardRequest, count: u32, bytes: u64) -> u32 {
    if Workload::of(&request.forward).is_uneven() { schedule::fitting_l2(count, bytes) } else { 1 }
}
