//! The order in which a persistent grid works through its items.

use flashcore_kernels::abi::{BlockMask, Divisor, Order, Schedule};
use flashcore_kernels::variants::ROW_GROUP;

use super::dispatch::Choice;
use super::family::Grid;
use super::workload::Workload;
use crate::Result;
use crate::error::require;
use crate::validate::Request;

const MAX_ITEMS: u32 = 1 << 30;
/// What stays in L2 while a section is worked on.
pub(super) const SECTION_BYTES: u64 = 16 << 20;
/// With no more waves of items than this, a fixed order balances well enough to save clearing a counter.
const DEALT_WAVES: u32 = 4;

/// Numbers the items. The counter's address is left for the launch to fill in.
pub(super) fn number_items(
    request: &Request,
    load: &Workload,
    choice: &Choice,
) -> Result<Schedule> {
    let problem = &request.problem;
    let (queries, heads_per_tile) = (&problem.queries, choice.heads_per_tile);
    let queries_per_tile = load.queries_per_tile(choice.tile.block_m, heads_per_tile);
    let mut tiles_per_column = queries.tiles_per_entry(problem.batch, queries_per_tile);
    if problem.block_mask.by_queries.lines > 1 {
        // Any line of the mask may take the last one's place.
        tiles_per_column = tiles_per_column.next_multiple_of(BlockMask::TILE / queries_per_tile);
    }
    let columns_per_kv_head = problem.head_ratio.get().div_ceil(heads_per_tile);
    let columns_per_entry = problem.head_ratio.quotient(problem.heads) * columns_per_kv_head;
    let columns = columns_per_entry.saturating_mul(queries.entries);
    let items = columns.saturating_mul(tiles_per_column).saturating_mul(choice.splits);
    let most = match choice.tile.grid {
        Grid::Persistent => MAX_ITEMS,
        _ => MAX_ITEMS / choice.tile.sms_per_item,
    };
    require!(items <= most, Unsupported("q"), "makes over {most} tiles; cut the batch");

    let section_columns = match load.is_uneven() {
        // The tiles that share a list then run side by side.
        _ if load.has_key_lists => columns_per_kv_head,
        true => columns_in_l2(request, columns_per_kv_head, columns),
        false => 1,
    };
    Ok(Schedule {
        items,
        items_by_host: items,
        columns_per_kv_head: Divisor::new(columns_per_kv_head),
        splits: Divisor::new(choice.splits),
        heads_per_tile: Divisor::new(heads_per_tile),
        queries_per_group: (ROW_GROUP / heads_per_tile).clamp(1, queries_per_tile),
        query_step: choice.tile.block_m.min(ROW_GROUP) / heads_per_tile,
        head_step: if heads_per_tile > ROW_GROUP { ROW_GROUP } else { 0 },
        queries_per_tile: Divisor::new(queries_per_tile),
        columns_per_entry: Divisor::new(columns_per_entry),
        order: Order::new(columns, tiles_per_column, section_columns),
        ..Schedule::default()
    })
}

/// The columns of a section: whole KV heads.
fn columns_in_l2(request: &Request, columns_per_kv_head: u32, columns: u32) -> u32 {
    let kv_head_bytes = u64::from(request.max_keys) * key_bytes(request);
    fitting_l2(columns / columns_per_kv_head, kv_head_bytes) * columns_per_kv_head
}

/// The size of a key and its value in one head.
pub(super) fn key_bytes(Request { problem, storage, .. }: &Request) -> u64 {
    u64::from(storage.cache_bytes() * (problem.dim_qk + problem.dim_v))
}

/// How many of `count` things of this size a section holds, shared out evenly among the fewest.
pub(super) fn fitting_l2(count: u32, bytes: u64) -> u32 {
    let fitting = (SECTION_BYTES / bytes.max(1)).max(1) as u32;
    count.div_ceil(count.div_ceil(fitting))
}

/// Whether items should be drawn from a counter, if `slots` of them run at once.
pub(super) fn needs_counter(load: &Workload, schedule: &Schedule, slots: u32) -> bool {
    // A last tile with idle row groups is quicker than the others.
    let idle_queries =
        load.queries.next_multiple_of(schedule.queries_per_tile.get()) - load.queries;
    let is_uneven = load.is_uneven() || idle_queries >= schedule.queries_per_group;
    // A fixed order relies on costs that fall steadily, but each section starts with long tiles again.
    let costs_rise_again = load.is_uneven()
        && schedule.order.tiles_per_column > 1
        && schedule.items > schedule.order.section_tiles() * schedule.splits.get();
    let dealt_waves = if costs_rise_again { 1 } else { DEALT_WAVES };
    is_uneven && schedule.items > dealt_waves.saturating_mul(slots)
}
