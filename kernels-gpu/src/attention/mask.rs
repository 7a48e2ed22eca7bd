//! Masking by position: causal, windows, chunks, and the end of the keys.

use core::ops::Range;

use super::{KeyWork, QueryRow, Work};
use crate::abi::Window;
use crate::isa::warp::{warp_shuffle_idx, warp_vote_any};
use crate::tile::{Accumulator, Extent, Place, Rows, per_row, settled};

impl Window {
    /// The position of the first of `queries` among `keys`.
    pub fn first_position(&self, queries: u32, keys: u32) -> i32 {
        if self.bottom_right != 0 { keys as i32 - queries as i32 } else { 0 }
    }

    /// The keys that a query at `position` sees, whether or not they exist.
    pub fn keys_seen_from(&self, position: i32) -> Range<i32> {
        let reach = self.keys_in_reach(position);
        let in_chunk = self.chunk.div_rem((position + self.chunk_shift as i32) as u32).1;
        let first = position - in_chunk as i32;
        reach.start.max(first)..reach.end.min(first.wrapping_add_unsigned(self.chunk.get()))
    }

    /// The same, if there were no chunks.
    pub fn keys_in_reach(&self, position: i32) -> Range<i32> {
        position - self.left as i32..position + self.right as i32 + 1
    }
}

/// The keys that each of a thread's rows sees; in a transposed tile, the queries that see it.
pub struct VisibleColumns {
    begin: Rows<i32>,
    end: Rows<i32>,
}

impl VisibleColumns {
    /// For a tile whose rows are queries, and whose columns are keys.
    pub fn new(window: &Window, work: &Work, rows: Rows<QueryRow>) -> Self {
        Self::by_rule(|query| window.keys_seen_from(work.position(window, query)), work, rows)
    }

    /// The same, given the keys that each query sees.
    pub fn by_rule(seen_by: impl Fn(u32) -> Range<i32>, work: &Work, rows: Rows<QueryRow>) -> Self {
        let seen = per_row(|row| seen_by(rows[row].query));
        Self {
            begin: per_row(|row| seen[row].start),
            end: per_row(|row| seen[row].end.min(work.key_end as i32)),
        }
    }

    /// For rows that see these ranges, of which the second is never before the first.
    pub fn of_ranges(seen: Rows<Range<i32>>) -> Self {
        Self { begin: per_row(|row| seen[row].start), end: per_row(|row| seen[row].end) }
    }

    /// For a tile whose rows are `keys`, and whose columns are queries. A key past the end is seen
    /// by none.
    pub fn transposed(window: &Window, work: &KeyWork, keys: Rows<u32>) -> Self {
        let keys_that_exist = per_row(|row| keys[row].min(work.keys.len - 1));
        let seeing = per_row(|row| work.queries_seeing(window, keys_that_exist[row]));
        let past_all = work.query_end as i32;
        Self {
            begin: per_row(
                |row| if keys[row] < work.keys.len { seeing[row].start } else { past_all },
            ),
            end: per_row(|row| seeing[row].end),
        }
    }

    /// The same, [`settled`].
    pub fn settled(&self) -> Self {
        let each = |columns: Rows<i32>| per_row(|row| settled(columns[row] as u32) as i32);
        Self { begin: each(self.begin), end: each(self.end) }
    }

    /// The columns that all of the warp's rows see. The whole warp must call it.
    pub fn seen_by_all(&self) -> Range<i32> {
        let of_lane = |column: i32, lane| warp_shuffle_idx(column as u32, lane) as i32;
        of_lane(self.begin[1], 31)..of_lane(self.end[0], 0)
    }

    /// Sets the scores of all other columns to -∞, in the block from `first_column` on. Most blocks have
    /// none, and cost one vote.
    pub fn hide_others<N: Extent>(&self, scores: &mut Accumulator<N>, first_column: u32) {
        self.fill_others(scores, first_column, f32::NEG_INFINITY);
    }

    /// [`hide_others`](Self::hide_others), with any `filler`.
    pub fn fill_others<N: Extent>(
        &self,
        scores: &mut Accumulator<N>,
        first_column: u32,
        filler: f32,
    ) {
        let fill_if = |hidden, score: &mut f32| *score = if hidden { filler } else { *score };
        let first_column = first_column as i32;
        // The second row's range is never before the first row's.
        let cuts_left = self.begin[1] > first_column;
        let cuts_right = self.end[0] < first_column + N::LEN as i32;
        if !warp_vote_any(cuts_left | cuts_right) {
            return;
        }
        let own_first_column = first_column + Place::first_column() as i32;
        let end = per_row(|row| self.end[row] - own_first_column);
        scores.for_each(|at, score| fill_if(at.column_offset() as i32 >= end[at.row], score));
        if warp_vote_any(cuts_left) {
            let begin = per_row(|row| self.begin[row] - own_first_column);
            scores
                .for_each(|at, score| fill_if((at.column_offset() as i32) < begin[at.row], score));
        }
    }
}

/// Makes a key's weight 0, whatever its `score` was.
pub fn hide_if(hidden: bool, score: &mut f32) {
    *score = if hidden { f32::NEG_INFINITY } else { *score };
}
