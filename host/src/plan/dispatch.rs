//! Which kernel runs a problem, and how its work is cut up: what was measured to be fastest on a
//! shape near it, or else whatever a small [model](Model) of their cost expects to finish first.

use arrayvec::ArrayVec;
use flashcore_kernels::variants::{self, ROW_GROUP, Scores, Storage, Variant};

use super::cost::Model;
use super::family::{Family, Grid, Tile, family_of};
use super::needs::Needs;
use super::workload::Workload;
use super::{Machine, recent, short, spread, tuned};
use crate::error::require;
use crate::kernels::{Kernel, Kernels};
use crate::validate::{NARROW_DIM, Request};
use crate::{Error, Result};

/// The model cannot tell apart times that are within this factor.
const TOLERANCE: f32 = 1.02;

/// A cache of at most this size is as good as in L2 when a second tile reads it.
const SMALL_CACHE_BYTES: u64 = 32 << 20;

type Candidates<'d> = ArrayVec<(&'d Kernel, Tile), 16>;

/// A kernel, and the run-time choices that affect its speed and its rounding.
#[derive(Clone, Copy)]
pub(crate) struct Choice<'d> {
    pub kernel: &'d Kernel,
    pub tile: Tile,
    pub heads_per_tile: u32,
    pub splits: u32,
}

impl<'d> Choice<'d> {
    pub fn family(&self) -> &'d dyn Family {
        family_of(self.kernel).expect("only a kernel with a family has a tile")
    }
}

/// Chooses for a problem that is not empty.
pub(super) fn choose<'d>(
    request: &Request,
    machine: Machine,
    kernels: &'d Kernels,
    forced: Option<&'d Kernel>,
) -> Result<Choice<'d>> {
    let load = match request.splits {
        Some(_) => Workload::regardless_of_batch(request),
        None => Workload::of(request),
    };
    let needs = Needs::of(request, machine);
    if let Some(kernel) = forced {
        let tile = check_forced(kernel, &needs)?;
        let spread = || spread::choose(&needs, &load, &[unsplit(&needs, &load, kernel, tile)]);
        let as_if_picked = is_lean(kernel).then(spread).flatten();
        return Ok(as_if_picked.unwrap_or_else(|| estimate(&needs, &load, (kernel, tile)).choice));
    }
    recent::recall_or(kernels, (needs, load), choose_default)
}

/// Leaves e4m3 queries to the FP8 tensor cores if one of their kernels can run the call. Otherwise
/// they are widened first, which gains nothing for a call that has asked to be quantised.
pub(super) fn settle_fp8(
    request: &mut Request,
    machine: Machine,
    kernels: &Kernels,
    forced: Option<&Kernel>,
) -> Result<()> {
    let needs = Needs::of(request, machine);
    let runs = match forced {
        Some(kernel) => request.quantize || kernel.variant.storage() != Storage::Fp8Cache,
        None if is_faster_widened(request) => false,
        None => defaults(&needs, kernels).any(|kernel| fit(kernel, &needs).is_ok()),
    };
    require!(
        runs || !request.quantize,
        Unsupported("quantize"),
        "has no kernel for this problem on {}: {}",
        machine.arch,
        lack(&needs, kernels)
    );
    if runs { Ok(()) } else { request.widen_queries() }
}

/// Whether it is a decode up to dim 64, for which the FP8 tensor cores' kernels have no short tile.
/// With fixed splits, the choice must not depend on the batch.
fn is_faster_widened(Request { problem, quantize, splits, max_queries, .. }: &Request) -> bool {
    let reads_cache = problem.pages.table | problem.keys.used != 0;
    let is_decode = max_queries.saturating_mul(problem.head_ratio.get()) <= 2 * ROW_GROUP;
    let has_small_heads = problem.dim_qk.max(problem.dim_v) <= 64;
    reads_cache && is_decode && has_small_heads && !quantize && splits.is_none()
}

