//! Attention for a lone query: the rows of a tile are heads of one KV head.
//!
//! [`Work`](super::Work) and [`Attention`](super::Attention) would serve too, but take twice the
//! instructions to reach the first load. A small decode waits for each of them.

use core::ops::Range;

use super::mask::hide_if;
use super::{OnlineSoftmax, Partial, RowModifiers, RowTotal, Span, VisibleColumns};
use crate::abi::{Combine, Forward, Pages, Sequences};
use crate::isa::{Half, thread};
use crate::tile::{Accumulator, Extent, Place, Rows, per_row};
use crate::variants::Scores;

/// Some heads of one sequence's query, against one split of its keys.
#[derive(Clone, Copy)]
pub struct DecodeWork {
    /// The sequence's number in the batch.
    pub sequence: u32,
    /// The head of K and V.
    pub kv_head: u32,
    /// The head of the tile's first row.
    pub first_head: u32,
    split: u32,
    /// All of the sequence's keys.
    pub keys: Span,
    /// The first key that the query sees.
    first_seen: u32,
    /// The first key to visit; with pages, the start of a group of [`Pages::TMA_ROWS`].
    pub key_begin: u32,
    /// One past the last key to visit.
    pub key_end: u32,
}

impl DecodeWork {
    /// The item with this `number`, for blocks of `block_n` keys. It waits for earlier kernels if
    /// the lengths are on the device.
    pub fn numbered(
        Forward { problem, schedule, .. }: &Forward,
        number: u32,
        block_n: u32,
    ) -> Self {
        let (column, split) = schedule.splits.div_rem(number);
        let (sequence, column) = schedule.columns_per_entry.div_rem(column);
        let (kv_head, first_head) = schedule.heads_of_column(problem, column);
        // The host has refused these arrays, and as constants they cost nothing.
        let unpacked = Sequences { starts: 0, appended_starts: 0, ..problem.keys };
        if unpacked.is_on_device() {
            thread::wait_for_earlier_kernels();
        }
        let keys = unpacked.span(sequence);
        let seen = problem.window.keys_in_reach(problem.window.first_position(1, keys.len));
        let first_seen = seen.start.max(0) as u32;
        let lead = if problem.pages.table == 0 { 0 } else { first_seen % Pages::TMA_ROWS };
        let mut visited = first_seen - lead..(seen.end as u32).min(keys.len);
        if schedule.splits.get() > 1 {
            let blocks = (visited.end - visited.start).div_ceil(block_n);
            let length = block_n * schedule.splits.quotient(blocks + schedule.splits.get() - 1);
            let start = (visited.start + split * length).min(visited.end);
            visited = start..(start + length).min(visited.end);
        }
        let Range { start: key_begin, end: key_end } = visited;
        Self { sequence, kv_head, first_head, split, keys, first_seen, key_begin, key_end }
    }

    /// Writes one `vector` of the tile's `row`, which is `joined` over all the work's keys.
    ///
    /// # Safety
    /// The row must have a head, and the vector be this thread's to write.
    pub unsafe fn store<E: Half>(&self, params: &Forward, row: u32, vector: u32, joined: Partial) {
        let (Forward { problem, output, partial, schedule }, head) =
            (params, self.first_head + row);
        if Combine::VECTOR * vector >= problem.dim_v {
            return;
        }
        let partial_row = problem.queries.partial_row(self.split, self.sequence, 0);
        // SAFETY: the caller's promise is the same.
        unsafe {
            match schedule.splits.get() {
                1 => {
                    joined.store::<E>(problem.sink(head), output, [self.sequence, 0, head, vector])
                }
                _ => joined.store_as_split(partial.at(partial_row, head), vector),
            }
        }
    }
}

/// The softmax of a warp's rows. The whole warp must call each function together.
pub struct DecodeAttention<'a, N: Extent> {
    /// Only for general scores.
    modifiers: Option<RowModifiers<'a>>,
    /// What ALiBi and a bias add to each score of the next block. A mask's -∞ hides even a NaN.
    addends: Accumulator<N>,
    visible: VisibleColumns,
    softmax: OnlineSoftmax,
}

impl<'a, N: Extent> DecodeAttention<'a, N> {
    /// Starts with no keys. The `scores` are plain or general.
    pub fn new(
        Forward { problem, schedule, .. }: &'a Forward,
        scores: Scores,
        work: &DecodeWork,
    ) -> Self {
        let last_row = schedule.heads_per_tile.get() - 1;
        let heads = per_row(|row| work.first_head + Place::rows()[row].min(last_row));
        let seen = || work.first_seen as i32..work.key_end as i32;
        Self {
            modifiers: (scores == Scores::General)
                .then(|| RowModifiers::of_decode(problem, work, heads)),
            addends: Accumulator::zero(),
            visible: VisibleColumns::of_ranges([seen(), seen()]),
            softmax: OnlineSoftmax::new(scores, problem),
        }
    }

    /// Finds the addends of the block from `first_key` on, while its keys are on their way.
    pub fn prepare<E: Half>(&mut self, first_key: u32) {
        if let Some(modifiers) = &self.modifiers {
            self.addends = Accumulator::zero();
            modifiers.add_and_mask::<E, N>(&mut self.addends, first_key);
        }
    }

    /// As [`Attention::weigh`](super::Attention::weigh), for the block that was prepared last.
    pub fn weigh(&mut self, products: &mut Accumulator<N>, first_key: u32) -> Rows<f32> {
        if let Some(modifiers) = &self.modifiers {
            modifiers.scale_and_cap(products);
            products.for_each(|at, score| {
                *score += self.addends.get(at);
                hide_if(self.addends.get(at) == f32::NEG_INFINITY, score);
            });
        }
        self.visible.hide_others(products, first_key);
        self.softmax.absorb(products)
    }

    /// For each row, the factor that normalises its weights, and what they add up to.
    pub fn finish(self) -> Rows<(f32, RowTotal)> {
        self.softmax.finish()
    }
}
