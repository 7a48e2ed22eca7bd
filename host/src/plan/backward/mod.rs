//! The backward pass: a kernel that prepares the workspace, the main one, and one that finishes the sums.

mod bias;
mod cost;
mod demands;
mod dispatch;
mod family;
mod layout;
mod listed;
#[cfg(test)]
mod tests;
mod wide;

use arrayvec::ArrayVec;
use flashcore_kernels::abi::{Backward, Gradients, ScoreBuffer, Sequences};
use flashcore_kernels::variants::{self, Variant};

use self::bias::BiasPlan;
use self::dispatch::Choice;
pub(super) use self::dispatch::fit;
pub(crate) use self::family::family_of;
use super::Machine;
use super::family::Grid;
use super::launch::{Launch, Parameters};
use super::summary::{Pass, Summary};
use crate::Result;
use crate::kernels::{Kernel, Kernels};
use crate::validate::{BackwardRequest, sweep};

/// A backward pass, all but the addresses of its gradients and its workspace.
pub(crate) struct BackwardPlan<'d> {
    pub request: BackwardRequest,
    /// It comes first in the workspace.
    summary: Option<Summary<'d>>,
    choice: Choice<'d>,
    prepare: &'d Kernel,
    finish: &'d Kernel,
    bias: Option<BiasPlan<'d>>,
    /// The rows of Q or K that the first kernel must check for being outside every sequence.
    unsure_rows: u32,
    sm_count: u32,
}

impl<'d> BackwardPlan<'d> {
    pub fn new(
        mut request: BackwardRequest,
        machine: Machine,
        kernels: &'d Kernels,
        forced: Option<&'d Kernel>,
    ) -> Result<Self> {
        let machine = machine.less(request.forward.sm_margin)?;
        let bias = request.dbias.and_then(|dbias| dbias.shape);
        let bias =
            bias.map(|shape| BiasPlan::new(&request, shape, machine, kernels)).transpose()?;
        let summary = Summary::new(&mut request.forward, Pass::Backward, machine, kernels, forced)?;
        let choice = dispatch::choose(&request, machine, kernels, forced)?;
        // The sums are laid out for the instructions of one target.
        let helper = |kernel| {
            let variant = Variant { kernel, ..choice.kernel.variant };
            let found = kernels.iter().find(|kernel| kernel.variant == variant);
            found.ok_or_else(|| dispatch::no_kernel(machine))
        };
        let problem = &choice.params.problem;
        Ok(Self {
            prepare: helper(variants::Kernel::BackwardPrepare)?,
            finish: helper(variants::Kernel::BackwardFinish)?,
            bias,
            unsure_rows: unsure_rows("q", &problem.queries)?.max(unsure_rows("k", &problem.keys)?),
            sm_count: machine.sm_count,
            summary,
            choice,
            request,
        })
    }

    /// The kernel that computes the gradients.
    pub fn main(&self) -> &'d Kernel {
        self.choice.kernel
    }

    pub fn workspace_bytes(&self) -> usize {
        let start = self.summary.as_ref().map_or(0, Summary::workspace_bytes);
        let bytes = layout::place_workspace(&mut self.choice.params.clone(), &self.request, start);
        (bytes + self.bias.as_ref().map_or(0, BiasPlan::workspace_bytes)) as usize
    }

    pub fn launches(
        &self,
        (gradients, dbias): (Gradients, ScoreBuffer),
        mut workspace: u64,
    ) -> ArrayVec<Launch<'d>, 8> {
        let mut params = Backward { gradients, ..self.choice.params };
        let mut launches = ArrayVec::new();
        if let Some(summary) = &self.summary {
            launches.extend(summary.launches(&mut params.problem, workspace));
            workspace += summary.workspace_bytes();
        }
        let workspace_end = layout::place_workspace(&mut params, &self.request, workspace);
        let of_warps = |kernel, warps: u32| {
            let threads = 32 * u64::from(warps.max(1));
            Launch::of_threads(kernel, threads, Parameters::Backward(params))
        };
        let (strips, slots) = (params.strips.sweep.count, params.shares.slot_count);
        launches.push(of_warps(self.prepare, strips.max(self.unsure_rows).max(slots)));
        if params.schedule.items > 0 {
            launches.push(self.main_launch(params));
        }
        if let warps @ 1.. = finishing_warps(&params) {
            launches.push(of_warps(self.finish, warps));
        }
        launches
            .extend(self.bias.iter().flat_map(|bias| bias.launches(&params, dbias, workspace_end)));
        launches
    }

    fn main_launch(&self, params: Backward) -> Launch<'d> {
        let Choice { kernel, family, description, .. } = self.choice;
        let items = params.schedule.items;
        let blocks = match description.grid {
            Grid::Persistent => (items + params.query_schedule.items).min(self.sm_count),
            Grid::OnePerItem | Grid::OnePerHostItem | Grid::OnePerWholeTile => items,
        };
        Launch { kernel, blocks, parameters: family.parameters(kernel.variant.element, params) }
    }
}

/// The warps that the last kernel needs, which may be none.
fn finishing_warps(params: &Backward) -> u32 {
    let Backward { problem, gradients, strips, shares, query_schedule, .. } = params;
    // It also writes the zeros of a sequence that has no keys, unless a pass for dQ does.
    let is_all_direct = strips.is_direct(problem.keys.longest) && !problem.keys.is_on_device();
    let of_dq = if is_all_direct || query_schedule.items > 0 { 0 } else { strips.sweep.count };
    (shares.sweep.count + of_dq).max(if gradients.dsinks == 0 { 0 } else { problem.heads })
}

fn unsure_rows(name: &'static str, sequences: &Sequences) -> Result<u32> {
    let rows = if sequences.may_leave_rows_out() { sequences.rows } else { 0 };
    Ok(sweep(name, [sequences.entries, rows, 1, 1])?.count)
}
