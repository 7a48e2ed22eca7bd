//! The kernel that makes a schedule from the real lengths of a batch.
//!
//! The attention kernel's CTAs draw items as they become free. They end together if the items get
//! shorter towards the end. So the longest sequences run first, and each is split until its items
//! are short beside the work that is left to do. One block does this, with a thread for each sequence.
//!
//! Counts are added up as `f32`, which is exact below 2²⁴; the host keeps them there.

use core::mem::replace;

use crate::abi::{
    Balance, Combine, Divisor, Forward, MAX_SPLITS, Order, Problem, Schedule, Share, Totals,
};
use crate::attention::{Item, Work};
use crate::isa::global::Word;
use crate::isa::math::{max, recip};
use crate::isa::thread;
use crate::tile::{Arena, Team, unrolled};

/// Items of equal length are kept if their waves take at most this much longer than is possible.
const EVEN_ENOUGH: f32 = 1.2;
/// An item takes at most this part of the time that is left when its sequence starts.
const PART_OF_TIME_LEFT: f32 = 0.5;
/// Chunks are drawn among this part of the decodes, whose short rest then fills the gaps.
const DECODES_AMONG_CHUNKS: f32 = 0.5;
/// With fewer keys than this for each row, a split's partial results would rival its keys in size.
const MIN_KEYS_PER_ROW: u32 = 8;

/// The body of the kernel.
///
/// # Safety
/// `params` must describe valid memory. The grid must be one block, with the stated resources.
pub unsafe fn run(params: &Balance) {
    let Forward { problem, schedule, .. } = &params.forward;
    // SAFETY: the caller vouches for the shared memory.
    let team = Team::new(&mut unsafe { Arena::new(Balance::SHARED_BYTES) });
    thread::allow_next_kernel();
    // One round is planned while earlier kernels may still run, and again if they change a length.
    let mut is_early = problem.batch <= Balance::THREADS;
    if !is_early {
        thread::wait_for_earlier_kernels();
    }
    let own = thread::thread_idx_x();
    let counts = 'plan: loop {
        let (batch, surveyed) = Batch::survey(params, &team);
        let (mut work, mut counts) = (Tally::default(), Tally::default());
        for round in 0..problem.batch.div_ceil(Balance::THREADS) {
            let first = round * Balance::THREADS;
            let count = (problem.batch - first).min(Balance::THREADS);
            let sequence = first + team.sort(Demand::of(params, first + own).blocks, count);
            let demand = Demand::of(params, sequence);
            let [decodes, chunks] = demand.in_own_queue(demand.work());
            let [decodes, chunks, tiles, _] =
                work.before(&team, [decodes, chunks, demand.all_tiles, 0.0]);
            let is_whole = tiles + demand.all_tiles <= batch.whole_tiles;
            let splits =
                if is_whole { 1 } else { batch.splits(params, &demand, [decodes, chunks]) };
            let share = demand.share(params, splits, |amounts| counts.before(&team, amounts));

            if replace(&mut is_early, false) {
                thread::wait_for_earlier_kernels();
                if team.any(surveyed.is_stale(problem) | demand.is_stale(problem)) {
                    continue 'plan;
                }
            }
            if own < count {
                // SAFETY: the place is within the batch, and this thread's.
                unsafe { schedule.shares.write(first + own, share) }
            }
        }
        break counts;
    };
    if own == 0 {
        // SAFETY: the host set both aside, and one thread writes them.
        unsafe {
            schedule.shares.write_totals(totals(schedule, counts));
            0u32.store(schedule.counter);
        }
    }
}

fn totals(schedule: &Schedule, Tally([decodes, chunks, warps, _]): Tally) -> Totals {
    let rate = chunks * recip(max(chunks + DECODES_AMONG_CHUNKS * decodes, 1.0));
    // Only packed sequences that overlap can have more items than the host allowed for.
    let decodes = (decodes as u32).min(schedule.items);
    Totals {
        items: [decodes, (chunks as u32).min(schedule.items - decodes)],
        warps: warps as u32,
        chunk_rate: (rate * u32::MAX as f32) as u32,
    }
}

