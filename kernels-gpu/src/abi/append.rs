//! The parameters of the kernel that adds keys and values to a cache.

use super::{Problem, Sequences, Sweep, View};

/// The parameters of the `append` kernel. Its threads are numbered through the new keys, then the
/// new values, then the queries.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Append {
    /// The cache, and the queries before their rotation.
    pub problem: Problem,
    /// The keys to rotate and write, from row `problem.keys.used` on.
    pub k_new: View,
    /// The values to write.
    pub v_new: View,
    /// Where each sequence's rows are in `k_new` and `v_new`.
    pub new_rows: Sequences,
    /// If given, these say where each new row goes instead.
    pub slots: Slots,
    /// Where the queries go, rotated and in 16 bits.
    pub q_rotated: View,
    /// How to rotate.
    pub rotary: Rotary,
    /// `k_new`, in vectors of [`Append::VECTOR`] elements.
    pub keys: Sweep,
    /// `v_new`, likewise.
    pub values: Sweep,
    /// The queries, likewise; none unless they are to be rotated or widened.
    pub queries: Sweep,
    /// Which tensors are e4m3.
    pub fp8: Narrow,
}

impl Append {
    /// The elements of a row that one thread moves.
    pub const VECTOR: u32 = 8;
}

/// 1 for each tensor of an [`Append`] that is e4m3, and 0 for one of 16 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Narrow {
    /// The queries that are read.
    pub queries: u32,
    /// The new keys and values.
    pub new_rows: u32,
    /// The cache. What goes into it is first divided by the problem's descales.
    pub cache: u32,
    /// Fills the struct to a multiple of 8 bytes.
    pub unused: u32,
}

/// For each new row, its number among the rows of all pages. One that is out of range is skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Slots {
    /// Contiguous `i32` or `i64`.
    pub address: u64,
    /// 1 if they are `i64`.
    pub are_wide: u32,
    /// The rows of all pages; below 2³¹.
    pub count: u32,
}

/// A rotary embedding. Its tables have the output's type, and the alignment of Q.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Rotary {
    /// A row of `dim / 2` cosines for each position.
    pub cos: u64,
    /// From one row of `cos` to the next.
    pub cos_stride: u64,
    /// The sines, likewise.
    pub sin: u64,
    /// From one row of `sin` to the next.
    pub sin_stride: u64,
    /// For each sequence, the `i32` position of its first new key and its first query.
    pub first_positions: u64,
    /// The rows of each table; positions are clamped below it.
    pub positions: u32,
    /// How many of a head's first elements turn: a multiple of 16, and 0 for no embedding.
    pub dim: u32,
    /// 1 if element `2i` turns with `2i + 1`, and 0 if element `i` turns with `i + dim / 2`.
    pub interleaved: u32,
    /// 1 if each query has a position of its own, and 0 if all have that of the first new key.
    pub query_step: u32,
}
