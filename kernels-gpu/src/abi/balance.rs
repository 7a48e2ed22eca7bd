//! The schedule that is made on the device, from lengths that the host does not know.

use super::{Divisor, Forward, Order};

/// The parameters of the `balance` kernel, which writes the [`Shares`] of a forward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Balance {
    /// What the attention kernel is launched with. Its counter is zeroed too.
    pub forward: Forward,
    /// The keys of that kernel's blocks.
    pub block_n: u32,
    /// The items that it runs at once.
    pub slots: u32,
    /// The work of one slot is cut into at most this many items by splitting.
    pub pieces_per_slot: u32,
    /// The rows of [`Forward::partial`]; below 2²⁴.
    pub partial_rows: u32,
    /// How many keys and values of one head stay in L2 together.
    pub keys_in_l2: u32,
    /// Fills the struct to a multiple of 8 bytes.
    pub unused: u32,
}

impl Balance {
    /// The threads of its one block, and so the sequences that are sorted together.
    pub const THREADS: u32 = 256;
    /// A word for each thread, and a vector for each warp.
    pub const SHARED_BYTES: u32 = 4 * Self::THREADS + 16 * (Self::THREADS / 32);
}

/// A [`Totals`], followed by a [`Share`] for each sequence in the order in which they run.
///
/// There are two queues of items. A sequence whose queries fit one tile, as in decode, is bound by
/// memory, and joins queue 0. Any other is a chunk of prefill, is bound by the tensor cores, and
/// joins queue 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Shares {
    /// Aligned to 16 bytes, or 0 if the host has numbered the items.
    pub address: u64,
}

impl Shares {
    /// The size for a batch.
    pub const fn bytes(batch: u32) -> u64 {
        size_of::<Totals>() as u64 + batch as u64 * size_of::<Share>() as u64
    }
}

/// What the whole batch comes to.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Totals {
    /// The items of each queue; together at most [`Schedule::items`](super::Schedule::items).
    pub items: [u32; 2],
    /// The warps that it takes to combine the splits.
    pub warps: u32,
    /// The fraction of draws, times 2³², that take from queue 1 while both last.
    pub chunk_rate: u32,
}

/// One sequence's part of the schedule.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Share {
    /// The items before its own in each queue.
    pub first_item: [u32; 2],
    /// The combining warps before its own.
    pub first_warp: u32,
    /// Its number in the batch.
    pub sequence: u32,
    /// Where its partial results start, if it is split. Each split has a row for each query.
    pub first_partial_row: u32,
    /// The parts that each tile's keys are split into.
    pub splits: Divisor,
    /// Its items. A column's go from the last tile to the first, and then by split. Columns are
    /// adjacent, so the heads of a page leave memory together.
    pub order: Order,
    /// Fills the struct to a multiple of 16 bytes.
    pub unused: u32,
}
