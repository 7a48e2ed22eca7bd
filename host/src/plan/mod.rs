//! From a valid request and a description of the device to launches. Nothing here touches a device.

mod ampere;
mod append;
mod backward;
mod combine;
mod cost;
mod dispatch;
mod family;
mod hopper;
mod launch;
mod needs;
mod recent;
mod schedule;
#[cfg(test)]
mod tests;
mod tiled;
mod tuned;
mod workload;

use arrayvec::ArrayVec;
use flashcore_kernels::abi::{Clear, Forward, Output, Schedule, View};
use flashcore_kernels::variants::{self, CLEAR, Element};

pub(crate) use self::backward::{BackwardPlan, tile_of as backward_tile};
use self::combine::CombinePlan;
use self::dispatch::Choice;
use self::family::Grid;
pub(crate) use self::family::family_of;
pub(crate) use self::launch::{Launch, Parameters, TensorMapLayout};
use self::needs::Needs;
pub(crate) use self::recent::Recent;
use self::workload::Workload;
use crate::kernels::{Kernel, Kernels};
use crate::validate::{ALIGNMENT, Request};
use crate::{Arch, Error, Result};

/// What planning knows of a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Machine {
    pub arch: Arch,
    pub sm_count: u32,
}

impl Machine {
    /// The variant of a kernel with no configuration that suits this machine best.
    pub fn find(
        self,
        kernels: &Kernels,
        family: variants::Kernel,
        element: Element,
    ) -> Result<&Kernel> {
        let suits = |kernel: &&Kernel| {
            let variant = &kernel.variant;
            (variant.kernel, variant.element) == (family, element) && self.arch.runs(variant)
        };
        let newest = kernels.iter().filter(suits).max_by_key(|kernel| kernel.variant.target as u8);
        newest.ok_or_else(|| Error::Unsupported {
            argument: "device",
            reason: format!("is {}, for which there is no {family:?} kernel", self.arch),
        })
    }
}

/// A forward pass, all but the addresses of its outputs and its workspace.
///
/// The workspace holds the rotated queries, the partial results and the counter, in that order.
pub(crate) struct ForwardPlan<'d> {
    pub request: Request,
    append: Option<&'d Kernel>,
    /// None if there is no query.
    attend: Option<Attend<'d>>,
}

/// The attention kernel's launch, and what it needs before and after.
struct Attend<'d> {
    choice: Choice<'d>,
    schedule: Schedule,
    blocks: u32,
    /// The kernel that zeroes the counter, if items are drawn from one.
    clear: Option<&'d Kernel>,
    combine: Option<CombinePlan<'d>>,
}

impl<'d> ForwardPlan<'d> {
    pub fn new(
        mut request: Request,
        machine: Machine,
        kernels: &'d Kernels,
        forced: Option<&'d Kernel>,
    ) -> Result<Self> {
        let has_new_rows =
            request.append.as_ref().is_some_and(|append| append::threads(append) > 0);
        let append =
            has_new_rows.then(|| machine.find(kernels, variants::Kernel::Append, request.element));
        let problem = &request.problem;
        let attend = if [problem.batch, problem.heads, problem.queries.rows].contains(&0) {
            let needs = Needs::of(&request, machine);
            forced.map(|kernel| dispatch::check_forced(kernel, &needs)).transpose()?;
            None
        } else {
            let choice = dispatch::choose(&request, machine, kernels, forced)?;
            Some(Attend::new(&mut request, choice, machine, kernels)?)
        };
        Ok(Self { request, append: append.transpose()?, attend })
    }

    pub fn choice(&self) -> Option<&Choice<'d>> {
        self.attend.as_ref().map(|attend| &attend.choice)
    }

    pub fn workspace_bytes(&self) -> usize {
        (self.rotated_bytes() + self.attend.as_ref().map_or(0, Attend::workspace_bytes)) as usize
    }

    pub fn launches(&self, output: Output, workspace: u64) -> ArrayVec<Launch<'d>, 4> {
        let mut launches = ArrayVec::new();
        let mut problem = self.request.problem;
        let scratch = workspace + self.rotated_bytes();
        if let (Some(kernel), Some(append)) = (self.append, &self.request.append) {
            problem.q = append::queries(append, workspace);
            launches.push(append::launch(kernel, append, problem.q));
        }
        if let Some(attend) = &self.attend {
            let mut schedule = attend.schedule;
            if let Some(kernel) = attend.clear {
                schedule.counter = scratch + attend.partial_bytes();
                let parameters = Parameters::Clear(Clear { counter: schedule.counter });
                launches.push(Launch::of_threads(kernel, 1, parameters));
            }
            let partial =
                attend.combine.as_ref().map_or(output, |combine| combine.partial(scratch));
            launches.push(attend.launch(Forward { problem, output: partial, schedule }));
            if let Some(combine) = &attend.combine {
                launches.push(combine.launch(&self.request, partial, output));
            }
        }
        launches
    }

    fn rotated_bytes(&self) -> u64 {
        self.request.append.as_ref().map_or(0, append::workspace_bytes)
    }
}

impl<'d> Attend<'d> {
    /// Also adapts the request to the chosen kernel.
    fn new(
        request: &mut Request,
        choice: Choice<'d>,
        machine: Machine,
        kernels: &'d Kernels,
    ) -> Result<Self> {
        request.scores = choice.tile.scores;
        let load = Workload::of(request);
        let schedule = schedule::number_items(request, &load, &choice)?;
        choice.family().prepare(&mut request.problem);
        let (blocks, has_counter) = match choice.tile.grid {
            Grid::Persistent => {
                let clusters = choice.tile.slots(machine);
                let has_counter = schedule::needs_counter(&load, &schedule, clusters);
                (schedule.items.min(clusters) * choice.tile.sms_per_item, has_counter)
            }
            Grid::OnePerItem | Grid::OnePerWholeTile => (schedule.items, false),
        };
        let clear = has_counter.then(|| machine.find(kernels, CLEAR.kernel, CLEAR.element));
        let combine = (choice.splits > 1).then(|| {
            let kernel = machine.find(kernels, variants::Kernel::Combine, request.element)?;
            CombinePlan::new(kernel, request, choice.splits)
        });
        let (clear, combine) = (clear.transpose()?, combine.transpose()?);
        Ok(Self { choice, schedule, blocks, clear, combine })
    }

    fn partial_bytes(&self) -> u64 {
        self.combine.as_ref().map_or(0, CombinePlan::workspace_bytes)
    }

    fn workspace_bytes(&self) -> u64 {
        self.partial_bytes() + if self.clear.is_some() { ALIGNMENT } else { 0 }
    }

    fn launch(&self, forward: Forward) -> Launch<'d> {
        let kernel = self.choice.kernel;
        let parameters = self.choice.family().parameters(kernel.variant.element, forward);
        Launch { kernel, blocks: self.blocks, parameters }
    }
}

/// A tensor with no gaps, that has `head_bytes` for each head.
fn contiguous(address: u64, rows: u32, heads: u32, head_bytes: u64) -> View {
    let row_stride = u64::from(heads) * head_bytes;
    View {
        address,
        batch_stride: u64::from(rows) * row_stride,
        row_stride,
        head_stride: head_bytes,
    }
}
