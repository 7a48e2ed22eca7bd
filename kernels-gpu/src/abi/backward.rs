//! The parameters of the backward pass, whose three kernels all take the same.

use super::{Divisor, Order, Problem, Sweep, TensorMap, View};

/// A problem, what the forward pass made of it, and where its gradients go.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Backward {
    /// What was computed. It has neither pages nor `entry_of`.
    pub problem: Problem,
    /// The output, aligned as Q is.
    pub out: View,
    /// One `f32` for each row of the output.
    pub lse: View,
    /// The gradient of the LSE, or address 0 for none.
    pub dlse: View,
    /// The gradient of the output, aligned as Q is.
    pub dout: View,
    /// What the first kernel copies to `dout`, where the caller's is not aligned so.
    pub loose_dout: LooseView,
    /// The results.
    pub gradients: Gradients,
    /// What the kernels hand one another.
    pub strips: Strips,
    /// Who computes which part.
    pub schedule: KeySchedule,
}

/// Rows whose elements are aligned only to their own size, and need not be adjacent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct LooseView {
    /// The first element of each row.
    pub rows: View,
    /// From one element of a row to the next.
    pub element_stride: u64,
}

/// The results. Rows outside every sequence become zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Gradients {
    /// Shaped and aligned as Q is.
    pub dq: View,
    /// Shaped and aligned as K is.
    pub dk: View,
    /// Shaped and aligned as V is.
    pub dv: View,
    /// One `f32` for each query head, or 0.
    pub dsinks: u64,
}

/// The workspace: arrays with one element for each *strip*, [`Strips::ROWS`] queries of one head.
///
/// Strips are numbered by batch entry, then head, then position. Each sequence starts on a whole
/// block of queries and is padded to one, so that no kernel needs a case for tails.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Strips {
    /// The sums that become dQ: `columns` of `f32` for each query, in an order of the kernels' own.
    pub sums: u64,
    /// [`Strips::STATISTICS_BYTES`] about the queries' softmax.
    pub statistics: u64,
    /// For each panel of `columns`, a `u32`: how many blocks of keys are past them. The blocks
    /// then add to the sums in order. With address 0 they add as they come.
    pub turns: u64,
    /// An `f32`, the strip's part of its sink's gradient; or address 0.
    pub sink_terms: u64,
    /// One vector for each strip: its `rows` are the strips of one head in one batch entry.
    pub sweep: Sweep,
    /// The queries in a block of the main kernel; a multiple of [`Strips::ROWS`].
    pub block_m: Divisor,
    /// The length of a query, padded to whole [panels](super::PANEL_COLUMNS) of the main kernel.
    pub columns: u32,
}

impl Strips {
    /// The queries in a strip.
    pub const ROWS: u32 = 16;
    /// Two `f32` for each query.
    pub const STATISTICS_BYTES: u32 = 8 * Self::ROWS;

    /// The index of the strip at a `position` among those of one head in one batch entry.
    pub const fn index(&self, entry: u32, head: u32, position: u32) -> u32 {
        (entry * self.sweep.heads.get() + head) * self.sweep.rows.get() + position
    }
}

/// The numbering of work items. An item is one block of keys of one KV head, with every query that
/// sees them, in every query head that does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct KeySchedule {
    /// A `u32` from which blocks draw items. The first kernel sets it to 0.
    pub counter: u64,
    /// At most 2³⁰.
    pub items: u32,
    /// The number of KV heads. A column is one of them in one batch entry.
    pub kv_heads: Divisor,
    /// The first keys rank first, since under a causal mask most queries see them.
    pub order: Order,
    /// 1 if the main kernel has [general](crate::variants::Scores::General) scores, and 0 if not.
    pub is_general: u32,
}

/// The parameters of the `hopper` backward kernel. Every map is built as
/// [`HopperForward::k_map`](super::HopperForward::k_map) is, with a box of a whole buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct HopperBackward {
    /// Q.
    pub q_map: TensorMap,
    /// K.
    pub k_map: TensorMap,
    /// V.
    pub v_map: TensorMap,
    /// The gradient of the output.
    pub dout_map: TensorMap,
    /// What every backward kernel takes.
    pub backward: Backward,
}