/// Why no default kernel can run the call.
fn lack(needs: &Needs, kernels: &Kernels) -> &'static str {
    let mut alike = defaults(needs, kernels).filter(|k| k.variant.storage() == needs.storage);
    let is_wide = needs.dim_qk.max(needs.dim_v) > NARROW_DIM;
    let otherwise = match needs.storage {
        Storage::Fp8 => "FP8 products need Hopper, and head dims of at most 256",
        Storage::Fp8Cache if is_wide => "an FP8 cache above head dim 256 needs Hopper",
        Storage::Fp8Cache | Storage::Half => "none fits",
    };
    alike.find_map(|kernel| family_of(kernel)?.refusal(needs)).unwrap_or(otherwise)
}

fn choose_default<'d>(
    kernels: &'d Kernels,
    (needs, load): &(Needs, Workload),
) -> Result<Choice<'d>> {
    let mut candidates = candidates(needs, kernels);
    keep_decoders(needs, load, &mut candidates);
    if candidates.is_empty() {
        needs.refuse_block_mask()?;
        let tile = |kernel: &Kernel| Some(family_of(kernel)?.tile(needs, kernel.registers));
        let tiles = defaults(needs, kernels).filter_map(tile);
        needs.require_width("forward", tiles.map(|tile| [tile.dim_qk, tile.dim_v]))?;
    }
    let modelled = fastest(needs, load, candidates.iter().copied());
    let modelled = modelled.ok_or_else(|| {
        let (arch, lack) = (needs.machine.arch, lack(needs, kernels));
        let reason = format!("is {arch}, whose kernel cannot run this problem: {lack}");
        Error::Unsupported { argument: "device", reason }
    })?;

    // With fixed splits the load is a ragged stand-in, for which no table speaks.
    let measured = || {
        let (entry, measured_load) = tuned::nearest(needs, load, kernels)?;
        let fitting = |kernel| Some((kernel, fit(kernel, needs).ok()?));
        let here = fastest(needs, load, kernels.named_by(entry).filter_map(fitting))?;
        // The model judges what differs between the shapes, such as tails and waves: the winner
        // stays unless it looks worse here, beside the model's own pick, than where it won.
        let handicap = here.cycles / modelled.cycles;
        let handicap_there = || {
            let there = estimate(needs, &measured_load, (here.choice.kernel, here.choice.tile));
            Some(there.cycles / fastest(needs, &measured_load, candidates)?.cycles)
        };
        (handicap <= TOLERANCE || handicap <= TOLERANCE * handicap_there()?).then_some(here)
    };
    let instead = (measured().map(|measured| measured.choice))
        .or_else(|| lean_tile(needs, load, kernels))
        .or_else(|| short_tile(needs, load, kernels, &modelled.choice.tile));
    Ok(instead.unwrap_or(modelled.choice))
}

fn is_lean(kernel: &Kernel) -> bool {
    matches!(kernel.variant.kernel, variants::Kernel::Lean(_))
}

fn unsplit<'d>(needs: &Needs, load: &Workload, kernel: &'d Kernel, tile: Tile) -> Choice<'d> {
    Choice { kernel, tile, heads_per_tile: heads_per_tile(needs, load, &tile), splits: 1 }
}

/// The `lean` kernel that should run, if any.
fn lean_tile<'d>(needs: &Needs, load: &Workload, kernels: &'d Kernels) -> Option<Choice<'d>> {
    if !needs.is_simple_decode {
        return None;
    }
    let option = |kernel| Some(unsplit(needs, load, kernel, fit(kernel, needs).ok()?));
    let options = (kernels.iter().filter(|k| k.is_default && is_lean(k)).filter_map(option))
        .filter(|option| needs.may_pick(option.tile.scores))
        .filter(|option| option.tile.sms_per_item <= needs.machine.sm_count);
    let mut options: ArrayVec<_, 16> = options.collect();
    options.sort_unstable_by_key(|Choice { tile, .. }| (tile.dim_qk, tile.sms_per_item));
    let smallest_dim = options.first()?.tile.dim_qk;
    options.retain(|option| option.tile.dim_qk == smallest_dim);
    spread::choose(needs, load, &options)
}

