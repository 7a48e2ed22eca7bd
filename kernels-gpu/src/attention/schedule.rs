//! From a work item to its queries and keys.

use core::ops::Range;

use super::{Item, Span};
use crate::abi::{Forward, Problem, Schedule, Window};
use crate::isa::{global, thread, warp};
use crate::tile::{WorkItem, uniform};
use crate::variants::{ROW_GROUP, Resources};

/// One tile of query rows, and the keys to go through for it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Work {
    /// The sequence's number in the batch.
    pub sequence: u32,
    /// The tile's first query head.
    pub first_head: u32,
    /// The tile's first query, counted within the sequence.
    pub first_query: u32,
    /// With split keys, the row of the partial results for the sequence's first query; otherwise
    /// [`UNSPLIT`](Self::UNSPLIT).
    pub partial_row: u32,
    /// All of the sequence's queries; never empty.
    pub queries: Span,
    /// The first key to visit, counted within the sequence.
    pub key_begin: u32,
    /// All of the sequence's keys.
    pub keys: Span,
    /// One past the last key to visit; at least `key_begin`.
    pub key_end: u32,
}

// SAFETY: `Work` is twelve `u32`.
unsafe impl WorkItem for Work {
    fn size(&self) -> u32 {
        self.queries.len
    }
}

/// What one row of a tile computes.
#[derive(Clone, Copy)]
pub struct QueryRow {
    /// Its query within the sequence. An idle row repeats the last one.
    pub query: u32,
    /// Its query head.
    pub head: u32,
    /// Whether it has a result to write.
    pub is_live: bool,
}

impl Work {
    /// The [`partial_row`](Self::partial_row) of work that writes finished results.
    pub const UNSPLIT: u32 = u32::MAX;

    /// The work of `item`, for blocks of `block_n` keys. A ragged batch has some items with none.
    pub fn of(params: &Forward, item: Item, block_n: u32) -> Option<Self> {
        Some(Self::unsplit(params, &item)?.split(params, &item, block_n))
    }

    /// The same under a block mask, whose longest lines go first. Its `key_begin` and `key_end` are
    /// places in its line's list, which only [`walk`](Self::walk) can read. The whole warp must call it.
    pub fn listed(params: &Forward, mut item: Item, block_n: u32) -> Option<Self> {
        let Forward { problem, schedule, .. } = params;
        let (lists, queries) = (&problem.block_mask.by_queries, &schedule.queries_per_tile);
        if problem.queries.starts == 0 {
            let row = [item.sequence, item.first_head(params), item.tile * queries.get()];
            item.tile = queries.quotient(lists.longest_first(row, |line| lists.lines - 1 - line));
        }
        let work = Self::unsplit(params, &item)?;
        let line = lists.line(work.sequence, work.first_head, work.first_query);
        let places = lists.places(line, work.key_begin..work.key_end, block_n);
        Some(
            Self { key_begin: places.start, key_end: places.end, ..work }
                .split(params, &item, block_n),
        )
    }

    /// The work of `item`'s whole tile.
    pub(super) fn unsplit(params: &Forward, item: &Item) -> Option<Self> {
        let Forward { problem, schedule, .. } = params;
        let (sequence, queries) = (item.sequence, problem.queries.span(item.sequence));
        let first_query = item.tile.saturating_mul(schedule.queries_per_tile.get());
        if first_query >= queries.len {
            return None;
        }
        let mut work = Self {
            sequence,
            first_head: item.first_head(params),
            first_query,
            partial_row: Self::UNSPLIT,
            queries,
            keys: problem.keys.span(sequence),
            key_begin: 0,
            key_end: 0,
        };
        work.cover_visible_keys(params);
        Some(work)
    }

    fn split(mut self, params: &Forward, item: &Item, block_n: u32) -> Self {
        if item.splits.get() > 1 {
            self.keep_own_split(item, block_n);
            self.partial_row = item.partial_row(params, self.queries);
        }
        self
    }

    /// The work of this thread block, in a grid that has one for each item that there may be.
    pub fn of_block(params: &Forward, block_n: u32, is_listed: bool) -> Option<Self> {
        let number = thread::block_idx_x();
        if number >= params.schedule.item_count() {
            return None;
        }
        let item = Item::numbered(params, number);
        if is_listed {
            Self::listed(params, item, block_n)
        } else {
            Self::of(params, item, block_n)
        }
    }

