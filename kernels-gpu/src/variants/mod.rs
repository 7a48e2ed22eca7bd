//! What kernels exist: the compile-time axes, and the one table that lists the shipped variants.
//!
//! A variant's `Debug` form is the Rust expression for it, from which the build generates the
//! entry point; its `Display` form is its name.

/// Declares plain data that can be part of a manifest entry.
macro_rules! configuration {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[cfg_attr(feature = "serde", serde(rename_all = "snake_case", deny_unknown_fields))]
        $item
    )*};
}

mod ampere;
mod backward;
mod budget;
mod fp8;
mod hopper;
mod lean;
mod scores;
mod table;
mod tiled;
mod wide;

use core::fmt;

use crate::abi::{Balance, BiasGradient};

pub use ampere::Ampere;
pub use backward::{AmpereTile, BackwardTile, HopperTile, TwoPassTile, WideTile};
pub use budget::Refusal;
pub use fp8::{Fp8Step, HopperFp8};
pub use hopper::Hopper;
pub use lean::Lean;
pub use scores::Scores;
pub use table::{UNTYPED, shipped};
pub use tiled::{Layout, Reduce, RowState, Tiled};
pub use wide::{Wide, WideStages};

/// The query rows that one warpgroup's matrix instructions cover.
pub const ROW_GROUP: u32 = 64;

configuration! {
    /// One compiled kernel.
    pub struct Variant {
        /// The architecture that its PTX is for.
        pub target: Target,
        /// The type of the output, and of each input that its [`Storage`] leaves in 16 bits.
        pub element: Element,
        /// The kernel, with its compile-time configuration.
        pub kernel: Kernel,
    }

    /// A kernel family and its configuration.
    pub enum Kernel {
        /// The forward pass by TMA and wgmma. Takes [`HopperForward`](crate::abi::HopperForward).
        Hopper(Hopper),
        /// The same on the FP8 tensor cores. Takes the same.
        HopperFp8(HopperFp8),
        /// The forward pass by cp.async and mma.sync. Takes [`Forward`](crate::abi::Forward).
        Ampere(Ampere),
        /// The plain forward pass, to learn from. Takes [`Forward`](crate::abi::Forward).
        Tiled(Tiled),
        /// The forward pass on Hopper for wide heads and chosen keys. Takes [`HopperWide`](crate::abi::HopperWide).
        Wide(Wide),
        /// The forward pass on Hopper for small decodes. Takes [`Forward`](crate::abi::Forward).
        Lean(Lean),
        /// Zeroes a `hopper` kernel's counter. Takes [`Clear`](crate::abi::Clear).
        Clear,
        /// Makes a schedule from the real lengths. Takes [`Balance`](crate::abi::Balance).
        Balance,
        /// Makes a block mask. Takes [`MaskBuild`](crate::abi::MaskBuild).
        BlockMask,
        /// Finishes a forward pass with split keys. Takes [`Combine`](crate::abi::Combine).
        Combine,
        /// Joins finished results by their LSE. Takes [`Merge`](crate::abi::Merge).
        Merge,
        /// Adds keys and values to a cache. Takes [`Append`](crate::abi::Append).
        Append,
        /// Turns Q, K and V into e4m3. Takes [`Quantize`](crate::abi::Quantize).
        Quantize,
        /// The backward pass by TMA and wgmma. Takes [`HopperBackward`](crate::abi::HopperBackward).
        HopperBackward(HopperTile),
        /// The same for wide heads, with a pass of its own for dQ. Takes the same.
        TwoPassBackward(TwoPassTile),
        /// The same for heads wider than 256, with a sweep for each gradient. Takes the same.
        WideBackward(WideTile),
        /// The backward pass by `cp.async` and `mma.sync`. Takes [`Backward`](crate::abi::Backward).
        AmpereBackward(AmpereTile),
        /// Fills the workspace of a backward pass. Takes [`Backward`](crate::abi::Backward).
        BackwardPrepare,
        /// Turns that workspace into dQ. Takes [`Backward`](crate::abi::Backward).
        BackwardFinish,
        /// The gradient of a bias. Takes [`BiasGradient`].
        BiasGradient,
        /// Adds up the parts of that. Takes [`BiasSum`](crate::abi::BiasSum).
        BiasSum,
    }

    /// A PTX target.
    pub enum Target {
        /// Ampere's instructions, which every later card also runs.
        Sm80,
        /// Hopper's own instructions, which no other card runs.
        Sm90a,
    }

    /// A 16-bit floating-point type.
    pub enum Element {
        /// IEEE half precision.
        F16,
        /// bfloat16.
        Bf16,
    }

    /// Which of Q, K and V are e4m3.
    #[derive(Default)]
    pub enum Storage {
        /// None.
        #[default]
        Half,
        /// K and V, which are widened to the type of Q.
        Fp8Cache,
        /// All three, for the FP8 tensor cores.
        Fp8,
    }
}