/// A decode is bound by its loads and its schedule, which the model does not see. So it keeps
/// to the tiles that take runs, and if the cache is large, to those that read it once.
fn keep_decoders(needs: &Needs, load: &Workload, candidates: &mut Candidates) {
    let rows = load.longest.0.saturating_mul(load.head_ratio);
    let reads_once = |tile: &Tile| tile.takes_runs && rows <= tile.block_m;
    let is_decode = load.is_decode() && needs.splits.is_none();
    if is_decode && candidates.iter().any(|(_, tile)| reads_once(tile)) {
        let key_bytes = needs.storage.cache_bytes() * (needs.dim_qk + needs.dim_v);
        let keys = load.columns(load.head_ratio).saturating_mul(load.keys.into());
        let is_small = keys <= SMALL_CACHE_BYTES / u64::from(key_bytes);
        candidates.retain(|(_, tile)| reads_once(tile) || (tile.takes_runs && is_small));
    }
}

/// The smallest of the [short] tiles that should run in place of the `usual` one.
fn short_tile<'d>(
    needs: &Needs,
    load: &Workload,
    kernels: &'d Kernels,
    usual: &Tile,
) -> Option<Choice<'d>> {
    let shorts = kernels.iter().filter(|k| k.is_default && short::is_short(&k.variant));
    let fitting = shorts.filter_map(|kernel| Some((kernel, fit(kernel, needs).ok()?)));
    let winning = fitting
        .filter(|(_, tile)| needs.may_pick(tile.scores) && short::wins(tile, usual, needs, load));
    let smallest = winning.min_by_key(|(_, tile)| (tile.block_m, tile.dim_qk))?;
    Some(estimate(needs, load, smallest).choice)
}

/// The best use of a kernel, and the time that the model gives it.
#[derive(Clone, Copy)]
struct Estimate<'d> {
    choice: Choice<'d>,
    cycles: f32,
}

fn estimate<'d>(
    needs: &Needs,
    load: &Workload,
    (kernel, tile): (&'d Kernel, Tile),
) -> Estimate<'d> {
    if tile.grid == Grid::OnePerWholeTile {
        let choice = Choice { kernel, tile, heads_per_tile: 1, splits: 1 };
        return Estimate { choice, cycles: f32::INFINITY };
    }
    let heads_per_tile = heads_per_tile(needs, load, &tile);
    let model = Model::new(load, tile, heads_per_tile, needs.machine);
    let best = needs.splits.unwrap_or_else(|| model.best_splits());
    let splits = needs.splits.unwrap_or_else(|| model.leaving_room(best));
    Estimate { choice: Choice { kernel, tile, heads_per_tile, splits }, cycles: model.cycles(best) }
}

fn fastest<'d>(
    needs: &Needs,
    load: &Workload,
    kernels: impl IntoIterator<Item = (&'d Kernel, Tile)>,
) -> Option<Estimate<'d>> {
    let estimates = kernels.into_iter().map(|kernel| estimate(needs, load, kernel));
    estimates.min_by(|a, b| a.cycles.total_cmp(&b.cycles))
}

pub(super) fn check_forced(kernel: &Kernel, needs: &Needs) -> Result<Tile> {
    fit(kernel, needs)
        .map_err(|reason| Error::UnsuitableKernel { kernel: kernel.name.clone(), reason })
}