    /// Whether no other tile reads its keys, as in decode.
    pub fn reads_keys_once(&self, schedule: &Schedule) -> bool {
        self.queries.len <= schedule.queries_per_tile.get()
            && schedule.columns_per_kv_head.get() == 1
    }

    /// The KV head that all the tile's rows read.
    pub fn kv_head(&self, problem: &Problem) -> u32 {
        problem.head_ratio.quotient(self.first_head)
    }

    /// Where `query` stands among the keys.
    pub fn position(&self, window: &Window, query: u32) -> i32 {
        query as i32 + window.first_position(self.queries.len, self.keys.len)
    }

    /// What the tile's `row` computes.
    pub fn row(&self, schedule: &Schedule, row: u32) -> QueryRow {
        let (group, row) = (row / ROW_GROUP, row % ROW_GROUP);
        let (in_group, head) = schedule.heads_per_tile.div_rem(group * schedule.head_step + row);
        let query = self.first_query + group * schedule.query_step + in_group;
        QueryRow {
            query: query.min(self.queries.len - 1),
            head: self.first_head + head,
            is_live: in_group < schedule.queries_per_group && query < self.queries.len,
        }
    }

    /// One past the last key that any row of the tile's row `group` sees.
    pub fn key_end_of_group(&self, Forward { problem, schedule, .. }: &Forward, group: u32) -> u32 {
        let first_query = self.first_query + group * schedule.query_step;
        let last_position =
            self.position(&problem.window, first_query + schedule.queries_per_group - 1);
        let end = problem.window.keys_seen_from(last_position).end.max(0) as u32;
        if first_query < self.queries.len { end.min(self.key_end) } else { 0 }
    }

    /// Sets the key range to what any of the tile's queries can see.
    fn cover_visible_keys(&mut self, Forward { problem, schedule, .. }: &Forward) {
        let window = &problem.window;
        let last_query =
            (self.first_query + schedule.queries_per_tile.get()).min(self.queries.len) - 1;
        let clamp = |key: i32| (key.max(0) as u32).min(self.keys.len);
        let mut begin = clamp(window.keys_seen_from(self.position(window, self.first_query)).start);
        let end = clamp(window.keys_seen_from(self.position(window, last_query)).end);
        if problem.modifiers.dropout.is_on() {
            // Dropout draws for 8 keys at a time.
            begin -= begin % 8;
        }
        if problem.pages.table != 0 {
            // No copy may straddle two pages.
            begin -= problem.pages.chunk_rows.div_rem(begin).1;
        }
        (self.key_begin, self.key_end) = (begin, end);
    }

    /// Narrows the key range to this split's share of its blocks.
    fn keep_own_split(&mut self, &Item { split, ref splits, .. }: &Item, block_n: u32) {
        let (share, spare) = splits.div_rem(self.blocks(block_n));
        let start_of = |split: u32| split * share + split.min(spare);
        self.keep_blocks(start_of(split)..start_of(split + 1), block_n);
    }

    /// Goes on to all of the sequence's next tile, and says whether there is one.
    pub(super) fn go_to_next_tile(&mut self, params: &Forward) -> bool {
        self.first_query += params.schedule.queries_per_tile.get();
        let exists = self.first_query < self.queries.len;
        if exists {
            self.cover_visible_keys(params);
        }
        exists
    }

    /// The blocks of its key range.
    pub fn blocks(&self, block_n: u32) -> u32 {
        (self.key_end - self.key_begin).div_ceil(block_n)
    }

    /// Narrows the key range to some of those `blocks`.
    pub(super) fn keep_blocks(&mut self, blocks: Range<u32>, block_n: u32) {
        let start_of = |block: u32| (self.key_begin + block * block_n).min(self.key_end);
        (self.key_begin, self.key_end) = (start_of(blocks.start), start_of(blocks.end));
    }
}

/// Takes the next number from a counter. The whole warp must call it.
///
/// # Safety
/// `counter` must be the address of a `u32` that is only accessed atomically while the kernel runs.
pub unsafe fn draw(counter: u64) -> u32 {
    // SAFETY: the caller vouches for the counter.
    uniform(if warp::lane_id() == 0 { unsafe { global::fetch_add(counter, 1) } } else { 0 })
}

/// This thread's number in the grid of a kernel that goes over a [`Sweep`](crate::abi::Sweep).
pub fn sweep_number() -> u32 {
    thread::block_idx_x() * Resources::SWEEP.threads + thread::thread_idx_x()
}
