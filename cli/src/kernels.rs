//! The attention kernels of a device: finding them by name, and what their tiles are.

use anyhow::{Context, Result, ensure};
use flashcore::Device;
use flashcore::unstable::{self, CompiledKernel};
use flashcore_kernels::variants::{
    self, AmpereTile, HopperTile, Kernel, Lean, Scores, Storage, TwoPassTile, Variant, Wide,
    WideTile,
};
use flashcore_reference::{Bound, Element};
use itertools::Itertools;

use crate::workload::{Extent, Fp8Use, Slopes, Workload};

/// What `check` needs to know to aim at a kernel's edges.
pub struct KernelInfo {
    pub name: String,
    pub element: Element,
    pub fp8: Option<Fp8Use>,
    pub dim: usize,
    pub dim_v: usize,
    /// The queries of a tile.
    pub block_m: usize,
    pub block_n: usize,
    /// The SMs that share a tile.
    pub cluster_blocks: u32,
    /// Whether it takes a softcap, ALiBi, a mask, a bias and any scale.
    pub modifies_scores: bool,
    pub scores: Scores,
    /// Whether it takes a paged cache and split keys.
    pub pages_and_splits: bool,
    pub takes_chunks: bool,
    pub is_backward: bool,
    /// Whether each value must be the start of its key.
    pub is_latent: bool,
    pub takes_key_lists: bool,
    /// Whether it walks the lists of a block mask.
    pub is_listed: bool,
    /// The keys that a CTA takes at once, if it is a `lean` kernel, and so only for one query.
    pub lean_round: Option<usize>,
}

impl KernelInfo {
    pub fn new(device: &Device, name: &str) -> Result<Self> {
        let variant = compiled(device, name)?.variant;
        let (sizes, scores) = sizes_and_scores(&variant)
            .with_context(|| format!("`check` has no cases for the family of {name}"))?;
        ensure!(!scores.is_custom(), "the reference lacks the score function of {name}");
        let [dim, dim_v, block_m, block_n] = sizes.map(|size| size as usize);
        let element = reference_element(variant.element);
        let modifies_scores = scores == Scores::General;
        let pages_and_splits = !matches!(variant.kernel, Kernel::Tiled(_));
        let is_backward = device.backward_kernel_names().any(|backward| backward == name);
        let takes_chunks =
            matches!(variant.kernel, Kernel::Hopper(_) | Kernel::HopperFp8(_) | Kernel::Wide(_))
                || modifies_scores && !is_backward;
        Ok(Self {
            is_backward,
            is_latent: matches!(variant.kernel, Kernel::Wide(config) if config.latent),
            takes_key_lists: matches!(variant.kernel, Kernel::Wide(c) if c.cluster_blocks == 1),
            is_listed: variant.is_listed(),
            lean_round: match variant.kernel {
                Kernel::Lean(config) => Some(config.keys_per_round() as usize),
                _ => None,
            },
            name: name.to_owned(),
            element,
            fp8: match variant.storage() {
                Storage::Half => None,
                Storage::Fp8Cache => Some(Fp8Use::Cache),
                Storage::Fp8 => Some(Fp8Use::All),
            },
            dim,
            dim_v,
            block_m,
            block_n,
            cluster_blocks: variant.resources().cluster_blocks,
            modifies_scores,
            scores,
            pages_and_splits,
            takes_chunks,
        })
    }

    /// Adds the score modifier that the kernel is made for, unless the workload has it.
    pub fn with_own_modifier(&self, mut workload: Workload) -> Workload {
        match self.scores {
            Scores::Softcap => workload.softcap = workload.softcap.or(Some(20.0)),
            Scores::Alibi => workload.alibi = workload.alibi.or(Some(Slopes::PerSequenceAndHead)),
            Scores::Bias => workload.bias = workload.bias.or(Some(Extent::Full)),
            Scores::Dropout => workload.dropout = workload.dropout.or(Some(0.3)),
            _ => {}
        }
        workload
    }
}

/// The two dims, a tile's queries and a block's keys in an attention kernel, and its inner loop.
pub fn sizes_and_scores(variant: &Variant) -> Option<([u32; 4], Scores)> {
    Some(match variant.kernel {
        Kernel::Hopper(c) => ([c.dim_qk, c.dim_v, c.tile_rows(), c.block_n], c.scores),
        Kernel::HopperFp8(c) => ([c.dim_qk, c.dim_v, c.block_m, c.block_n], Scores::Plain),
        Kernel::Ampere(c) => ([c.dim_qk, c.widest_value(), c.block_m, c.block_n], c.scores),
        Kernel::Tiled(c) => ([c.dim, c.dim, c.block_m, c.block_n], Scores::Plain),
        Kernel::Wide(c) => ([c.dim_qk, c.dim_v, c.tile_rows(), Wide::BLOCK_N], c.scores),
        Kernel::Lean(c) => ([c.dim, c.dim, Lean::BLOCK_M, c.block_n], c.scores),
        Kernel::HopperBackward(HopperTile(c))
        | Kernel::TwoPassBackward(TwoPassTile(c))
        | Kernel::WideBackward(WideTile(c))
        | Kernel::AmpereBackward(AmpereTile(c)) => {
            ([c.dim_qk, c.dim_v, c.block_m, c.block_n], c.scores)
        }
        Kernel::Clear
        | Kernel::Balance
        | Kernel::BlockMask
        | Kernel::Combine
        | Kernel::Merge
        | Kernel::Append
        | Kernel::BiasGradient
        | Kernel::BiasSum
        | Kernel::Quantize
        | Kernel::BackwardPrepare
        | Kernel::BackwardFinish => return None,
    })
}

pub fn reference_element(element: variants::Element) -> Element {
    match element {
        variants::Element::F16 => Element::F16,
        variants::Element::Bf16 => Element::Bf16,
    }
}

pub fn compiled<'a>(device: &'a Device, name: &str) -> Result<&'a CompiledKernel> {
    let found = unstable::kernels(device).find(|kernel| kernel.name == name);
    found.with_context(|| format!("there is no kernel {name}"))
}

/// How close to float64 a kernel's results must be. Only scores rounded to f16 earn more room.
pub fn bound(device: &Device, name: &str) -> Result<Bound> {
    Ok(match compiled(device, name)?.variant.kernel {
        Kernel::Tiled(config) if config.half_scores => Bound::AllClose(1e-2),
        _ => Bound::Unfused,
    })
}

/// The kernels of both passes.
pub fn names(device: &Device) -> impl Iterator<Item = &str> {
    device.kernel_names().chain(device.backward_kernel_names())
}

/// The `candidates` that the patterns stand for. A pattern is a whole name, a part of names, or `all`.
pub fn matching<'a>(
    device: &Device,
    candidates: impl Iterator<Item = &'a str>,
    patterns: &[String],
) -> Result<Vec<String>> {
    let candidates: Vec<&str> = candidates.collect();
    let mut names = Vec::new();
    for pattern in patterns {
        let is_whole = candidates.contains(&pattern.as_str());
        let matches = |name: &&str| match is_whole {
            true => name == pattern,
            false => pattern == "all" || name.contains(pattern),
        };
        let found: Vec<_> = candidates.iter().copied().filter(matches).map(str::to_owned).collect();
        ensure!(
            !found.is_empty(),
            "--kernel {pattern} matches no kernel for {}; there are: {}",
            device.arch(),
            candidates.join(", ")
        );
        names.extend(found);
    }
    Ok(names.into_iter().unique().collect())
}
