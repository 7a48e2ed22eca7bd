//! When the attention kernel can cut a batch of decodes into runs.

use flashcore_kernels::abi::{Divisor, MAX_ROWS, MAX_SPLITS, Runs, Schedule};

use super::Machine;
use super::dispatch::Choice;
use super::workload::Workload;
use crate::validate::Request;

/// Runs are dealt out once and for all, so some SMs end early. With more sequences than this, and more
/// than two to a run, that costs more than the `balance` kernel does.
const FEW_SEQUENCES: u32 = 64;
/// Runs may leave up to this share of the SMs idle.
const MOST_IDLE: f32 = 0.2;

/// The host's `schedule` with runs, if it is for decodes whose lengths only the device knows.
pub(super) fn cut(
    request: &Request,
    load: &Workload,
    Choice { tile, .. }: &Choice,
    machine: Machine,
    schedule: &Schedule,
) -> Option<Schedule> {
    let (problem, queries) = (&request.problem, request.max_queries.max(1));
    let is_decode = queries <= schedule.queries_per_tile.get() && !load.has_key_lists;
    let applies = tile.takes_runs && is_decode && load.is_ragged && request.splits.is_none();

    let (slots, columns) = (tile.slots(machine), schedule.columns_per_entry.get());
    let count = (slots / columns).min(MAX_SPLITS);
    let fills_card = count > 1 && (count * columns) as f32 >= (1.0 - MOST_IDLE) * slots as f32;
    let is_few = problem.batch <= FEW_SEQUENCES.max(2 * count);
    // The kernel adds up all blocks in 31 bits, whatever the hints say.
    let fits =
        problem.keys.longest.div_ceil(tile.block_n).saturating_mul(problem.batch) <= MAX_ROWS;

    (applies && fills_card && is_few && fits).then(|| Schedule {
        items: count * columns,
        splits: Divisor::new(count),
        runs: Runs { queries },
        ..*schedule
    })
}