/// The kernel's tile if it can run the call, and otherwise why not.
pub(super) fn fit(kernel: &Kernel, needs: &Needs) -> Result<Tile, &'static str> {
    let family = family_of(kernel).ok_or("it is no attention kernel")?;
    match kernel.variant.storage() {
        own if own == needs.storage => {}
        Storage::Half => return Err("it takes no FP8"),
        Storage::Fp8Cache => return Err("it is for an FP8 cache under 16-bit queries"),
        Storage::Fp8 => return Err("it is for FP8 queries, keys and values"),
    }
    let tile = family.tile(needs, kernel.registers);
    needs.admit(kernel, [tile.dim_qk, tile.dim_v], tile.scores)?;
    family.refusal(needs).map_or(Ok(tile), Err)
}

fn defaults<'d>(needs: &Needs, kernels: &'d Kernels) -> impl Iterator<Item = &'d Kernel> {
    let target = needs.machine.arch.target();
    // Hopper's own kernels do not take every call with a block mask.
    let suits = move |variant: &Variant| {
        (variant.target == target && !short::is_short(variant))
            || (needs.uses.block_mask && variant.is_listed())
    };
    let is_candidate = |kernel| family_of(kernel).is_some_and(|family| family.is_candidate(needs));
    kernels
        .iter()
        .filter(move |kernel| kernel.is_default && suits(&kernel.variant) && is_candidate(kernel))
}

/// For each tile height, the default kernels of the smallest dim bucket that fits. General
/// scores come in only where plain ones will not do, and give way to the call's own.
fn candidates<'d>(needs: &Needs, kernels: &'d Kernels) -> Candidates<'d> {
    let mut best = ArrayVec::<(_, Tile), _>::new();
    for kernel in defaults(needs, kernels) {
        let Ok(tile) = fit(kernel, needs) else { continue };
        // The stand-in for any batch is long, and a cluster would idle an SM on each short sequence.
        // Nor can it share a load that TMA does not make, or fit one SM.
        let is_lone = needs.splits.is_some()
            || needs.uses.small_pages
            || needs.machine.sm_count < tile.sms_per_item;
        if is_lone && tile.sms_per_item > 1 {
            continue;
        }
        let beats = |a: &Tile, b: &Tile| {
            let [own, other] = [a, b].map(|tile| tile.dim_qk + tile.dim_v);
            let is_special = a.scores != b.scores && b.scores == Scores::General;
            (a.block_m == b.block_m && own < other) || (is_special && own <= other)
        };
        if needs.may_pick(tile.scores) && !best.iter().any(|(_, rival)| beats(rival, &tile)) {
            best.retain(|(_, rival)| !beats(&tile, rival));
            best.push((kernel, tile));
        }
    }
    if best.is_empty() && needs.scores == Scores::Plain {
        return candidates(&Needs { scores: Scores::General, ..*needs }, kernels);
    }
    best
}

/// The heads that give the fewest tiles. Among equals, a divisor of the head ratio repeats no head.
/// More heads then mean fewer queries, whose keys differ less under a mask; with no mask one head
/// reads Q in longer runs.
fn heads_per_tile(needs: &Needs, load: &Workload, &Tile { block_m, most_heads, .. }: &Tile) -> u32 {
    let ratio = load.head_ratio;
    let cost = |&heads: &u32| {
        let mut tiles = load.tiles(block_m, heads);
        if load.has_packed_queries {
            // Whatever the mean length, any sequence may be a decode that takes a tile in each column.
            tiles = tiles.saturating_add(load.columns(heads));
        }
        (tiles, !ratio.is_multiple_of(heads))
    };
    let options = (1..=ratio.min(most_heads)).filter(|&heads| match needs.uses.block_mask {
        // A tile must lie within one line of the mask.
        true => heads == 1 || (heads.is_power_of_two() && !needs.has_lists_per_head),
        false => heads == ratio.div_ceil(ratio.div_ceil(heads)),
    });
    let best =
        if load.is_uneven() { options.rev().min_by_key(cost) } else { options.min_by_key(cost) };
    best.unwrap_or(1)
}
