//! The case list. A case's name is its path in this tree: `group/case/variation`.

mod bias_gradient;
mod block_masks;
mod dense;
mod distributions;
mod faults;
mod fp8;
mod kernels;
mod lean;
mod out_of_range;
mod random;
mod serving;
mod steps;
mod training;
mod wide;

use flashcore::Arch;
use flashcore_reference::{Element, Problem};

pub use kernels::for_kernel;
pub use random::{random, random_gradients, random_masks, random_step, random_values};

use crate::workload::{Fp8Use, Inputs, Latent, Workload};

/// With so few SMs, a small problem gets the tiles of a large one, and several to a block.
const FEW_SMS: u32 = 3;

/// One call, and what must hold of it.
#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub workload: Workload,
    /// Replaces some of the seeded inputs.
    pub edit: fn(&mut Problem),
    pub trial: Trial,
    /// The most runs that a repeated backward pass gets after its first; otherwise the device's default.
    pub repeats: Option<u64>,
    /// The kernel to force, of either pass; otherwise dispatch picks.
    pub kernel: Option<String>,
    /// The architecture to plan for; otherwise the device's own.
    pub arch: Option<Arch>,
    /// How many SMs to plan for; otherwise all that the device has.
    pub sms: Option<u32>,
    pub tier: Tier,
    /// Whether the case means something only in its workload's own element type.
    pub one_element: bool,
}

/// When a case runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Always: it is part of the covering subset.
    Quick,
    /// In the full list.
    Full,
    /// In the full list on a GPU. The simulator runs it only when asked for nothing smaller.
    Huge,
}

/// What is done with a case. Unless it says otherwise, every trial compares with float64, finds
/// every output written, and finds the bytes around the outputs unchanged.
#[derive(Clone)]
pub enum Trial {
    Once,
    /// The output is also `allclose` to float64 at this tolerance.
    AllClose(f64),
    /// The RMS of the output's error is also at most this share of the RMS of the output.
    RelativeRms(f64),
    /// Further runs give the same bits; of dQ, only if the workload is deterministic.
    Repeated,
    /// Contiguous copies of the inputs give the same bits.
    AsContiguous,
    /// As `AsContiguous`, or else the call is refused with the name of a tensor.
    AsContiguousOrRefused,
    /// Each sequence gets the same bits in a batch of its own.
    BatchInvariant,
    /// The output is NaN wherever float64's is.
    NanSpreads,
    /// The keys are cut at these positions, and the results of the parts are merged.
    Merged(&'static [i32]),
    /// This puts the lengths or page numbers of all but the first sequence out of range. The first
    /// is still right, and the others are finite, so nothing came from beyond the tensors. New rows
    /// that have no place are dropped.
    OutOfRange(fn(&mut Inputs)),
    /// The results mean nothing, but both passes end, and write nothing else.
    WithinBounds,
    /// The gradients are compared with what float64 makes of the output that the forward pass gave,
    /// whose rounding alone can take them past their bound.
    GivenOutput,
    /// The gradients are finite, though an `f32` LSE cannot describe the rows.
    FiniteGradients,
    /// A run on a stream of its own gives the same bits. Needs a GPU.
    SideStream,
    /// A captured graph, replayed on new values with used lengths that grow by this many keys each
    /// time, gives the bits of a direct call. Needs a GPU.
    Replayed {
        growth: usize,
    },
}

fn case(name: impl Into<String>, workload: Workload) -> Case {
    Case {
        name: name.into(),
        workload,
        edit: |_| {},
        trial: Trial::Once,
        repeats: None,
        kernel: None,
        arch: None,
        sms: None,
        tier: Tier::Quick,
        one_element: false,
    }
}

impl Case {
    /// The inputs of `workload`, as this case wants them.
    pub fn inputs_of(&self, workload: &Workload) -> Inputs {
        let mut inputs = workload.inputs();
        if !matches!(self.trial, Trial::OutOfRange(_)) {
            inputs.poison_unused_rows();
        }
        (self.edit)(&mut inputs.problem);
        workload.round_to_e4m3(&mut inputs);
        workload.share_values(&mut inputs.problem);
        inputs
    }

    pub fn needs_gpu(&self) -> bool {
        matches!(self.trial, Trial::SideStream | Trial::Replayed { .. })
    }

    /// Whether older cards refuse it.
    pub fn needs_hopper(&self) -> bool {
        let Workload { backward, dim, dim_v, latent, chosen, fp8, .. } = self.workload;
        (backward || fp8.is_some()) && dim.max(dim_v) > 256
            || latent == Some(Latent::Qv)
            || chosen.is_some()
            || fp8 == Some(Fp8Use::Quantize)
    }

    fn edit(self, edit: fn(&mut Problem)) -> Self {
        Self { edit, ..self }
    }

    fn trial(self, trial: Trial) -> Self {
        Self { trial, ..self }
    }

    fn tier(self, tier: Tier) -> Self {
        Self { tier, ..self }
    }

    fn quick_if(self, quick: bool) -> Self {
        self.tier(if quick { Tier::Quick } else { Tier::Full })
    }

    fn only(self, element: Element) -> Self {
        Self { workload: self.workload.element(element), one_element: true, ..self }
    }

    /// The case in both types, on all SMs and on few. The covering subset takes one, by `turn`, so
    /// that neighbouring cases differ in type.
    fn variations(self, turn: usize) -> Vec<Self> {
        let mut all = Vec::new();
        for (suffix, element, sms) in [
            ("f16-all-sms", Element::F16, None),
            ("bf16-few-sms", Element::Bf16, Some(FEW_SMS)),
            ("f16-few-sms", Element::F16, Some(FEW_SMS)),
            ("bf16-all-sms", Element::Bf16, None),
        ] {
            let wanted = !self.one_element || element == self.workload.element;
            if wanted && (sms.is_none() || self.tier != Tier::Huge) {
                let name = format!("{}/{suffix}", self.name);
                let workload = self.workload.clone().element(element);
                all.push(Self { name, workload, sms, ..self.clone() });
            }
        }
        if self.tier == Tier::Quick {
            let chosen = turn % all.len();
            all = all.into_iter().zip(0..).map(|(case, i)| case.quick_if(i == chosen)).collect();
        }
        all
    }
}

/// The cases that leave the choice of kernel to dispatch.
pub fn dispatched() -> Vec<Case> {
    let groups = [
        ("shapes", dense::shapes()),
        ("dims", dense::dims()),
        ("scales", dense::scales()),
        ("views", dense::views()),
        ("launches", dense::launches()),
        ("windows", serving::windows()),
        ("modifiers", serving::modifiers()),
        ("packed", serving::packed_batches()),
        ("caches", serving::caches()),
        ("splits", serving::splits()),
        ("append", serving::appends()),
        ("out-of-range", out_of_range::all()),
        ("faults", faults::all()),
        ("dropout", training::dropout()),
        ("gradients", training::gradients()),
        ("bias-gradient", bias_gradient::bias_gradient()),
        ("distributions", distributions::all()),
        ("steps", steps::all()),
        ("wide", wide::all()),
        ("fp8", fp8::all()),
        ("block-masks", block_masks::all()),
        ("out-of-range", block_masks::malformed()),
    ];
    let named = groups.into_iter().flat_map(|(group, cases)| {
        cases.into_iter().map(move |case| Case { name: format!("{group}/{}", case.name), ..case })
    });
    named.zip(0..).flat_map(|(case, turn)| case.variations(turn)).collect()
}
