//! The launches for the gradient of a bias, which follow the others.

use std::array::from_fn;

use flashcore_kernels::abi::{
    Backward, BiasGradient, BiasSum, BiasType, ScoreBuffer, ScoreView, Sweep, View,
};
use flashcore_kernels::variants::{self, Target, Variant};

use super::demands::Demands;
use super::dispatch::{input_bytes, no_kernel};
use crate::Result;
use crate::error::require;
use crate::kernels::{Kernel, Kernels};
use crate::plan::Machine;
use crate::plan::launch::{Launch, Parameters};
use crate::plan::needs::Needs;
use crate::validate::{ALIGNMENT, BackwardRequest, sweep};

/// A small bias is cut into parts until its CTAs would fill the card this many times.
const WAVES: u32 = 3;
/// Beyond one wave, each CTA must keep this many tiles of scores, or its part costs more than it saves.
const LEAST_TERMS: u64 = 16;

/// Four numbers are a sequence, a head, a query and a key.
pub(super) struct BiasPlan<'d> {
    kernel: &'d Kernel,
    summing_kernel: &'d Kernel,
    /// The call's dense mask, which this kernel reads even where the others have a summary of it.
    mask: ScoreView,
    shape: [u32; 4],
    sequence_ctas: u32,
    grid: Sweep,
    /// The parts of each element, and the elements, unless the first kernel writes the gradient itself.
    parts: Option<([u32; 4], Sweep, Sweep)>,
}

impl<'d> BiasPlan<'d> {
    /// For a bias of this `shape`, which is not empty.
    pub fn new(
        request: &BackwardRequest,
        shape: [u32; 4],
        machine: Machine,
        kernels: &'d Kernels,
    ) -> Result<Self> {
        let needs = Needs::of(&request.forward, machine);
        refuse_what_it_lacks(Demands::of(needs.uses))?;
        let find = |kernel| {
            let variant = Variant { target: Target::Sm80, element: needs.element, kernel };
            kernels.iter().find(|kernel| kernel.variant == variant).ok_or(no_kernel(machine))
        };
        let (ctas, parts) = cut(request, shape, machine);
        let sweeps = || Result::Ok((parts, sweep("bias", parts)?, sweep("bias", shape)?));
        Ok(Self {
            kernel: find(variants::Kernel::BiasGradient)?,
            summing_kernel: find(variants::Kernel::BiasSum)?,
            mask: request.forward.problem.modifiers.mask,
            shape,
            sequence_ctas: ctas[0],
            grid: sweep("bias", ctas)?,
            parts: (parts != [1; 4]).then(sweeps).transpose()?,
        })
    }

    pub fn workspace_bytes(&self) -> u64 {
        let bytes = |(_, parts, elements): (_, Sweep, Sweep)| {
            4 * u64::from(parts.count) * u64::from(elements.count)
        };
        self.parts.map_or(0, bytes)
    }

    /// `workspace` is the address of its own part of the workspace.
    pub fn launches(
        &self,
        &Backward { mut problem, dout, strips, .. }: &Backward,
        dbias: ScoreBuffer,
        workspace: u64,
    ) -> impl Iterator<Item = Launch<'d>> + use<'d> {
        let Self { kernel, shape, sequence_ctas, grid, .. } = *self;
        problem.modifiers.mask = self.mask;
        let sum = self.parts.map(|(sizes, parts, elements)| {
            let from = contiguous(workspace, from_fn(|axis| sizes[axis] * shape[axis]));
            BiasSum { from, to: dbias, elements, parts }
        });
        let in_parts = |view| ScoreBuffer { view, element: BiasType::F32, unused: 0 };
        let results = sum.map_or(dbias, |sum| in_parts(sum.from));
        let has_aligned_rows = has_aligned_rows(results, shape[3]).into();
        let parameters = Parameters::BiasGradient(BiasGradient {
            problem,
            dout,
            strips,
            results,
            grid,
            shape,
            sequence_ctas,
            has_aligned_rows,
        });
        let sum = sum.map(|sum| {
            let threads = sum.elements.count.into();
            Launch::of_threads(self.summing_kernel, threads, Parameters::BiasSum(sum))
        });
        [Launch { kernel, blocks: grid.count, parameters }].into_iter().chain(sum)
    }
}

fn refuse_what_it_lacks(Demands { block_mask, sm_margin }: Demands) -> Result<()> {
    require!(
        !block_mask,
        Unsupported("block_mask"),
        "cannot go with the gradient of a bias; a dense `mask` can"
    );
    require!(!sm_margin, Unsupported("sm_margin"), "cannot go with the gradient of a bias");
    Ok(())
}

/// Along each axis: the CTAs, and the parts that they make of each element. Beyond those of a
/// CTA's own warps, the parts take no more memory than Q, K and V.
fn cut(request: &BackwardRequest, shape: [u32; 4], machine: Machine) -> ([u32; 4], [u32; 4]) {
    let forward = &request.forward;
    let in_tiles = |[batch, heads, queries, keys]: [u32; 4]| {
        [batch, heads, queries.div_ceil(BiasGradient::TILE), keys.div_ceil(BiasGradient::TILE)]
    };
    let product = |sizes: [u32; 4]| sizes.into_iter().map(u64::from).fold(1, u64::saturating_mul);
    let (batch, heads) = (forward.problem.batch, forward.problem.heads);
    let scores = in_tiles([batch, heads, forward.max_queries, forward.max_keys]);
    let mut ctas = in_tiles(shape);
    let mut parts = [1, 1, if shape[2] == 1 { BiasGradient::WARPS } else { 1 }, 1];

    let wave = u64::from(BiasGradient::CTAS_PER_SM * machine.sm_count);
    let idle = (product(scores) / LEAST_TERMS).clamp(wave, u64::from(WAVES) * wave) / product(ctas);
    let room =
        input_bytes(&forward.problem, request.kv_heads) / 4 / product(parts) / product(shape);
    let mut cuts = idle.min(room) as u32;
    for axis in (0..4).filter(|&axis| shape[axis] == 1) {
        ctas[axis] = cuts.min(scores[axis]).max(1);
        parts[axis] *= ctas[axis];
        cuts /= ctas[axis];
    }
    (ctas, parts)
}

/// A tensor of `f32` without gaps.
fn contiguous(address: u64, [_, heads, queries, keys]: [u32; 4]) -> ScoreView {
    let row_stride = 4 * u64::from(keys);
    let head_stride = row_stride * u64::from(queries);
    let batch_stride = head_stride * u64::from(heads);
    ScoreView { rows: View { address, batch_stride, row_stride, head_stride }, key_stride: 4 }
}

fn has_aligned_rows(ScoreBuffer { view, element, .. }: ScoreBuffer, keys: u32) -> bool {
    let View { address, batch_stride, row_stride, head_stride } = view.rows;
    (address | batch_stride | row_stride | head_stride).is_multiple_of(ALIGNMENT)
        && view.key_stride == if element == BiasType::F32 { 4 } else { 2 }
        && keys.is_multiple_of(8)
}
