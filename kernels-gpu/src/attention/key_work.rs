//! From the number of a backward work item to its keys and queries; [`KeySchedule`] defines the
//! numbering.
//!
//! [`KeySchedule`]: crate::abi::KeySchedule

use core::ops::Range;

use super::schedule::draw;
use super::{Columns, Span};
use crate::abi::{Backward, Divisor, KeyShares, Sequences, Strips, Window};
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
    /// Under a block mask, its first query head.
    pub(super) first_head: u32,
    /// One past the last query to visit, or 0 for none; a whole number of blocks, as is the next.
    pub query_end: u32,
    /// The queries before this one are also visited for the block of keys before this one. Under a
    /// block mask it is instead one past the last place to visit.
    pub shared_end: u32,
    /// It has this one of its block's steps, and every `step_stride`-th after it.
    first_step: u16,
    step_stride: u16,
    pub(super) step_count: u32,
    /// Where its dK and dV go, if other items have the same keys.
    slot: Slot,
}

// SAFETY: `KeyWork` is sixteen words of plain integers.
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
    /// In a listed kernel, the slot of its tile of the block mask.
    pub slot: Option<u32>,
}

impl Step {
    /// Its queries.
    pub(super) fn columns(&self) -> Columns {
        Columns { first: self.first_query, slot: self.slot }
    }
}

/// Where a share of a block's dK and dV goes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Slot {
    /// Its index in the workspace.
    pub index: u32,
    /// How many shares go there up to and with this one; 0 for no slot.
    shares: u32,
}

impl Slot {
    /// How many shares go there before this one.
    pub fn earlier_shares(self) -> u32 {
        self.shares - 1
    }
}

impl KeyShares {
    /// The block that `item` is part of, and which of its shares it is.
    fn block_and_share(&self, item: u32) -> (u32, u32) {
        let (later_blocks, share) = self.most.div_rem(item.saturating_sub(self.first_block));
        (item.min(self.first_block) + later_blocks, share)
    }
}

impl KeyWork {
    /// The next work that no block has taken, until there is none. The whole warp must call it.
    pub fn draw(params: &Backward, tile: &BackwardTile) -> Option<Self> {
        let schedule = &params.schedule;
        // SAFETY: the host set the counter aside for this.
        unsafe {
            draw_work(schedule.counter, schedule.items, |item| Self::of_item(params, item, tile))
        }
    }

    /// The keys of a `block` of `block_n`, with no queries to visit. A packed batch has some blocks
    /// with no keys.
    pub fn of_block(params: &Backward, block: u32, block_n: &Divisor) -> Option<Self> {
        Self::of_moved_block(params, block, block_n, |_, _, first_key| first_key)
    }

    /// The same, if a block's first key is `moved`, given its sequence and KV head.
    pub(super) fn of_moved_block(
        params: &Backward,
        block: u32,
        block_n: &Divisor,
        moved: impl FnOnce(u32, u32, u32) -> u32,
    ) -> Option<Self> {
        let Backward { problem, schedule, .. } = params;
        let (column, rank) = schedule.order.column_and_rank(block);
        let (entry, kv_head) = schedule.kv_heads.div_rem(column);
        let (sequence, nth) = problem.keys.find_tile(problem.batch, entry, block_n, rank);
        let (keys, first_key) = (problem.keys.span(sequence), nth.saturating_mul(block_n.get()));
        let first_key = moved(sequence, kv_head, first_key);
        if first_key >= keys.len {
            return None;
        }
        let queries = problem.queries.span(sequence);
        Some(Self {
            keys,
            first_key,
            queries,
            sequence,
            kv_head,
            step_stride: 1,
            ..Self::default()
        })
    }

