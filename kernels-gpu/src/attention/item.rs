//! From the number of a work item to its tile. [`Schedule`] defines the numbering, or if that is
//! made on the device, its [`Shares`](crate::abi::Shares).

use super::Span;
use super::schedule::draw;
use crate::abi::{Divisor, Forward, Problem, Schedule, Share};
use crate::isa::thread;
use crate::tile::{Announcer, Cluster};

/// One tile against one split of its keys.
#[derive(Clone, Copy)]
pub struct Item {
    pub(super) sequence: u32,
    /// Counted within the sequence, as the tile is.
    pub(super) column: u32,
    /// It may be past the sequence's end.
    pub(super) tile: u32,
    pub(super) split: u32,
    pub(super) splits: Divisor,
    /// That of its [`Share`], if it has one.
    first_partial_row: u32,
}

impl Item {
    /// A tile against all its keys.
    pub fn unsplit(sequence: u32, column: u32, tile: u32) -> Self {
        Self { sequence, column, tile, split: 0, splits: Divisor::new(1), first_partial_row: 0 }
    }

    /// The item with this `number`, which must be below the [count](Schedule::item_count). The whole
    /// warp must call it.
    pub fn numbered(params: &Forward, number: u32) -> Self {
        if params.schedule.shares.are_given() {
            Self::numbered_on_device(params, number)
        } else {
            Self::numbered_by_host(params, number)
        }
    }

    /// The item that has this `number` unless the schedule is made on the device.
    pub fn numbered_by_host(Forward { problem, schedule, .. }: &Forward, number: u32) -> Self {
        let (tile, split) = schedule.splits.div_rem(number);
        let (column, rank) = schedule.order.column_and_rank(tile);
        let (entry, column) = schedule.columns_per_entry.div_rem(column);
        let tile = schedule.order.tiles_per_column - 1 - rank;
        let (sequence, tile) =
            problem.queries.find_tile(problem.batch, entry, &schedule.queries_per_tile, tile);
        Self { sequence, column, tile, split, splits: schedule.splits, first_partial_row: 0 }
    }

    fn numbered_on_device(Forward { problem, schedule, .. }: &Forward, number: u32) -> Self {
        let (share, nth) = schedule.shares.of_item(problem.batch, number);
        let Share { sequence, splits, order, first_partial_row, .. } = share;
        let (column, rank) = order.column_and_rank(nth);
        let (tile, split) = splits.div_rem(order.tiles_per_column - 1 - rank);
        Self { sequence, column, tile, split, splits, first_partial_row }
    }

    /// The first query head of its tile.
    pub(super) fn first_head(&self, Forward { problem, schedule, .. }: &Forward) -> u32 {
        schedule.heads_of_column(problem, self.column).1
    }

    /// The row of the partial results that its split has for the first of its sequence's `queries`.
    pub(super) fn partial_row(
        &self,
        Forward { problem, schedule, .. }: &Forward,
        queries: Span,
    ) -> u32 {
        if schedule.shares.are_given() {
            self.first_partial_row + self.split * queries.len
        } else {
            problem.queries.partial_row(self.split, queries.entry, queries.start)
        }
    }
}

impl Schedule {
    /// The KV head of a sequence's `column`, and its first query head.
    pub(super) fn heads_of_column(&self, problem: &Problem, column: u32) -> (u32, u32) {
        let (ratio, heads) = (problem.head_ratio.get(), self.heads_per_tile.get());
        let (kv_head, column) = self.columns_per_kv_head.div_rem(column);
        (kv_head, kv_head * ratio + (column * heads).min(ratio - heads))
    }

    /// The number of items. If that is decided on the device, earlier kernels must have finished.
    pub fn item_count(&self) -> u32 {
        if !self.shares.are_given() {
            return self.items;
        }
        let [decodes, chunks] = self.shares.totals().items;
        decodes + chunks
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
        (item < self.schedule.item_count()).then_some(item)
    }
}