impl Storage {
    /// The size of an element of Q.
    pub const fn query_bytes(self) -> u32 {
        if matches!(self, Self::Fp8) { 1 } else { 2 }
    }

    /// The size of an element of K or V.
    pub const fn cache_bytes(self) -> u32 {
        if matches!(self, Self::Half) { 2 } else { 1 }
    }
}

impl Target {
    /// The name that rustc and ptxas know it by.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sm80 => "sm_80",
            Self::Sm90a => "sm_90a",
        }
    }

    /// The most shared memory that one block can have.
    pub const fn shared_bytes_limit(self) -> u32 {
        match self {
            Self::Sm80 => 163 * 1024,
            Self::Sm90a => 227 * 1024,
        }
    }
}

/// What a block of a kernel needs; the build writes the bounds into the PTX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resources {
    /// Threads in a block.
    pub threads: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// How many blocks must fit on one SM, which bounds the registers of a thread.
    pub min_blocks_per_sm: u32,
    /// A further cap on the registers of a thread.
    pub max_registers: Option<u32>,
    /// The blocks of a cluster; the grid is a multiple of this.
    pub cluster_blocks: u32,
}

impl Resources {
    /// What a kernel needs that goes over its tensors once, by a [`Sweep`](crate::abi::Sweep).
    pub const SWEEP: Self = Self {
        threads: 128,
        shared_bytes: 0,
        min_blocks_per_sm: 1,
        max_registers: None,
        cluster_blocks: 1,
    };
}

/// The size of a swizzled tile of 16-bit elements, which has whole panels.
const fn shared_tile_bytes(rows: u32, columns: u32) -> u32 {
    rows * columns.next_multiple_of(crate::abi::PANEL_COLUMNS) * 2
}

/// A parameter that is left at its default stays out of manifests and tuning tables.
#[cfg(feature = "serde")]
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Writes the part of a name that gives the head dims.
fn write_dims(f: &mut fmt::Formatter<'_>, dim_qk: u32, dim_v: u32) -> fmt::Result {
    if dim_v == dim_qk { write!(f, "d{dim_qk}") } else { write!(f, "d{dim_qk}v{dim_v}") }
}

/// Adds to a name the words whose flags are set.
fn write_flags(f: &mut fmt::Formatter<'_>, flags: &[(bool, &str)]) -> fmt::Result {
    flags.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, word)| write!(f, "_{word}"))
}

impl Variant {
    /// What a block needs.
    pub const fn resources(&self) -> Resources {
        match self.kernel {
            Kernel::Hopper(config) => config.resources(),
            Kernel::HopperFp8(config) => config.resources(),
            Kernel::Ampere(config) => config.resources(),
            Kernel::Tiled(config) => config.resources(),
            Kernel::Wide(config) => config.resources(),
            Kernel::Lean(config) => config.resources(),
            Kernel::Clear => Resources { threads: 1, ..Resources::SWEEP },
            Kernel::Balance => Resources {
                threads: Balance::THREADS,
                shared_bytes: Balance::SHARED_BYTES,
                ..Resources::SWEEP
            },
            Kernel::BlockMask => Resources {
                shared_bytes: crate::abi::MaskBuild::SHARED_BYTES,
                min_blocks_per_sm: 9,
                ..Resources::SWEEP
            },
            // A small decode's whole grid then fits the few SMs that its attention leaves free, and
            // so does not hold up the next kernel's start.
            Kernel::Combine => Resources { min_blocks_per_sm: 6, ..Resources::SWEEP },
            Kernel::Quantize => Resources { min_blocks_per_sm: 12, ..Resources::SWEEP },
            Kernel::Merge | Kernel::Append => Resources::SWEEP,
            Kernel::HopperBackward(tile) => tile.resources(),
            Kernel::TwoPassBackward(tile) => tile.resources(),
            Kernel::WideBackward(tile) => tile.resources(),
            Kernel::AmpereBackward(tile) => tile.resources(),
            Kernel::BackwardPrepare | Kernel::BackwardFinish => Resources::SWEEP,
            Kernel::BiasGradient => Resources {
                threads: 32 * BiasGradient::WARPS,
                shared_bytes: BiasGradient::SHARED_BYTES,
                min_blocks_per_sm: BiasGradient::CTAS_PER_SM,
                ..Resources::SWEEP
            },
            Kernel::BiasSum => Resources::SWEEP,
        }
    }