/// Running sums over the sequences.
#[derive(Default)]
struct Tally([f32; 4]);

impl Tally {
    /// Adds each thread's `own`, and returns the sums before it.
    fn before(&mut self, team: &Team<{ Balance::THREADS }>, own: [f32; 4]) -> [f32; 4] {
        let [mut before, all] = team.scan(own, |_, a, b| a + b);
        for at in 0..4 {
            before[at] += self.0[at];
            self.0[at] += all[at];
        }
        before
    }
}

/// What one sequence asks for. Work is counted in blocks of keys.
#[derive(Default)]
struct Demand {
    sequence: u32,
    queries: u32,
    keys: u32,
    /// The tiles of one column.
    tiles: u32,
    /// The tiles of all its columns.
    all_tiles: f32,
    /// The work of its middle tile, which under a causal mask is the mean.
    blocks: u32,
}

impl Demand {
    /// A sequence with no queries, or past the batch, asks for nothing.
    fn of(&Balance { ref forward, block_n, .. }: &Balance, sequence: u32) -> Self {
        let Forward { problem, schedule, .. } = forward;
        let nothing = Self { sequence, ..Self::default() };
        if sequence >= problem.batch {
            return nothing;
        }
        let (queries, per_tile) = (problem.queries.span(sequence), &schedule.queries_per_tile);
        let tiles = per_tile.quotient(queries.len + per_tile.get() - 1);
        let middle = Item::unsplit(sequence, 0, tiles / 2);
        let Some(work) = Work::of(forward, middle, block_n.max(1)) else { return nothing };
        Self {
            sequence,
            queries: queries.len,
            keys: work.keys.len,
            tiles,
            all_tiles: tiles as f32 * schedule.columns_per_entry.get() as f32,
            blocks: (work.key_end - work.key_begin).div_ceil(block_n.max(1)).max(1),
        }
    }

    /// Whether the lengths that it was made from have changed.
    fn is_stale(&self, problem: &Problem) -> bool {
        self.sequence < problem.batch && {
            let (queries, keys) =
                (problem.queries.span(self.sequence), problem.keys.span(self.sequence));
            (queries.len != self.queries) | (queries.len > 0) & (keys.len != self.keys)
        }
    }

    /// Its share, given a function that adds up the amounts of the sequences before it.
    fn share(
        &self,
        params: &Balance,
        splits: u32,
        before: impl FnOnce([f32; 4]) -> [f32; 4],
    ) -> Share {
        let problem = &params.forward.problem;
        let [decodes, chunks] = self.in_own_queue(self.all_tiles * splits as f32);
        let rows = if splits > 1 { self.queries } else { 0 };
        let warps =
            Combine::warps(rows * problem.heads * (problem.dim_v / Combine::VECTOR), splits);
        let [decodes, chunks, first_warp, first_partial_row] =
            before([decodes, chunks, warps as f32, (rows * splits) as f32]);
        Share {
            first_item: [decodes as u32, chunks as u32],
            first_warp: first_warp as u32,
            sequence: self.sequence,
            first_partial_row: first_partial_row as u32,
            splits: Divisor::clamped(splits),
            order: self.order(params, splits),
            unused: 0,
        }
    }

    fn work(&self) -> f32 {
        self.all_tiles * self.blocks as f32
    }

    fn is_chunk(&self) -> bool {
        self.tiles > 1
    }

    fn in_own_queue(&self, amount: f32) -> [f32; 2] {
        if self.is_chunk() { [0.0, amount] } else { [amount, 0.0] }
    }

