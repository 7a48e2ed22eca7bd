//! [`Attention`](super::Attention) for a warp that has several strips of 16 rows, and no registers
//! to spare. Only the softmax lasts from block to block; the rest follows again from the [`Work`].

use core::ops::Range;

use super::{
    Columns, Descale, Epilogue, OnlineSoftmax, QueryRow, RowDropout, RowModifiers, VisibleColumns,
    Work, query_rows,
};
use crate::abi::{Forward, Schedule};
use crate::isa::Half;
use crate::isa::warp::warp_vote_any;
use crate::tile::{Accumulator, Extent, Rows, per_row, unrolled, unrolled_zip};
use crate::variants::Scores;

/// What a thread keeps about its rows in `M` adjacent strips. The whole warp must call each
/// function together.
pub struct StripAttention<'a, const M: usize> {
    params: &'a Forward,
    scores: Scores,
    work: &'a Work,
    first_row: u32,
    softmax: [OnlineSoftmax; M],
}

impl<'a, const M: usize> StripAttention<'a, M> {
    /// Starts on the rows of `work` from `first_row` on.
    pub fn new(params: &'a Forward, scores: Scores, work: &'a Work, first_row: u32) -> Self {
        let softmax = unrolled(|_| OnlineSoftmax::new(scores, &params.problem));
        Self { params, scores, work, first_row, softmax }
    }

    /// Turns the products of the rows with a block of `keys` into softmax weights.
    /// Returns the factor by which each row's output so far must shrink, unless it is 1 for all.
    pub fn weigh<E: Half, N: Extent>(
        &mut self,
        products: &mut [Accumulator<N>; M],
        keys: Columns,
    ) -> Option<[Rows<f32>; M]> {
        let (problem, first_key) = (&self.params.problem, keys.first);
        if self.scores != Scores::Plain {
            for strip in 0..M {
                RowModifiers::new(problem, self.work, self.rows(strip)).score::<E, N>(
                    self.scores,
                    &mut products[strip],
                    first_key,
                );
            }
        }
        for strip in 0..M {
            let queries = || per_row(|row| self.rows(strip)[row].query);
            let lists = &problem.block_mask.by_queries;
            lists.fill_hidden(&mut products[strip], queries, keys, f32::NEG_INFINITY);
        }
        if self.may_hide_any(first_key, first_key + N::LEN) {
            for strip in 0..M {
                VisibleColumns::by_rule(
                    |query| self.keys_seen_by(query),
                    self.work,
                    self.rows(strip),
                )
                .hide_others(&mut products[strip], first_key);
            }
        }
        let shrink: [_; M] =
            unrolled(|strip| self.softmax[strip].absorb_lazily(&mut products[strip]));
        if self.scores.may_drop() {
            for strip in 0..M {
                RowDropout::new(problem, self.work, self.rows(strip)).apply(
                    self.scores,
                    &mut products[strip],
                    first_key,
                );
            }
        }
        let shrinks =
            shrink.as_flattened().iter().fold(false, |any, &factor| any | (factor != 1.0));
        warp_vote_any(shrinks).then_some(shrink)
    }

    /// Writes the LSE and the output. `out` is the sum of all weights times values.
    pub fn finish<E: Half, N: Extent>(self, out: [Accumulator<N>; M], descale: Descale) {
        let rows: [_; M] = unrolled(|strip| self.rows(strip));
        let scale = self.params.problem.modifiers.dropout.scale(self.scores);
        unrolled_zip(self.softmax, out, |strip, softmax, out| {
            let epilogue = Epilogue::new(self.params, self.work, rows[strip], || softmax.finish());
            descale.output(epilogue.scaled(scale)).store::<E, N>(out);
        });
    }

    /// False if all the tile's rows see all the keys from `begin` to `end`, as they mostly do.
    fn may_hide_any(&self, begin: u32, end: u32) -> bool {
        let (Forward { schedule, .. }, work) = (self.params, self.work);
        let last_query = work.first_query + schedule.queries_per_tile.get() - 1;
        ((begin as i32) < self.keys_seen_by(last_query).start)
            | (end as i32 > self.keys_seen_by(work.first_query).end)
            | (end > work.key_end)
    }

    /// Plain scores leave no registers for chunks, and the host gives them none.
    fn keys_seen_by(&self, query: u32) -> Range<i32> {
        let window = &self.params.problem.window;
        let position = self.work.position(window, query);
        match self.scores {
            Scores::Plain => window.keys_in_reach(position),
            _ => window.keys_seen_from(position),
        }
    }

    fn rows(&self, strip: usize) -> Rows<QueryRow> {
        // As the host has it, since a tile here has at most a row group of heads. Constants save registers.
        let given = self.params.schedule;
        let schedule = Schedule { query_step: given.queries_per_group, head_step: 0, ..given };
        query_rows(&schedule, self.work, self.first_row + 16 * strip as u32)
    }
}
