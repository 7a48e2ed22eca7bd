//! From the number of an item of a pass for dQ to its queries and keys; [`QuerySchedule`] defines
//! the numbering.
//!
//! [`QuerySchedule`]: crate::abi::QuerySchedule

use core::ops::Range;

use super::Span;
use super::key_work::draw_work;
use crate::abi::{Backward, Divisor, Window};
use crate::tile::WorkItem;

/// One tile of queries of one head, and the keys to go through for it. Both count within their
/// sequence.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct QueryWork {
    /// All of the sequence's queries; never empty.
    pub queries: Span,
    /// The tile's first query.
    pub first_query: u32,
    /// All of the sequence's keys.
    pub keys: Span,
    /// The sequence's number in the batch.
    pub sequence: u32,
    /// The tile's head.
    pub head: u32,
    /// The KV head that it reads.
    pub kv_head: u32,
    /// The first key to visit.
    pub key_begin: u32,
    /// One past the last key to visit; at least `key_begin`.
    pub key_end: u32,
}

// SAFETY: `QueryWork` is twelve `u32`.
unsafe impl WorkItem for QueryWork {
    fn size(&self) -> u32 {
        self.queries.len
    }
}

impl QueryWork {
    /// The next tile of `rows` that no block has taken, until there is none. The whole warp must call it.
    pub fn draw(params: &Backward, rows: u32) -> Option<Self> {
        let schedule = &params.query_schedule;
        // SAFETY: the host set the counter aside for this.
        unsafe {
            draw_work(schedule.counter, schedule.items, |item| Self::of_item(params, item, rows))
        }
    }

    /// The keys that `query` sees. The range may start before the first key.
    pub fn keys_seen_by(&self, window: &Window, query: u32) -> Range<i32> {
        let position = query as i32 + window.first_position(self.queries.len, self.keys.len);
        let seen = window.keys_seen_from(position);
        seen.start..seen.end.min(self.keys.len as i32)
    }

    /// One past the last key that any of the `count` queries from `first` on sees.
    pub fn key_end_of(&self, window: &Window, first: u32, count: u32) -> u32 {
        let last = (first + count).min(self.queries.len) - 1;
        if first <= last { self.keys_seen_by(window, last).end.max(0) as u32 } else { 0 }
    }

    fn of_item(
        Backward { problem, strips, query_schedule, .. }: &Backward,
        item: u32,
        rows: u32,
    ) -> Option<Self> {
        let (order, rows) = (&query_schedule.order, Divisor::new(rows));
        let (column, rank) = order.column_and_rank(item);
        let (entry, head) = strips.sweep.heads.div_rem(column);
        let tile = order.tiles_per_column - 1 - rank;
        let (sequence, tile) = problem.queries.find_tile(problem.batch, entry, &rows, tile);
        let (queries, first_query) =
            (problem.queries.span(sequence), tile.saturating_mul(rows.get()));
        if first_query >= queries.len {
            return None;
        }
        let (keys, kv_head) = (problem.keys.span(sequence), problem.head_ratio.quotient(head));
        let work = Self { queries, first_query, keys, sequence, head, kv_head, ..Self::default() };
        let key_end = work.key_end_of(&problem.window, first_query, rows.get());
        let key_begin = work.keys_seen_by(&problem.window, first_query).start.max(0) as u32;
        Some(Self { key_begin: key_begin.min(key_end), key_end, ..work })
    }
}
