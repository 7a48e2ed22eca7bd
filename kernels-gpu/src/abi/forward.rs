//! The parameters that all forward kernels share.

use super::{Divisor, Order, Problem, Runs, Shares, View};
use crate::variants::ROW_GROUP;

/// A problem, where its result goes, and how its work is shared out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Forward {
    /// What to compute.
    pub problem: Problem,
    /// Where to write it.
    pub output: Output,
    /// Where tiles with split keys write instead, for the combine kernel to finish.
    pub partial: Partials,
    /// Who computes which part.
    pub schedule: Schedule,
}

/// The results, indexed as Q is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Output {
    /// Rows of the element type, aligned as Q is.
    pub out: View,
    /// One `f32` LSE for each row, or address 0 for none.
    pub lse: View,
}

/// The results of splits, by row and head with no gaps; fewer than 2³² in all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Partials {
    /// `dim_v` of `f32`, normalised by the split's own sum. Aligned to 16 bytes.
    pub outs: u64,
    /// A pair of `f32` that leaves sinks out: a reference score, and the sum of `exp((score -
    /// reference) * unit)`. `unit` is `scale` for plain scores, which stay unscaled, and 1 for general ones.
    pub totals: u64,
    /// The heads of a row.
    pub heads: u32,
    /// The size of one head's output.
    pub out_bytes: u32,
}

impl Partials {
    /// The size of a total.
    pub const TOTAL_BYTES: u32 = 8;

    /// The addresses of one head's output and of its total.
    pub const fn at(&self, row: u32, head: u32) -> (u64, u64) {
        let nth = row.wrapping_mul(self.heads).wrapping_add(head) as u64;
        (self.outs + nth * self.out_bytes as u64, self.totals + nth * Self::TOTAL_BYTES as u64)
    }
}

/// The numbering of work items. An item is one tile of query rows against one split of its keys.
///
/// A tile's rows are `heads_per_tile` heads of the same KV head, for each of `queries_per_tile`
/// queries. A *column* is all the tiles of those heads in one batch entry. Items are numbered by
/// tile, then by split, unless there are `shares`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Schedule {
    /// A `u32` that an earlier kernel [zeroes](Clear), from which persistent blocks draw items as
    /// they become free. With address 0, items are dealt out in a fixed order instead.
    pub counter: u64,
    /// The numbering that the `balance` kernel makes, if it runs. `splits` and `order` then serve only
    /// to guess which keys are read first.
    pub shares: Shares,
    /// `items_by_host`, or the most that `shares` can have; from 1 to 2³⁰.
    pub items: u32,
    /// `columns * tiles_per_column * splits`.
    pub items_by_host: u32,
    /// Parts that each tile's keys are split into, or the number of `runs`. Above 1, the output is partial.
    pub splits: Divisor,
    /// At most the head ratio.
    pub heads_per_tile: Divisor,
    /// The queries that fit a [row group](ROW_GROUP), or else 1. Its remaining rows are idle.
    pub queries_per_group: u32,
    /// From one row group's queries to the next: `queries_per_group`, or 0 if the heads of one query
    /// take several groups.
    pub query_step: u32,
    /// From one row group's heads to the next: 0, or in that case `ROW_GROUP`.
    pub head_step: u32,
    /// The queries of all the tile's row groups.
    pub queries_per_tile: Divisor,
    /// `head_ratio / heads_per_tile`, rounded up. If that rounds, the last column of a KV head repeats
    /// some heads of the one before, and both write the same results for them.
    pub columns_per_kv_head: Divisor,
    /// The columns of all KV heads in one batch entry of Q.
    pub columns_per_entry: Divisor,
    /// The last queries rank first, since under a causal mask they see the most keys.
    pub order: Order,
    /// If they are given, they take the place of numbered items.
    pub runs: Runs,
    /// The most keys of an item that one block of a `lean` cluster takes by itself.
    pub most_keys_alone: u32,
    /// Fills the struct so that [`Forward`] is a multiple of 16 bytes.
    pub unused: u32,
}

impl Schedule {
    /// A split with fewer key blocks than this would be mostly overhead.
    pub const MIN_BLOCKS_PER_SPLIT: u32 = 3;

    /// How many of the `slots` a short decode should fill. Those keep memory busy, and on the others
    /// the next kernels start meanwhile.
    pub const fn slots_of_short_decode(slots: u32) -> u32 {
        slots - slots / 4
    }

    /// The heads that a row group has room for.
    pub fn heads_per_group(&self) -> u32 {
        self.heads_per_tile.get().min(ROW_GROUP)
    }
}

/// The parameters of the `clear` kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Clear {
    /// The [`Schedule::counter`] to zero.
    pub counter: u64,
}
