//! The parameters of the kernel that turns Q, K and V into e4m3.

use super::{Divisor, Sequences, View};

/// The parameters of the `quantize` kernel, which is launched twice. Its warps are numbered through
/// Q, then K, then V.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Quantize {
    /// The queries.
    pub q: Quantized,
    /// The keys.
    pub k: Quantized,
    /// The values.
    pub v: Quantized,
    /// The number of KV heads.
    pub kv_heads: Divisor,
    /// 0 to find the maxima, and then 1 to write the copies and their scales.
    pub writes: u32,
}

/// One tensor. A *slice* of it is what shares a scale: one KV head of one sequence.
///
/// Each slice is dealt out to `parts` warps, which are numbered by sequence, part and KV head.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Quantized {
    /// The 16-bit tensor.
    pub from: View,
    /// Its e4m3 copy. Rows outside every sequence are not written.
    pub to: View,
    /// Where each sequence's rows are, in both. No two overlap.
    pub sequences: Sequences,
    /// An `f32` for each slice and part: the largest size among its elements.
    pub maxima: u64,
    /// An `f32` for each slice: what the copy must be multiplied by.
    pub descales: u64,
    /// The heads of a slice.
    pub heads: Divisor,
    /// The vectors of a head, of [`Quantize::VECTOR`] elements.
    pub vectors: Divisor,
    /// The warps of a slice.
    pub parts: Divisor,
    /// The warps of all slices.
    pub warps: u32,
}

impl Quantize {
    /// The elements that a thread moves at once.
    pub const VECTOR: u32 = 16;

    /// The warps of all three tensors.
    pub const fn warps(&self) -> u32 {
        self.q.warps + self.k.warps + self.v.warps
    }
}