    /// The work of `item`, if it has any. The whole warp must call it.
    pub fn of_item(params: &Backward, item: u32, tile: &BackwardTile) -> Option<Self> {
        let Backward { problem, schedule, shares, strips, .. } = params;
        let ((block, share), block_n) = (shares.block_and_share(item), Divisor::new(tile.block_n));
        if tile.listed {
            return Self::listed(params, tile, [block, share]);
        }
        let mut work = Self::of_block(params, block, &block_n)?;

        let Range { start, end } = work.queries_to_visit(params, tile);
        // Starts that go backwards can leave a sequence without its first blocks. None must wait
        // for one of those.
        let follows = strips.turns != 0 && work.first_key > 0 && {
            let rank = schedule.order.column_and_rank(block).1 - 1;
            problem.keys.find_tile(problem.batch, work.sequence, &block_n, rank).0 == work.sequence
        };
        if start < end {
            work.query_end = end.next_multiple_of(tile.block_m);
            work.step_count =
                (work.query_end - start).div_ceil(tile.block_m) * problem.head_ratio.get();
        }
        if start < end && follows {
            let shared_end = work.queries_seeing(&problem.window, work.first_key - 1).end;
            work.shared_end = (shared_end.max(0) as u32).next_multiple_of(tile.block_m);
        }
        work.own_share(shares, [block, share])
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

    /// The numbers of its [steps](Self::step).
    pub fn steps(&self) -> Range<u32> {
        0..self.step_count
    }

    /// Where its dK and dV go, if other items have the same keys.
    pub fn slot(&self) -> Option<Slot> {
        (self.slot.shares != 0).then_some(self.slot)
    }

    /// The `nth` block of queries. They go from the last to the first, each in every head that reads
    /// these keys. Under a causal mask all blocks of keys thus go over the same queries together,
    /// which keeps those in L2, and lets the blocks add to dQ in order without much waiting.
    pub fn step(&self, params: &Backward, tile: &BackwardTile, nth: u32) -> Step {
        let nth = self.first_step as u32 + nth * self.step_stride as u32;
        if tile.listed {
            return self.listed_step(params, tile, nth);
        }
        let problem = &params.problem;
        let (from_last, in_group) = problem.head_ratio.div_rem(nth);
        let first_query = self.query_end - (from_last + 1) * tile.block_m;
        let head = self.kv_head * problem.head_ratio.get() + in_group;
        let turn = if first_query < self.shared_end { self.first_key / tile.block_n } else { 0 };
        self.step_at(params, tile, [head, first_query], turn)
    }

    pub(super) fn step_at(
        &self,
        Backward { problem, strips, .. }: &Backward,
        tile: &BackwardTile,
        [head, first_query]: [u32; 2],
        turn: u32,
    ) -> Step {
        let strip = strips.of_query(
            &problem.queries,
            self.sequence,
            self.queries,
            tile,
            [head, first_query],
        );
        Step { first_query, head, strip, turn, slot: None }
    }

    /// Those that see any of its keys. A block that writes dQ itself must write their zeros too.
    pub(super) fn queries_to_visit(&self, params: &Backward, tile: &BackwardTile) -> Range<u32> {
        let seeing = |key| self.queries_seeing(&params.problem.window, key);
        let last_key = (self.first_key + tile.block_n).min(self.keys.len) - 1;
        if params.strips.is_direct(self.keys.len) && params.query_schedule.items == 0 {
            return 0..self.queries.len;
        }
        seeing(self.first_key).start.max(0) as u32..seeing(last_key).end.max(0) as u32
    }

    /// The `nth` share of this work, which is all of `block`, if it has so many.
    pub(super) fn own_share(self, shares: &KeyShares, [block, nth]: [u32; 2]) -> Option<Self> {
        if block < shares.first_block || self.step_count <= shares.steps.get() {
            return (nth == 0).then_some(self);
        }
        let count = (shares.steps.quotient(self.step_count - 1) + 1).min(shares.most.get());
        (nth < count).then(|| Self {
            first_step: nth as u16,
            step_stride: count as u16,
            step_count: (self.step_count - nth).div_ceil(count.max(1)),
            ..self.in_slot(shares, block, nth)
        })
    }

    /// The same work, as the `nth` share of `block`.
    pub(super) fn in_slot(self, shares: &KeyShares, block: u32, nth: u32) -> Self {
        let (earlier, own) = shares.slots.div_rem(nth);
        let index = (block - shares.first_block) * shares.slots.get() + own;
        Self { slot: Slot { index, shares: earlier + 1 }, ..self }
    }
}

impl Strips {
    /// The index of the strip that has a `query` of one `head` in `sequence`, which lies at `span`.
    pub fn of_query(
        &self,
        queries: &Sequences,
        sequence: u32,
        span: Span,
        tile: &BackwardTile,
        [head, query]: [u32; 2],
    ) -> u32 {
        let spare_blocks = if queries.starts == 0 { 0 } else { sequence };
        let padded_start = (span.start / tile.block_m + spare_blocks) * tile.block_m;
        self.index(span.entry, head, (padded_start + query) / Self::ROWS)
    }
}

/// Draws from `counter` until an item has `work`, or all `items` are gone. The whole warp must call it.
///
/// # Safety
/// As for [`draw`].
pub(super) unsafe fn draw_work<W>(
    counter: u64,
    items: u32,
    work: impl Fn(u32) -> Option<W>,
) -> Option<W> {
    loop {
        // SAFETY: the caller's promise is the same.
        let item = unsafe { draw(counter) };
        if item >= items {
            return None;
        }
        if let Some(work) = work(item) {
            return Some(work);
        }
    }
}
