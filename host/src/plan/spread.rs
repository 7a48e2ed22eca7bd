//! Whether a `lean` kernel runs a decode, and over how many CTAs it spreads each tile's keys.
//!
//! The host mostly knows only how long the cache is. Few CTAs suit a short use of it, and many a full
//! one. So it takes the fewest with which even the longest sequence that may come is not slow.

use flashcore_kernels::abi::MAX_SPLITS;

use super::dispatch::Choice;
use super::family::Tile;
use super::needs::Needs;
use super::workload::Workload;

// These are CTAs for each SM of the card.
/// So many keep memory busy.
const BUSY: f32 = 0.9;
/// With so many, one long sequence does not hold the call up for long.
const BUSY_ALONE: f32 = 0.45;
/// Such a grid may have a second wave, with too few CTAs to keep memory busy.
const BADLY_FILLING: std::ops::Range<f32> = 2.5..3.8;
/// More take too long to start.
const MOST: f32 = 8.4;

/// A CTA with this many rounds of keys ends soon enough, whatever the grid.
const FEW_ROUNDS: u32 = 3;
/// The same where the next step is to split the keys, which takes a second kernel.
const FEW_ROUNDS_UNSPLIT: u32 = 8;
/// If several tiles read the same keys, they may read this much in all.
const MOST_REPEATED_BYTES: u64 = 128 << 20;
/// If the host knows that there is more to read than this, `hopper` does as well, but for general scores.
const MOST_KNOWN_BYTES: u64 = 64 << 20;

/// Chooses among `options`, which are unsplit, and go by rising size of the cluster. With fixed
/// splits it takes none, since the batch must then have no say.
pub(super) fn choose<'d>(
    needs: &Needs,
    load: &Workload,
    options: &[Choice<'d>],
) -> Option<Choice<'d>> {
    let (_, keys) = Workload { keys: load.longest.1, ..*load }.keys_visited(1);
    let largest = *options.last().filter(|_| needs.splits.is_none())?;
    let split = (2..=MAX_SPLITS).map(|splits| Choice { splits, ..largest });
    let ctas_per_tile = |choice: &Choice| choice.tile.sms_per_item * choice.splits;
    let per_sm = |tiles: u64, choice: &Choice| {
        tiles as f32 * ctas_per_tile(choice) as f32 / needs.machine.sm_count as f32
    };
    let grid = |choice: &Choice| per_sm(load.columns(choice.heads_per_tile), choice);
    let kv_heads = load.heads / load.head_ratio;

    let key_bytes = 2 * (needs.dim_qk + needs.dim_v);
    // With narrower heads than its tile's, a CTA has fewer bytes on their way.
    let width = key_bytes as f32 / (4 * largest.tile.dim_qk) as f32;

    let is_enough = |choice: &Choice| {
        let rounds = keys.div_ceil(choice.tile.block_n * choice.tile.key_groups * choice.splits);
        let is_largest = choice.tile.sms_per_item == largest.tile.sms_per_item;
        let leaves_half_idle = grid(choice) <= 0.5;
        let few = match (is_largest, leaves_half_idle) {
            (true, _) => FEW_ROUNDS_UNSPLIT,
            (false, true) => 1,
            (false, false) => FEW_ROUNDS,
        };
        let is_busy = width * grid(choice) >= BUSY && !BADLY_FILLING.contains(&grid(choice));
        rounds <= few || (is_busy && width * per_sm(kv_heads.into(), choice) >= BUSY_ALONE)
    };
    let mut choices = options.iter().copied().chain(split).take_while(|it| grid(it) <= MOST);
    choices.find(is_enough).filter(|choice| {
        let bytes = load.columns(choice.heads_per_tile) * u64::from(keys) * u64::from(key_bytes);
        (load.is_ragged || needs.scores.are_unbounded() || bytes <= MOST_KNOWN_BYTES)
            && (choice.heads_per_tile == load.head_ratio || bytes <= MOST_REPEATED_BYTES)
    })
}

/// The most keys that one CTA takes while the rest of its cluster leave, in a grid of so many `waves`.
/// Those that leave make room for a later wave.
pub(super) fn most_keys_alone(tile: &Tile, waves: u32) -> u32 {
    waves.saturating_mul(tile.block_n * tile.key_groups / tile.sms_per_item)
}
