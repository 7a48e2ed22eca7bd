//! When Hopper does better with a small tile of the `ampere` family.
//!
//! A `hopper` CTA has its SM to itself, and spends over 2 µs on the least of tiles. Many small CTAs
//! hide each other's latency instead, and run at the memory's speed.

use flashcore_kernels::variants::{Kernel, ROW_GROUP, Scores, Target, Variant};

use super::family::Tile;
use super::needs::Needs;
use super::workload::Workload;

/// With more keys and values than this in a tile, memory bounds a plain `hopper` decode too.
const MOST_DECODE_BYTES: u32 = 72 << 10;

/// Packed sequences leave much of a `hopper` tile empty, so they count as short up to this mean of rows.
const MOST_MEAN_ROWS: u32 = 96;
/// One that has more keys than this would hold the others up.
const MOST_PACKED_KEYS: u32 = 256;

pub(super) fn is_short(variant: &Variant) -> bool {
    matches!((variant.target, variant.kernel), (Target::Sm90a, Kernel::Ampere(_)))
}

/// Whether the `short` tile should run in place of the `usual` one.
pub(super) fn wins(short: &Tile, usual: &Tile, needs: &Needs, load: &Workload) -> bool {
    let (queries, keys) = load.longest;
    let rows = queries.saturating_mul(load.head_ratio);
    let is_brief = if short.block_m < ROW_GROUP {
        let bytes = keys.saturating_mul(2 * (needs.dim_qk + needs.dim_v));
        // General scores hold a `hopper` decode below the memory's speed at any length.
        rows <= short.block_m && (bytes <= MOST_DECODE_BYTES || usual.scores.are_unbounded())
    } else {
        let are_packed_and_short = load.has_packed_queries
            && short.scores == Scores::Plain
            && !load.is_decode()
            && load.queries.saturating_mul(load.head_ratio) <= MOST_MEAN_ROWS
            && keys <= MOST_PACKED_KEYS;
        (rows <= short.block_m && keys <= short.block_n) || are_packed_and_short
    };
    let has_many_tiles = load.columns(load.head_ratio) > needs.machine.sm_count.into();
    // With fixed splits, the size of the batch must have no say in a sequence's result.
    ((is_brief && has_many_tiles) || is_one_step(short, needs, load)) && needs.splits.is_none()
}

/// Whether there are more tiles than SMs, but all run at once, and each on a single block of keys.
/// Under GQA the count of tiles would depend on how heads share them.
fn is_one_step(short: &Tile, needs: &Needs, load: &Workload) -> bool {
    let (tiles, machine) = (load.tiles(short.block_m, 1), needs.machine);
    short.block_m == ROW_GROUP
        && short.scores == Scores::Plain
        && load.head_ratio == 1
        && load.longest.1 <= short.block_n
        && tiles > machine.sm_count.into()
        && tiles <= short.slots(machine).into()
}
