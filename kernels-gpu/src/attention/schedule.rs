//! From the number of a work item to its queries and keys; [`Schedule`] defines the numbering.

use super::Span;
use crate::abi::{Forward, Problem, Schedule, Window};
use crate::isa::{global, thread, warp};
use crate::tile::{Announcer, Cluster, WorkItem, uniform};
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
    /// Which part of the keys this is.
    pub split: u32,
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
    /// The work of `item`, for blocks of `block_n` keys. A packed batch has some items with none.
    pub fn of_item(params: &Forward, item: u32, block_n: u32) -> Option<Self> {
        let Forward { problem, schedule, .. } = params;
        let (tile, split) = schedule.splits.div_rem(item);
        let (column, rank) = schedule.order.column_and_rank(tile);
        let (entry, head_group) = schedule.columns_per_entry.div_rem(column);
        let tile = schedule.order.tiles_per_column - 1 - rank;
        let (sequence, tile) =
            problem.queries.find_tile(problem.batch, entry, &schedule.queries_per_tile, tile);

        let queries = problem.queries.span(sequence);
        let first_query = tile.saturating_mul(schedule.queries_per_tile.get());
        if first_query >= queries.len {
            return None;
        }
        let first_head = head_group * schedule.heads_per_tile.get();
        let keys = problem.keys.span(sequence);
        let mut work = Self {
            sequence,
            first_head,
            first_query,
            split,
            queries,
            keys,
            key_begin: 0,
            key_end: 0,
        };
        work.cover_visible_keys(params);
        work.keep_own_split(schedule, block_n);
        Some(work)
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
        let (in_group, head) = schedule.heads_per_tile.div_rem(row % ROW_GROUP);
        let query = self.first_query + row / ROW_GROUP * schedule.queries_per_group + in_group;
        QueryRow {
            query: query.min(self.queries.len - 1),
            head: self.first_head + head,
            is_live: in_group < schedule.queries_per_group && query < self.queries.len,
        }
    }

    /// One past the last key that any row of the tile's row `group` sees.
    pub fn key_end_of_group(&self, Forward { problem, schedule, .. }: &Forward, group: u32) -> u32 {
        let first_query = self.first_query + group * schedule.queries_per_group;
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
    fn keep_own_split(&mut self, schedule: &Schedule, block_n: u32) {
        let (share, spare) =
            schedule.splits.div_rem((self.key_end - self.key_begin).div_ceil(block_n));
        let start_of = |split: u32| {
            (self.key_begin + (split * share + split.min(spare)) * block_n).min(self.key_end)
        };
        (self.key_begin, self.key_end) = (start_of(self.split), start_of(self.split + 1));
    }
}

impl Forward {
    /// Whether one tile has all the queries of a KV head, as in decode.
    pub fn reads_keys_once(&self) -> bool {
        let Self { problem, schedule, .. } = self;
        schedule.order.tiles_per_column == 1
            && schedule.heads_per_tile.get() == problem.head_ratio.get()
    }
}

/// The items that fall to one cluster of a persistent grid. One whole warp of each of its blocks
/// must draw them together.
pub struct Items<'a> {
    schedule: &'a Schedule,
    cluster: Cluster,
    announcer: Announcer,
    drawn: u32,
}

impl<'a> Items<'a> {
    /// Starts with the item that has the cluster's own index.
    pub fn new(schedule: &'a Schedule, cluster: Cluster, announcer: Announcer) -> Self {
        Self { schedule, cluster, announcer, drawn: 0 }
    }

    /// Whether the next draw reads device memory.
    fn next_is_on_device(&self) -> bool {
        self.drawn > 0 && self.schedule.counter != 0
    }
}

impl Iterator for Items<'_> {
    type Item = u32;

    fn next(&mut self) -> Option<u32> {
        let own = thread::block_idx_x() / self.cluster.blocks;
        let clusters = thread::grid_dim_x() / self.cluster.blocks;
        let item = if self.next_is_on_device() {
            // SAFETY: the host set the counter aside for this.
            clusters + self.announcer.announce(|| unsafe { draw(self.schedule.counter) })
        } else {
            // Dealing to and fro evens out items whose cost falls steadily.
            self.drawn * clusters
                + if self.drawn.is_multiple_of(2) { own } else { clusters - 1 - own }
        };
        self.drawn += 1;
        (item < self.schedule.items).then_some(item)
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