    /// Which inputs of attention it takes as e4m3.
    pub const fn storage(&self) -> Storage {
        match self.kernel {
            Kernel::Hopper(config) if config.has_fp8_cache() => Storage::Fp8Cache,
            Kernel::Ampere(config) if config.fp8_cache => Storage::Fp8Cache,
            Kernel::Wide(config) if config.fp8_cache => Storage::Fp8Cache,
            Kernel::HopperFp8(_) => Storage::Fp8,
            _ => Storage::Half,
        }
    }

    /// Whether it walks over the lists of a [`BlockMask`](crate::abi::BlockMask). No other kernel
    /// takes one, and it takes no call without.
    pub const fn is_listed(&self) -> bool {
        match self.kernel {
            Kernel::Hopper(Hopper { listed, .. })
            | Kernel::Ampere(Ampere { listed, .. })
            | Kernel::HopperBackward(HopperTile(BackwardTile { listed, .. }))
            | Kernel::AmpereBackward(AmpereTile(BackwardTile { listed, .. })) => listed,
            _ => false,
        }
    }

    /// Whether dispatch can pick it, in which case it must be free of spills and stack frames.
    pub const fn is_dispatchable(&self) -> bool {
        !matches!(self.kernel, Kernel::Tiled(_))
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = match self.element {
            Element::F16 => "f16",
            Element::Bf16 => "bf16",
        };
        match self.kernel {
            Kernel::Hopper(config) => write!(f, "hopper_{element}_{config}"),
            Kernel::HopperFp8(config) => write!(f, "hopper_fp8_{element}_{config}"),
            Kernel::Ampere(config) => write!(f, "ampere_{element}_{config}"),
            Kernel::Tiled(config) => write!(f, "tiled_{element}_{config}"),
            Kernel::Wide(config) => write!(f, "wide_{element}_{config}"),
            Kernel::Lean(config) => write!(f, "lean_{element}_{config}"),
            Kernel::Clear => write!(f, "clear_{}", self.target.name()),
            Kernel::Balance => write!(f, "balance_{}", self.target.name()),
            Kernel::BlockMask => write!(f, "block_mask_{}", self.target.name()),
            Kernel::Combine => write!(f, "combine_{element}_{}", self.target.name()),
            Kernel::Merge => write!(f, "merge_{element}_{}", self.target.name()),
            Kernel::Quantize => write!(f, "quantize_{element}_{}", self.target.name()),
            Kernel::Append => write!(f, "append_{element}_{}", self.target.name()),
            Kernel::HopperBackward(tile) => write!(f, "hopper_backward_{element}_{}", tile.0),
            Kernel::TwoPassBackward(tile) => write!(f, "two_pass_backward_{element}_{}", tile.0),
            Kernel::WideBackward(tile) => write!(f, "wide_backward_{element}_{}", tile.0),
            Kernel::AmpereBackward(tile) => write!(f, "ampere_backward_{element}_{}", tile.0),
            Kernel::BackwardPrepare => {
                write!(f, "backward_prepare_{element}_{}", self.target.name())
            }
            Kernel::BackwardFinish => write!(f, "backward_finish_{element}_{}", self.target.name()),
            Kernel::BiasGradient => write!(f, "bias_gradient_{element}"),
            Kernel::BiasSum => write!(f, "bias_sum_{element}"),
        }
    }
}
