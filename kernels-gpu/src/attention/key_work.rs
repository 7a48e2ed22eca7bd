//! From the number of a backward work item to its keys and queries; [`KeySchedule`] defines the
//! numbering.
//!
//! [`KeySchedule`]: crate::abi::KeySchedule

use core::ops::Range;

use super::Span;
use super::schedule::draw;
use crate::abi::{Backward, Divisor, Problem, Strips, Window};
use crate::tile::WorkItem;
use crate::variants::BackwardTile;

/// One block of keys, and the queries to go through for it. Both count within their sequence.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct KeyWork {
    /// All of the sequence's keys; never empty.
    pub keys: Span,
    /// The block's first key.
    pub first_key: u32,
    /// All of the sequence's queries.
    pub queries: Span,
    /// The sequence's number in the batch.
    pub sequence: u32,
    /// The block's KV head.
    pub kv_head: u32,
    /// The first query to visit; a whole number of blocks, as are the next two.
    pub query_begin: u32,
    /// One past the last query to visit; at least `query_begin`.
    pub query_end: u32,
    /// The queries before this one are also visited for the block of keys before this one.
    pub shared_end: u32,
}

// SAFETY: `KeyWork` is twelve `u32`.
unsafe impl WorkItem for KeyWork {
    fn size(&self) -> u32 {
        self.keys.len
    }
}

/// One block of queries of one head.
#[derive(Clone, Copy)]
pub struct Step {
    /// The first of them.
    pub first_query: u32,
    /// Their head.
    pub head: u32,
    /// The index of their first strip in the workspace.
    pub strip: u32,
    /// How many blocks of keys must be past their sums before this one adds to them.
    pub turn: u32,
}

impl KeyWork {
    /// The next work that no block has taken, until there is none. The whole warp must call it.
    pub fn draw(params: &Backward, tile: &BackwardTile) -> Option<Self> {
        loop {
            // SAFETY: the host set the counter aside for this.
            let item = unsafe { draw(params.schedule.counter) };
            if item >= params.schedule.items {
                return None;
            }
            if let Some(work) = Self::of_item(params, item, tile) {
                return Some(work);
            }
        }
    }

    /// The work of `item`. A packed batch has some items with none.
    fn of_item(params: &Backward, item: u32, tile: &BackwardTile) -> Option<Self> {
        let Backward { problem, schedule, .. } = params;
        let (column, rank) = schedule.order.column_and_rank(item);
        let (entry, kv_head) = schedule.kv_heads.div_rem(column);
        let block_n = Divisor::new(tile.block_n);
        let find = |rank| problem.keys.find_tile(problem.batch, entry, &block_n, rank);
        let (sequence, block) = find(rank);
        let (keys, first_key) = (problem.keys.span(sequence), block.saturating_mul(tile.block_n));
        if first_key >= keys.len {
            return None;
        }
        let queries = problem.queries.span(sequence);
        let mut work = Self { keys, first_key, queries, sequence, kv_head, ..Self::default() };

        let seeing = |key| work.queries_seeing(&problem.window, key);
        let begin = seeing(first_key).start.max(0) as u32;
        let end_for = |key| seeing(key).end.max(0) as u32;
        let end = end_for((first_key + tile.block_n).min(keys.len) - 1);
        // Starts that go backwards can leave a sequence without its first blocks. None must wait
        // for one of those.
        let follows = params.strips.turns != 0 && block > 0 && find(rank - 1).0 == sequence;
        let shared_end = if follows { end_for(first_key - 1) } else { 0 };
        if begin < end {
            work.query_begin = begin - begin % tile.block_m;
            work.query_end = end.next_multiple_of(tile.block_m);
            work.shared_end = shared_end.next_multiple_of(tile.block_m);
        }
        Some(work)
    }

    /// The query whose position is that of `key`, whether or not it exists.
    pub fn query_at(&self, window: &Window, key: u32) -> i32 {
        key as i32 - window.first_position(self.queries.len, self.keys.len)
    }

    /// The queries that see `key`. The range may start before the first query.
    pub fn queries_seeing(&self, window: &Window, key: u32) -> Range<i32> {
        let query = self.query_at(window, key);
        query - window.right as i32..(query + window.left as i32 + 1).min(self.queries.len as i32)
    }

    /// How many [steps](Self::step) there are.
    pub fn step_count(&self, problem: &Problem, tile: &BackwardTile) -> u32 {
        (self.query_end - self.query_begin) / tile.block_m * problem.head_ratio.get()
    }

    /// The `nth` block of queries. They go from the last to the first, each in every head that reads
    /// these keys. Under a causal mask all blocks of keys thus go over the same queries together,
    /// which keeps those in L2, and lets the blocks add to dQ in order without much waiting.
    pub fn step(&self, params: &Backward, tile: &BackwardTile, nth: u32) -> Step {
        let Backward { problem, strips, .. } = params;
        let (from_last, in_group) = problem.head_ratio.div_rem(nth);
        let first_query = self.query_end - (from_last + 1) * tile.block_m;
        let head = self.kv_head * problem.head_ratio.get() + in_group;
        let spare_blocks = if problem.queries.starts == 0 { 0 } else { self.sequence };
        let padded_start = (self.queries.start / tile.block_m + spare_blocks) * tile.block_m;
        Step {
            first_query,
            head,
            strip: strips.index(
                self.queries.entry,
                head,
                (padded_start + first_query) / Strips::ROWS,
            ),
            turn: if first_query < self.shared_end { self.first_key / tile.block_n } else { 0 },
        }
    }
}
