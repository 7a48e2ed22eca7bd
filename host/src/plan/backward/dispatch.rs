//! Which kernel runs a backward call: of those whose workspace is within bounds, the one that the
//! [model](Model) expects to finish first.

use flashcore_kernels::abi::{Backward, Problem, Sequences};
use flashcore_kernels::variants::Scores;

use super::cost::Model;
use super::demands::Demands;
use super::family::{Description, Dq, Family, family_of};
use super::{layout, listed};
use crate::error::require;
use crate::kernels::{Kernel, Kernels};
use crate::plan::Machine;
use crate::plan::needs::Needs;
use crate::validate::BackwardRequest;
use crate::{Error, Result};

/// The workspace should be at most this many times Q, K and V together.
const WORKSPACE_PER_INPUT: u64 = 3;
/// Up to this head dim, the model favours a pass for dQ only on short work items, where that takes
/// up to twice what it expects.
const SUMMED_DIM: u32 = 128;

/// A kernel, and its parameters but for the addresses of the gradients and the workspace.
pub(super) struct Choice<'d> {
    pub kernel: &'d Kernel,
    pub family: &'d dyn Family,
    pub description: Description,
    pub params: Backward,
    /// Whether the workspace is too large; the time, raised by as much as it is; and whether it has
    /// general scores, which the model does not see.
    rank: (bool, f32, bool),
}

pub(super) fn choose<'d>(
    request: &BackwardRequest,
    machine: Machine,
    kernels: &'d Kernels,
    forced: Option<&'d Kernel>,
) -> Result<Choice<'d>> {
    let needs = Needs::of(&request.forward, machine);
    let fit = |kernel: &'d Kernel| Ok((kernel, fit(kernel, &needs)?));
    if let Some(kernel) = forced {
        let unsuitable = |reason| Error::UnsuitableKernel { kernel: kernel.name.clone(), reason };
        return estimate(request, fit(kernel).map_err(unsuitable)?, machine);
    }
    let defaults = kernels.iter().filter(|kernel| kernel.is_default);
    let fitting = defaults.filter_map(|kernel| fit(kernel).ok());
    // Not every card has plain kernels for a block mask.
    let has_plain = || fitting.clone().any(|(_, family)| family.tile().scores == Scores::Plain);
    let takes_any = needs.uses.block_mask && !has_plain();
    let fitting = fitting.filter(|(_, family)| takes_any || needs.may_pick(family.tile().scores));
    // A tile of twice the narrowest that fits cannot win, and each estimate adds to a call's time.
    let width = |(_, family): &(_, &dyn Family)| family.tile().dim_qk + family.tile().dim_v;
    let narrowest = fitting.clone().map(|candidate| width(&candidate)).min().unwrap_or(0);
    let candidates = fitting.filter(|candidate| width(candidate) < 2 * narrowest);
    // A problem may have too many tiles for some of the kernels alone.
    let better = |best, next| match (best, next) {
        (Ok::<Choice, _>(best), Ok::<Choice, _>(next)) if next.rank < best.rank => Ok(next),
        (Ok(best), _) => Ok(best),
        (Err(_), next) => next,
    };
    let best = candidates.map(|candidate| estimate(request, candidate, machine)).reduce(better);
    best.unwrap_or_else(|| {
        needs.refuse_block_mask()?;
        require!(
            !needs.scores.is_custom(),
            "backward_kernel",
            "must name a kernel with the score function `{}`, as `kernel` does",
            needs.scores.name()
        );
        require!(!needs.uses.sm_margin, Unsupported("sm_margin"), "needs the kernels for Hopper");
        let here = kernels.iter().filter(|kernel| machine.arch.runs(&kernel.variant));
        let tiles = here.filter_map(family_of).map(Family::tile);
        needs.require_width("backward", tiles.map(|tile| [tile.dim_qk, tile.dim_v]))?;
        Err(no_kernel(machine))
    })
}

/// The kernel's family if it can run the call, and otherwise why not.
pub(crate) fn fit<'d>(kernel: &'d Kernel, needs: &Needs) -> Result<&'d dyn Family, &'static str> {
    let family = family_of(kernel).ok_or("it is no backward kernel")?;
    let tile = family.tile();
    needs.admit(kernel, [tile.dim_qk, tile.dim_v], tile.scores)?;
    family.refusal(Demands::of(needs.uses)).map_or(Ok(family), Err)
}

pub(super) fn no_kernel(machine: Machine) -> Error {
    let reason = format!("is {}, for which no kernel runs this backward pass", machine.arch);
    Error::Unsupported { argument: "device", reason }
}

fn estimate<'d>(
    request: &BackwardRequest,
    (kernel, family): (&'d Kernel, &'d dyn Family),
    machine: Machine,
) -> Result<Choice<'d>> {
    let description = family.describe(kernel.registers, machine.arch);
    let mut params = layout::unshared(request, &description)?;
    let mut rank = (false, 0.0);
    if params.schedule.items > 0 {
        let allowed = WORKSPACE_PER_INPUT * input_bytes(&params.problem, request.kv_heads);
        // The copy of a loose dO has no say, or strides could change the result's bits.
        let sum_bytes = layout::sum_bytes(&params.strips);
        let needed = sum_bytes + layout::bookkeeping_bytes(&params.strips);
        let model = Model::new(&request.forward, description, &params.schedule, sum_bytes, machine);
        let slot_bytes = layout::slot_bytes(&params.problem, description.tile.block_n);
        let room = allowed.saturating_sub(needed);
        let (mut sharing, cycles) = model.best(slot_bytes + 4, room, family.takes_turns());
        if description.tile.listed {
            let places = machine.sm_count * description.items_per_sm;
            sharing = listed::sharing(&mut params, sharing, places, room / (slot_bytes + 4))?;
        }
        if let Some(sharing) = sharing {
            layout::share(&mut params, &description.tile, sharing)?;
        }
        let is_narrow = params.problem.dim_qk.max(params.problem.dim_v) <= SUMMED_DIM;
        let is_misjudged = is_narrow && matches!(description.dq, Dq::OwnPass { .. });
        let cycles = if is_misjudged { 2.0 * cycles } else { cycles };
        rank = (needed > allowed, cycles * (needed as f32 / allowed as f32).max(1.0));
    }
    let rank = (rank.0, rank.1, description.tile.scores == Scores::General);
    Ok(Choice { kernel, family, description, params, rank })
}

pub(super) fn input_bytes(problem: &Problem, kv_heads: u32) -> u64 {
    let bytes = |Sequences { entries, rows, .. }: Sequences, heads: u32, columns: u32| {
        [entries, rows, heads, columns].into_iter().map(u64::from).fold(2, u64::saturating_mul)
    };
    let keys = bytes(problem.keys, kv_heads, problem.dim_qk + problem.dim_v);
    bytes(problem.queries, problem.heads, problem.dim_qk) + keys
}
