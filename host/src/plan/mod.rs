//! From a valid request and a description of the device to launches. Nothing here touches a device.

mod ampere;
mod append;
mod attend;
mod backward;
mod balance;
mod block_mask;
mod combine;
mod cost;
mod dispatch;
mod family;
mod fp8;
mod hopper;
mod launch;
mod lean;
mod needs;
mod quantize;
mod recent;
mod runs;
mod schedule;
mod short;
mod slices;
mod spread;
mod summary;
#[cfg(test)]
mod tests;
mod tiled;
mod tuned;
mod wide;
mod workload;

use arrayvec::ArrayVec;
use flashcore_kernels::abi::{Append, Output, View};
use flashcore_kernels::variants::{self, Element, Storage};

pub(crate) use self::append::launch as append_launch;
use self::attend::Attend;
pub(crate) use self::backward::{BackwardPlan, family_of as backward_family};
pub(crate) use self::block_mask::MaskPlan;
use self::dispatch::Choice;
pub(crate) use self::family::family_of;
pub(crate) use self::launch::{Launch, MapElement, Parameters, TensorMapLayout};
use self::needs::Needs;
use self::quantize::QuantizePlan;
pub(crate) use self::recent::Recent;
use self::slices::Slices;
use self::summary::{Pass, Summary};
use crate::error::require;
use crate::kernels::{Kernel, Kernels};
use crate::validate::Request;
use crate::{Arch, Error, Result};

/// An array of a workspace that is padded to this starts on a cache line, if the workspace does.
const LINE_BYTES: u64 = 128;

/// What planning knows of a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Machine {
    pub arch: Arch,
    pub sm_count: u32,
}

impl Machine {
    /// The machine without a `margin` of its SMs.
    fn less(self, margin: usize) -> Result<Self> {
        let sms = self.sm_count;
        require!(
            margin < sms as usize,
            "sm_margin",
            "is {margin}, which leaves none of the {sms} SMs"
        );
        Ok(Self { sm_count: sms - margin as u32, ..self })
    }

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
/// The workspace holds a mask's summary, any copies of the inputs, the partial results, the counter
/// and the shares, in that order.
pub(crate) struct ForwardPlan<'d> {
    pub request: Request,
    summary: Option<Summary<'d>>,
    append: Option<&'d Kernel>,
    quantize: Option<QuantizePlan<'d>>,
    /// None if there is no query.
    attend: Option<Attend<'d>>,
    slices: Slices,
}

impl<'d> ForwardPlan<'d> {
    pub fn new(
        mut request: Request,
        machine: Machine,
        kernels: &'d Kernels,
        forced: Option<&'d Kernel>,
    ) -> Result<Self> {
        let machine = machine.less(request.sm_margin)?;
        request.adopt_scores_of(forced);
        if request.storage == Storage::Fp8 {
            dispatch::settle_fp8(&mut request, machine, kernels, forced)?;
        }
        let summary = Summary::new(&mut request, Pass::Forward, machine, kernels, forced)?;
        let has_new_rows =
            request.append.as_ref().is_some_and(|append| append::threads(append) > 0);
        let append =
            has_new_rows.then(|| machine.find(kernels, variants::Kernel::Append, request.element));
        let (problem, mut slices) = (&request.problem, Slices::default());
        let attend = if [problem.batch, problem.heads, problem.queries.rows].contains(&0) {
            let needs = Needs::of(&request, machine);
            forced.map(|kernel| dispatch::check_forced(kernel, &needs)).transpose()?;
            None
        } else {
            let choice = dispatch::choose(&request, machine, kernels, forced)?;
            slices = Slices::cut(&mut request.problem, choice.family().slice_columns());
            Some(Attend::new(&mut request, choice, machine, kernels)?)
        };
        let quantize = (request.quantize && attend.is_some())
            .then(|| QuantizePlan::new(&request, machine, kernels));
        Ok(Self {
            request,
            summary,
            append: append.transpose()?,
            quantize: quantize.transpose()?,
            attend,
            slices,
        })
    }

    pub fn choice(&self) -> Option<&Choice<'d>> {
        self.attend.as_ref().map(|attend| &attend.choice)
    }

    pub fn workspace_bytes(&self) -> usize {
        let attend = self.attend.as_ref().map_or(0, Attend::workspace_bytes);
        (self.summary.as_ref().map_or(0, Summary::workspace_bytes) + self.copied_bytes() + attend)
            as usize
    }

    pub fn launches(&self, output: Output, mut workspace: u64) -> ArrayVec<Launch<'d>, 10> {
        let mut launches = ArrayVec::new();
        let mut problem = self.request.problem;
        if let Some(summary) = &self.summary {
            launches.extend(summary.launches(&mut problem, workspace));
            workspace += summary.workspace_bytes();
        }
        if let (Some(kernel), Some(append)) = (self.append, &self.request.append) {
            problem.q = append::queries(append, workspace);
            launches.push(append::launch(kernel, Append { q_rotated: problem.q, ..*append }));
        }
        if let Some(quantize) = &self.quantize {
            launches.extend(quantize.launches(&mut problem, workspace));
        }
        if let Some(attend) = &self.attend {
            for (problem, output) in self.slices.each(problem, output) {
                launches.extend(attend.launches(problem, output, workspace + self.copied_bytes()));
            }
        }
        launches
    }

    /// A call that quantises its inputs appends nothing.
    fn copied_bytes(&self) -> u64 {
        let quantized = self.quantize.as_ref().map_or(0, |quantize| quantize.workspace_bytes);
        self.request.append.as_ref().map_or(quantized, append::workspace_bytes)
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
