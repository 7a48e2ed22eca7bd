//! When the schedule is made on the device, and the room that it is given.

use flashcore_kernels::abi::{Balance, Forward, MAX_SPLITS, Partials, Schedule};

use super::Machine;
use super::dispatch::Choice;
use super::family::Grid;
use super::schedule::{SECTION_BYTES, key_bytes};
use super::workload::Workload;
use crate::validate::{NARROW_DIM, Request};

/// An item that takes less time than this cannot hold a call up by much more than balancing would.
const SHORT_ITEM_CYCLES: u64 = 16_000;
/// Nor can an SM whose items take less than this in all. A third of the SMs can keep memory busy, so
/// time is lost only if the longest is thrice the mean.
const SHORT_CALL_CYCLES: u64 = 70_000;
/// A sequence with this many waves of tiles keeps all SMs busy by itself.
const ENOUGH_WAVES: u64 = 2;
/// Finer splits even out no more than their partial results cost.
const PIECES_PER_SLOT: u32 = 5;
/// The most workspace for partial results.
const PARTIAL_BYTES_PER_SM: u32 = 256 << 10;
/// The `balance` kernel counts in `f32`.
const MOST_ITEMS: u64 = 1 << 24;

/// The parameters of the `balance` kernel, but for the forward pass itself.
#[derive(Clone, Copy)]
pub(super) struct BalancePlan {
    block_n: u32,
    slots: u32,
    pub partial_rows: u32,
    keys_in_l2: u32,
}

impl BalancePlan {
    /// None if the host's `schedule` will do for any lengths. Otherwise that is given room for more items.
    pub fn new(
        request: &Request,
        load: &Workload,
        choice: &Choice,
        machine: Machine,
        schedule: &mut Schedule,
    ) -> Option<Self> {
        let (problem, tile, slots) = (&request.problem, &choice.tile, choice.tile.slots(machine));
        let takes_shares = matches!(tile.grid, Grid::Persistent | Grid::OnePerItem);
        if !takes_shares || load.has_key_lists || problem.block_mask.is_given() {
            return None;
        }
        // One more piece covers the rounding.
        let items =
            u64::from(schedule.items / choice.splits) + u64::from((PIECES_PER_SLOT + 1) * slots);
        if items > MOST_ITEMS || !may_be_lopsided(request, load, choice, slots, schedule) {
            return None;
        }
        schedule.items = items as u32;

        // Rounding up makes at most twice the pieces.
        let rows_of_tile = request.max_queries.max(1).saturating_mul(choice.heads_per_tile);
        let heads = rows_of_tile.saturating_mul(2 * PIECES_PER_SLOT * slots);
        // A tile of wide heads has that many more bytes to a split.
        let room = PARTIAL_BYTES_PER_SM * if problem.dim_v > NARROW_DIM { 4 } else { 1 };
        let heads =
            heads.min(machine.sm_count * (room / (4 * problem.dim_v + Partials::TOTAL_BYTES)));
        let all_queries = problem.queries.entries.saturating_mul(problem.queries.rows);
        let partial_rows = (heads / problem.heads).min(all_queries.saturating_mul(MAX_SPLITS));
        let keys_in_l2 = (SECTION_BYTES / key_bytes(request)) as u32;
        Some(Self { block_n: tile.block_n, slots, partial_rows, keys_in_l2 })
    }

    pub fn parameters(self, forward: Forward) -> Balance {
        let Self { block_n, slots, partial_rows, keys_in_l2 } = self;
        let pieces_per_slot = PIECES_PER_SLOT;
        Balance { forward, block_n, slots, pieces_per_slot, partial_rows, keys_in_l2, unused: 0 }
    }
}

/// Whether a few long items may keep some SMs at work long after the others have finished.
fn may_be_lopsided(
    request: &Request,
    load: &Workload,
    choice: &Choice,
    slots: u32,
    schedule: &Schedule,
) -> bool {
    let (problem, tile) = (&request.problem, &choice.tile);
    let (queries, keys) = (&problem.queries, &problem.keys);
    // Each split of a lone sequence is cut from its real length anyway.
    let lengths_differ = problem.batch > 1 && keys.starts | keys.used | keys.left_padding != 0;
    // In self-attention a long sequence has many queries too.
    let is_self_attention = queries.starts != 0 && keys.starts != 0 && queries.rows == keys.rows;
    let own_tiles = Workload { sequences: 1, ..*load }.tiles(tile.block_m, choice.heads_per_tile);
    let fills_card =
        queries.starts | queries.used == 0 && own_tiles >= ENOUGH_WAVES * u64::from(slots);

    let longest = Workload { keys: request.max_keys, ..*load };
    let (_, most_keys) = longest.keys_visited(schedule.queries_per_tile.get());
    let blocks = most_keys.div_ceil(tile.block_n).div_ceil(choice.splits);
    let item_cycles = u64::from(blocks) * u64::from(tile.cycles_per_block);
    let call_cycles = item_cycles.saturating_mul(schedule.items.div_ceil(slots).into());
    let is_long = item_cycles > SHORT_ITEM_CYCLES && call_cycles > SHORT_CALL_CYCLES;
    request.splits.is_none() && lengths_differ && is_long && !is_self_attention && !fills_card
}
