//! Launch parameters: the plain data that the host fills in and a kernel reads.
//!
//! Addresses are device addresses, and 0 means "not given". Strides are in bytes. No struct has
//! padding, so each can be copied as bytes.

mod append;
mod backward;
mod balance;
mod bias;
mod block_mask;
mod combine;
mod divisor;
mod forward;
mod fp8;
mod order;
mod problem;
mod quantize;
mod runs;
mod sweep;
mod wide;

pub use append::{Append, Narrow, Rotary, Slots};
pub use backward::{
    Backward, Gradients, HopperBackward, KeySchedule, KeyShares, LooseView, QuerySchedule, Strips,
};
pub use balance::{Balance, Share, Shares, Totals};
pub use bias::{BiasGradient, BiasSum, ScoreBuffer};
pub use block_mask::{BlockMask, MaskBuild, MaskPhase, TileLists};
pub use combine::{Combine, Merge};
pub use divisor::Divisor;
pub use forward::{Clear, Forward, Output, Partials, Schedule};
pub use fp8::{Descales, E4M3_MAX, round_to_e4m3, value_of_e4m3};
pub use order::Order;
pub use problem::{
    BiasType, Dropout, Modifiers, Pages, Problem, ScoreView, Sequences, TreeMask, Window,
};
pub use quantize::{Quantize, Quantized};
pub use runs::{Cut, Runs};
pub use sweep::Sweep;
pub use wide::{Cache, HopperWide, KeyLists, WideForward};

/// The most rows that a sequence, or a whole packed batch, may have. Sums of a position and a
/// window's reach then fit an `i32`.
pub const MAX_ROWS: u32 = 1 << 29;

/// The most parts that a tile's keys are split into.
pub const MAX_SPLITS: u32 = 256;

/// What one tensor copy moves of each row: one span of the swizzle.
pub const PANEL_ROW_BYTES: u32 = 128;

/// The 16-bit elements in that.
pub const PANEL_COLUMNS: u32 = PANEL_ROW_BYTES / 2;

/// A tensor indexed by batch entry, row and head. What lies at each index is contiguous.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
#[repr(C)]
pub struct View {
    /// Where element `[0, 0, 0]` is.
    pub address: u64,
    /// From one batch entry, or one page, to the next.
    pub batch_stride: u64,
    /// From one query or key to the next.
    pub row_stride: u64,
    /// From one head to the next.
    pub head_stride: u64,
}

impl View {
    /// The address of what lies at `[batch, row, head]`.
    pub const fn at(&self, batch: u32, row: u32, head: u32) -> u64 {
        self.address
            + batch as u64 * self.batch_stride
            + row as u64 * self.row_stride
            + head as u64 * self.head_stride
    }

    /// The address of one vector of type `V` among those that lie at `[batch, row, head]`.
    pub const fn vector_at<V>(&self, [batch, row, head, vector]: [u32; 4]) -> u64 {
        self.at(batch, row, head) + vector as u64 * size_of::<V>() as u64
    }
}

/// An encoded tensor map, opaque to everything but the copy engine.
///
/// It needs 64-byte alignment, which rustc cannot give a kernel parameter. Maps therefore come
/// first in the parameters, whose alignment the build raises.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C, align(16))]
pub struct TensorMap(pub [u64; 16]);

/// The maps of a tensor whose rows may end within a panel.
///
/// TMA takes up to twice as long for a box that reaches past the last column. A narrower box lands
/// in the same places, and leaves a *gap* at the end of each row, which the kernel zeroes once.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct PanelMaps {
    /// With a box as wide as a panel.
    pub whole: TensorMap,
    /// With a box as wide as the columns after the whole panels; all zeros if there are none.
    pub narrow: TensorMap,
}

/// The parameters of the `hopper` forward kernel. Every map has 128-byte swizzle, and fills what
/// is out of bounds with zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct HopperForward {
    /// Q as `[dim, heads, rows, batch]`, innermost first, with a box of
    /// `[PANEL_COLUMNS, heads_per_group, queries_per_group, 1]`.
    pub q_map: PanelMaps,
    /// K as `[dim, rows, kv_heads, batch or pages]`, with a box of
    /// `[PANEL_COLUMNS, chunk_rows, 1, 1]`; see [`Pages::chunk_rows`].
    pub k_map: PanelMaps,
    /// V, in the same way as K.
    pub v_map: PanelMaps,
    /// What every forward kernel takes.
    pub forward: Forward,
}
