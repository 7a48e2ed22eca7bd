//! The parameters of the kernels that join attention over separate sets of keys.

use super::{Divisor, Output, Partials, Problem, Runs, Shares, Sweep, View};

/// The parameters of the `combine` kernel, which finishes a forward pass with split keys.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Combine {
    /// What the forward kernel computed.
    pub problem: Problem,
    /// What it wrote.
    pub partial: Partials,
    /// Where the finished results go.
    pub output: Output,
    /// The output, in vectors of [`Combine::VECTOR`] elements.
    pub sweep: Sweep,
    /// The splits of each sequence, if they were chosen on the device.
    pub shares: Shares,
    /// The runs, if the attention kernel has cut the batch into those.
    pub runs: Runs,
    /// The number of runs; with neither them nor shares, the splits of every row.
    pub splits: u32,
    /// The warps that the grid has for each run but the first.
    pub warps_per_cut: Divisor,
    /// The `unit` of [`Partials::totals`].
    pub unit: f32,
}

impl Combine {
    /// The elements of a row that one thread works on.
    pub const VECTOR: u32 = 8;
    /// The splits that a thread reads at once.
    pub const SPLITS_AT_ONCE: u32 = 4;

    /// `2^team_bits` lanes of a warp share out the `splits` of one vector: enough that each waits for
    /// memory only once.
    pub fn team_bits(splits: u32) -> u32 {
        (u32::BITS - ((splits - 1) / Self::SPLITS_AT_ONCE).leading_zeros()).min(5)
    }

    /// The warps that it takes to join the `splits` of so many `vectors`.
    pub fn warps(vectors: u32, splits: u32) -> u32 {
        let vectors_per_warp_bits = 5 - Self::team_bits(splits);
        (vectors + (1 << vectors_per_warp_bits) - 1) >> vectors_per_warp_bits
    }
}

/// The parameters of the `merge` kernel, which joins finished results by their LSE.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Merge {
    /// The rows of each part. Those after the last part have address 0.
    pub outs: [View; Merge::MAX_PARTS],
    /// The LSE of each part.
    pub lses: [View; Merge::MAX_PARTS],
    /// Where the result goes.
    pub output: Output,
    /// The output, in vectors of [`Merge::VECTOR`] elements.
    pub sweep: Sweep,
}

impl Merge {
    /// The elements of a row that one thread works on.
    pub const VECTOR: u32 = Combine::VECTOR;
    /// The most results that one launch joins.
    pub const MAX_PARTS: usize = 8;
}
