//! The gradient of a bias: `dS = P (dP - Δ)`, without the slope of a softcap, which comes before it.

use super::dropout::RowDropout;
use super::mask::VisibleColumns;
use super::modifiers::RowModifiers;
use super::softmax::exp;
use super::{QueryRow, QueryStatistics, Span, Work};
use crate::abi::Problem;
use crate::isa::Half;
use crate::isa::math::fma;
use crate::tile::{Accumulator, Extent, Place, Rows, per_row};
use crate::variants::Scores;

/// A warp's 16 queries of one head, against one block of keys.
pub struct BiasTerm {
    work: Work,
    rows: Rows<QueryRow>,
    /// Each row's offset and Δ.
    statistics: Rows<[f32; 2]>,
}

impl BiasTerm {
    /// The scores from `corner` on: a sequence, a head, a multiple of 16 queries, and a key.
    ///
    /// # Safety
    /// `statistics` must be the address of those queries' strip, if any of them exists.
    pub unsafe fn new(corner: [u32; 4], [queries, keys]: [Span; 2], statistics: u64) -> Self {
        let mut term = Self::without_statistics(corner, queries, keys);
        if term.work.first_query < queries.len {
            // SAFETY: the caller vouches for the strip.
            let load =
                |row: usize| unsafe { QueryStatistics::load(statistics, Place::rows()[row]) };
            term.statistics = per_row(load);
        }
        term
    }

    fn without_statistics(corner: [u32; 4], queries: Span, keys: Span) -> Self {
        let [sequence, head, first_query, key_begin] = corner;
        let key_end = keys.len;
        let work =
            Work { sequence, first_query, queries, key_begin, keys, key_end, ..Work::default() };
        let rows = per_row(|row| {
            let query = first_query + Place::rows()[row];
            QueryRow { query: query.min(queries.len - 1), head, is_live: query < queries.len }
        });
        Self { work, rows, statistics: [[0.0; 2]; 2] }
    }
}

/// A warp's tile of a bias, and the sum of the gradients of all the scores that it is added to. The
/// whole warp must call each function.
pub struct BiasTile<'a, N: Extent> {
    problem: &'a Problem,
    bias: Accumulator<N>,
    /// The gradient so far.
    pub sums: Accumulator<N>,
}

impl<'a, N: Extent> BiasTile<'a, N> {
    /// Loads the tile from `corner` on, of a bias of this `shape`.
    pub fn new<E: Half>(problem: &'a Problem, shape: [u32; 4], corner: [u32; 4]) -> Self {
        let whole = |len| Span { len, ..Span::default() };
        let BiasTerm { work, rows, .. } =
            BiasTerm::without_statistics(corner, whole(shape[2]), whole(shape[3]));
        let mut bias = Accumulator::zero();
        let first_key = if shape[3] == 1 { 0 } else { work.key_begin };
        RowModifiers::new(problem, &work, rows).add_bias::<E, N>(&mut bias, first_key);
        Self { problem, bias, sums: Accumulator::zero() }
    }

    /// Adds the gradients of a term, given its products `Q Kᵀ` and its `dP = dO Vᵀ`.
    pub fn add(&mut self, term: BiasTerm, mut scores: Accumulator<N>, mut dp: Accumulator<N>) {
        let (BiasTerm { work, rows, statistics }, problem) = (term, self.problem);
        let (modifiers, first_key) = (RowModifiers::new(problem, &work, rows), work.key_begin);
        modifiers.scale_and_cap(&mut scores);
        modifiers.add_alibi(&mut scores, first_key);
        scores.for_each(|at, score| *score += self.bias.get(at));
        modifiers.mask(&mut scores, first_key);
        VisibleColumns::new(&problem.window, &work, rows).hide_others(&mut scores, first_key);
        RowDropout::new(problem, &work, rows).apply(Scores::General, &mut dp, first_key);
        let keep_scale = problem.modifiers.dropout.scale(Scores::General);
        self.sums.for_each(|at, sum| {
            let [offset, delta] = statistics[at.row];
            let added =
                fma(exp(scores.get(at) + offset), fma(dp.get(at), keep_scale, -delta), *sum);
            *sum = if rows[at.row].is_live { added } else { *sum };
        });
    }
}