    /// A section has whole KV heads, as many as stay in L2 while tile after tile reads them.
    fn order(&self, params: &Balance, splits: u32) -> Order {
        let schedule = &params.forward.schedule;
        let kv_heads = (params.keys_in_l2 / self.keys.max(1)).max(1);
        let fitting = kv_heads.saturating_mul(schedule.columns_per_kv_head.get());
        let columns = schedule.columns_per_entry.get();
        let section_columns = if self.is_chunk() { fitting.min(columns) } else { columns };
        Order::new(columns, self.tiles * splits, section_columns)
    }
}

/// What the whole batch asks for.
struct Batch {
    /// The work of each queue.
    work: [f32; 2],
    /// The work of each slot, if all had the same.
    fair_share: f32,
    /// A length of items that fills whole waves, as in a batch of equal sequences; otherwise 0.
    even_blocks: f32,
    /// In such a batch, the tiles of the waves that are full without splits. They come first.
    whole_tiles: f32,
}

impl Batch {
    /// Also returns the last demand that this thread counted in.
    fn survey(params: &Balance, team: &Team<{ Balance::THREADS }>) -> (Self, Demand) {
        let join = |at, a: f32, b: f32| if at == 3 { max(a, b) } else { a + b };
        let (mut own, mut sequence) = ([0.0; 4], thread::thread_idx_x());
        let mut demand = Demand { sequence, ..Demand::default() };
        while sequence < params.forward.problem.batch {
            demand = Demand::of(params, sequence);
            let [decodes, chunks] = demand.in_own_queue(demand.work());
            let more = [decodes, chunks, demand.all_tiles, demand.blocks as f32];
            own = unrolled(|at| join(at, own[at], more[at]));
            sequence += Balance::THREADS;
        }
        let [_, [decodes, chunks, tiles, longest]] = team.scan(own, join);
        let fair_share = (decodes + chunks) * recip(params.slots as f32);

        let (slots, tiles) = (params.slots.max(1), (tiles as u32).max(1));
        let mut even_blocks = 0.0;
        for waves in [3, 2, 1] {
            let splits = (waves * slots / tiles).max(1);
            let blocks = (longest as u32).div_ceil(splits) as f32;
            if (tiles * splits).div_ceil(slots) as f32 * blocks <= EVEN_ENOUGH * fair_share {
                even_blocks = blocks;
            }
        }
        // Two queues would mix whole tiles among the parts of others.
        let is_even = even_blocks > 0.0 && (decodes == 0.0 || chunks == 0.0);
        let whole_tiles = if is_even { (tiles / slots * slots) as f32 } else { 0.0 };
        (Self { work: [decodes, chunks], fair_share, even_blocks, whole_tiles }, demand)
    }

    /// The splits of a sequence that has this much work before it in each queue.
    fn splits(&self, params: &Balance, demand: &Demand, before: [f32; 2]) -> u32 {
        let schedule = &params.forward.schedule;
        let blocks = if self.even_blocks > 0.0 {
            self.even_blocks as u32
        } else {
            let left = |queue: usize| 1.0 - before[queue] * recip(self.work[queue]);
            let left = if demand.is_chunk() { left(1) } else { left(0) };
            let part = max(PART_OF_TIME_LEFT * left, recip(params.pieces_per_slot as f32));
            let rows =
                demand.queries.min(schedule.queries_per_tile.get()) * schedule.heads_per_tile.get();
            ((part * self.fair_share) as u32 + 1)
                .max(MIN_KEYS_PER_ROW * rows / params.block_n.max(1))
        };
        // A sequence has the same part of the workspace as of the work, less a margin for rounding.
        let part = 0.999 * demand.work() * recip(self.work[0] + self.work[1]);
        let room = (part * params.partial_rows as f32) as u32 / demand.queries.max(1);
        let wanted = demand.blocks.div_ceil(blocks.max(Schedule::MIN_BLOCKS_PER_SPLIT));
        wanted.min(room).clamp(1, MAX_SPLITS)
    }
}
