//! A dense mask, made into a block mask in the workspace just before attention, where that pays.

use arrayvec::ArrayVec;
use flashcore_kernels::abi::{BlockMask, Problem, ScoreView, TileLists};

use super::block_mask::MaskPlan;
use super::launch::Launch;
use super::needs::Needs;
use super::workload::Workload;
use super::{LINE_BYTES, Machine, backward, dispatch};
use crate::Result;
use crate::kernels::{Kernel, Kernels};
use crate::validate::{self, MaskRequest, Request};

/// The summary reads the whole mask, however little of it a window lets attention visit.
const MOST_TILES_PER_VISIT: u64 = 2;

/// Which pass reads the summary. The other's bits are left out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Forward,
    Backward,
}

impl Pass {
    /// Over this many tiles, reading a byte for each score costs an SM about as much as the
    /// summary's launches.
    fn break_even_tiles(self) -> u64 {
        match self {
            Self::Forward => 6,
            Self::Backward => 3,
        }
    }
}

pub(super) struct Summary<'d> {
    plan: MaskPlan<'d>,
    pass: Pass,
}

impl<'d> Summary<'d> {
    /// If there is to be one, also gives the request a block mask in place of its dense one. A
    /// `forced` kernel that walks lists always gets one, if need be of a mask that hides nothing.
    pub fn new(
        request: &mut Request,
        pass: Pass,
        machine: Machine,
        kernels: &'d Kernels,
        forced: Option<&Kernel>,
    ) -> Result<Option<Self>> {
        let problem = &request.problem;
        let is_wanted = match forced {
            _ if problem.block_mask.is_given() => false,
            Some(kernel) => kernel.variant.is_listed(),
            // With fixed splits, the size of the batch must have no say in a sequence's result.
            None => problem.modifiers.mask.rows.address != 0 && request.splits.is_none(),
        };
        let mask = match is_wanted.then(|| MaskRequest::of_problem(problem)) {
            Some(Ok(mask)) => mask,
            Some(Err(error)) if forced.is_some() => return Err(error),
            Some(Err(_)) | None => return Ok(None),
        };
        if forced.is_none() && !is_large_enough(request, &mask, pass, machine) {
            return Ok(None);
        }
        let summary = Self { plan: MaskPlan::new(mask, machine, kernels)?, pass };
        let mut listed = request.clone();
        listed.problem.modifiers.mask = ScoreView::default();
        listed.problem.block_mask = summary.mask_at(0);
        if !listed.scores.is_custom() {
            listed.scores = validate::scores_of(&listed.problem);
        }
        if forced.is_none() && !has_fast_kernel(&Needs::of(&listed, machine), pass, kernels) {
            return Ok(None);
        }
        *request = listed;
        Ok(Some(summary))
    }

    /// Each tile of the dense mask has a slot, since the host cannot know which are partial.
    pub fn workspace_bytes(&self) -> u64 {
        let MaskRequest { layout, build } = &self.plan.request;
        let bits = u64::from(build.source_tiles.count.max(1)) * u64::from(TileLists::TILE_BYTES);
        (self.plan.kinds_bytes() + layout.lists_bytes() + bits).next_multiple_of(LINE_BYTES)
    }

    /// Also tells `problem` where the mask is.
    pub fn launches(&self, problem: &mut Problem, workspace: u64) -> ArrayVec<Launch<'d>, 4> {
        problem.block_mask = self.mask_at(workspace + self.plan.kinds_bytes());
        self.plan.launches(problem.block_mask, workspace, None)
    }

    fn mask_at(&self, address: u64) -> BlockMask {
        let MaskRequest { layout, build } = &self.plan.request;
        let mut mask = layout.place(address, build.source_tiles.count, TileLists::TILE_BYTES);
        match self.pass {
            Pass::Forward => mask.by_keys = TileLists::default(),
            Pass::Backward => (mask.by_keys.bits, mask.by_queries.bits) = (mask.by_queries.bits, 0),
        }
        mask
    }
}

fn is_large_enough(request: &Request, mask: &MaskRequest, pass: Pass, machine: Machine) -> bool {
    let (load, tile) = (Workload::of(request), BlockMask::TILE);
    let (keys, _) = load.keys_visited(tile);
    let visits = load.tiles(tile, 1).saturating_mul(keys.div_ceil(tile).into());
    load.queries.min(load.keys) >= tile
        && visits >= pass.break_even_tiles() * u64::from(machine.sm_count)
        && visits >= mask.layout.tiles() / MOST_TILES_PER_VISIT
}

/// Whether some kernel that walks lists is otherwise as close a fit as the one for a dense mask.
fn has_fast_kernel(needs: &Needs, pass: Pass, kernels: &Kernels) -> bool {
    let widest = needs.dim_qk.max(needs.dim_v).max(64).next_power_of_two();
    let dim_of = |kernel| match pass {
        Pass::Forward => dispatch::fit(kernel, needs).ok().map(|tile| tile.dim_qk),
        Pass::Backward => backward::fit(kernel, needs).ok().map(|family| family.tile().dim_qk),
    };
    let target = needs.machine.arch.target();
    let own = kernels.iter().filter(|kernel| kernel.is_default && kernel.variant.target == target);
    own.filter_map(dim_of).any(|dim| dim <= widest)
}
