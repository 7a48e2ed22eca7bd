//! [`KeyWork`] under a block mask: its steps go over the [places](super::block_mask) of a list of
//! queries, from the last to the first.

use core::ops::Range;

use super::{KeyWork, Step};
use crate::abi::{Backward, BlockMask, Divisor, Window};
use crate::tile::WorkItem;
use crate::variants::BackwardTile;

/// What a loader says of a step's queries, to warps that have no registers to look them up.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Note {
    pub(super) first_query: u32,
    pub(super) slot: u32,
    /// 1 if the block mask or the positions hide any of their scores.
    pub(super) hides_any: u32,
    unused: u32,
}

// SAFETY: `Note` is four `u32`.
unsafe impl WorkItem for Note {
    fn size(&self) -> u32 {
        self.slot | self.hides_any
    }
}

impl KeyWork {
    /// The work of a `share` of a `block`, if it has any. The whole warp must call it.
    pub(super) fn listed(
        params: &Backward,
        tile: &BackwardTile,
        [block, share]: [u32; 2],
    ) -> Option<Self> {
        let Backward { problem, schedule, shares, strips, heads_per_item, .. } = params;
        let (lists, ratio) = (&problem.block_mask.by_keys, problem.head_ratio.get());
        let (is_packed, block_n) = (problem.keys.starts != 0, Divisor::new(tile.block_n));
        // Turns, and the kernel that adds up shares, both rely on the usual order.
        let is_free = !is_packed && strips.turns == 0 && shares.slot_count == 0;
        let mut work = Self::of_moved_block(params, block, &block_n, |sequence, kv_head, key| {
            if is_free {
                lists.longest_first([sequence, kv_head * ratio, key], |line| line)
            } else {
                key
            }
        })?;
        if is_packed && strips.turns != 0 {
            // Starts that go backwards can leave a sequence without the blocks that it would wait for.
            let first = schedule.order.column_and_rank(block).1 - work.first_key / tile.block_n;
            if problem.keys.find_tile(problem.batch, 0, &block_n, first).0 != work.sequence {
                return None;
            }
        }

        let shares_heads = heads_per_item.get() < ratio;
        work.first_head = work.kv_head * ratio + if shares_heads { share } else { 0 };
        let queries = work.queries_to_visit(params, tile);
        let Range { start, end } = lists.places(work.line(params), queries.clone(), tile.block_m);
        work.query_end = queries.end.next_multiple_of(tile.block_m);
        work.shared_end = end.next_multiple_of(tile.block_m);
        work.step_count = (end - start).div_ceil(tile.block_m) * heads_per_item.get();
        if shares_heads {
            return Some(work.in_slot(shares, block, share));
        }
        work.own_share(shares, [block, share])
    }

    /// The `nth` of all the block's steps.
    pub(super) fn listed_step(&self, params: &Backward, tile: &BackwardTile, nth: u32) -> Step {
        let (mask, window) = (&params.problem.block_mask, &params.problem.window);
        let (from_last, in_item) = params.heads_per_item.div_rem(nth);
        let place = self.shared_end - (from_last + 1) * tile.block_m;
        let queries =
            mask.by_keys.list(self.line(params)).columns_at(place, self.query_end - tile.block_m);
        let (first_query, head) = (queries.first, self.first_head + in_item);
        let mut turn = 0;
        if params.strips.turns != 0 {
            let end = mask.end_of_earlier_keys([self.sequence, head, first_query], self.first_key);
            if end > 0 && (first_query as i32) < self.queries_seeing(window, end - 1).end {
                turn = end / tile.block_n;
            }
        }
        Step { slot: queries.slot, ..self.step_at(params, tile, [head, first_query], turn) }
    }

    /// The note on the part of a `step` that starts at its `row`.
    pub fn note(&self, window: &Window, tile: &BackwardTile, step: Step, row: u32) -> Note {
        let (first_query, slot) = (step.first_query + row, step.slot.unwrap_or(BlockMask::FULL));
        let last_key = self.first_key + tile.block_n - 1;
        let hides_any = (slot != BlockMask::FULL)
            | (last_key >= self.keys.len)
            | (self.queries_seeing(window, last_key).start > first_query as i32)
            | (self.queries_seeing(window, self.first_key).end
                < (first_query + tile.part_m) as i32);
        Note { first_query, slot, hides_any: hides_any as u32, unused: 0 }
    }

    fn line(&self, params: &Backward) -> u32 {
        params.problem.block_mask.by_keys.line(self.sequence, self.first_head, self.first_key)
    }
}
