//! The parameters of the backward pass, whose three kernels all take the same.

use super::{Divisor, Order, PanelMaps, Problem, Sweep, View};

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
    /// Which blocks of keys are shared out further.
    pub shares: KeyShares,
    /// Who computes which part of dQ, in a kernel that has a pass for that.
    pub query_schedule: QuerySchedule,
    /// Under a block mask, the query heads of a work item: the head ratio, or 1 if heads differ in
    /// their lists. Each block of keys then has a [share](KeyShares) for each head.
    pub heads_per_item: Divisor,
    /// Fills the struct to a multiple of 16 bytes.
    pub unused: u32,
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
    /// For each [panel](super::PANEL_COLUMNS) of `columns`, a `u32`: how many blocks of keys are known
    /// to be past them. The address is 0 unless the sums are [ordered](Self::is_ordered) or [stored](Self::first_stores).
    pub turns: u64,
    /// An `f32`, the strip's part of its sink's gradient; or address 0.
    pub sink_terms: u64,
    /// One vector for each strip: its `rows` are the strips of one head in one batch entry.
    pub sweep: Sweep,
    /// The queries in a block of the main kernel; a multiple of [`Strips::ROWS`].
    pub block_m: Divisor,
    /// The length of a query, padded to a multiple of 16; or 0 if no sequence needs sums.
    pub columns: u32,
    /// The main kernel writes dQ itself for a sequence with at least one and at most this many keys.
    pub direct_keys: u32,
    /// 1 if each block of keys adds to the sums only after the block before it has, and 0 if not.
    pub is_ordered: u16,
    /// 1 if the first block of keys to visit a query overwrites its sums, and the others wait for
    /// that. With 0, the first kernel clears the sums.
    pub first_stores: u16,
}

impl Strips {
    /// The queries in a strip.
    pub const ROWS: u32 = 16;
    /// Two `f32` for each query.
    pub const STATISTICS_BYTES: u32 = 8 * Self::ROWS;

    /// Whether the dQ of a sequence with this many `keys` bypasses the sums.
    pub const fn is_direct(&self, keys: u32) -> bool {
        keys != 0 && keys <= self.direct_keys
    }

    /// The index of the strip at a `position` among those of one head in one batch entry.
    pub const fn index(&self, entry: u32, head: u32, position: u32) -> u32 {
        (entry * self.sweep.heads.get() + head) * self.sweep.rows.get() + position
    }
}

/// The numbering of work items. An item is one block of keys of one KV head, with every query that
/// sees them, in every query head that does; or with a [share](KeyShares) of those.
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

/// How the last blocks of keys are each cut into several items, where whole ones would leave SMs idle.
///
/// A block's steps are dealt out to its *shares* in turn, so all blocks still go over the same
/// queries together. Each block has a few *slots* of `f32` for its dK and dV.
/// Share `s` goes to slot `s % slots`, after the share before it there, so the order of the sums is
/// fixed. The last kernel adds the slots up. A block that needs only one share bypasses them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct KeyShares {
    /// The slots. For each strip of 16 keys, a slot has the columns of dK, and then those of dV.
    pub sums: u64,
    /// For each slot, a `u32` that counts the writes of its strips. The first kernel sets it to 0.
    pub turns: u64,
    /// The blocks before this one are one item each.
    pub first_block: u32,
    /// The items of each later block. Those beyond its number of shares have no work.
    pub most: Divisor,
    /// A block has a share for each so many of its steps, up to `most`.
    pub steps: Divisor,
    /// The slots of a block.
    pub slots: Divisor,
    /// The shared blocks as batch entries, their strips as rows, and the panels of dK and dV as heads.
    pub sweep: Sweep,
    /// The keys of a block.
    pub block_n: Divisor,
    /// The slots of all blocks.
    pub slot_count: u32,
}

impl KeyShares {
    /// The columns that a slot has of dK, and of dV.
    pub const fn columns(problem: &Problem) -> [u32; 2] {
        [problem.dim_qk.next_multiple_of(16), problem.dim_v.next_multiple_of(16)]
    }
}

/// The numbering of the items of a pass for dQ. An item is one tile of queries of one head, with
/// every key that they see.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct QuerySchedule {
    /// A `u32` from which blocks draw items. The first kernel sets it to 0.
    pub counter: u64,
    /// At most 2³⁰.
    pub items: u32,
    /// A column is one head in one batch entry. The last queries rank first.
    pub order: Order,
}

/// The parameters of the backward kernels that use TMA. Every map is built as
/// [`HopperForward::k_map`](super::HopperForward::k_map) is, with a box of a whole buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct HopperBackward {
    /// Q.
    pub q_map: PanelMaps,
    /// K.
    pub k_map: PanelMaps,
    /// V.
    pub v_map: PanelMaps,
    /// The gradient of the output.
    pub dout_map: PanelMaps,
    /// What every backward kernel takes.
    pub backward: Backward,
}
