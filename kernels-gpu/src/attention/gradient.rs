//! The gradient of each score, by recomputing its weight from the LSE.
//!
//! With weights `P`, the gradient of a score is `dS = P (dP - Δ)`, where `dP = dO Vᵀ`, and a
//! query's `Δ = dO · O` is the mean of its `dP` under its weights. The LSE's derivative by a
//! score is `P` too, so a gradient of the LSE is simply taken off `Δ`.
//!
//! A [`ScoreTile`] is transposed: rows are keys, and columns are queries. `Pᵀ` and `dSᵀ` can then go
//! from registers straight into the products `dV = Pᵀ dO` and `dK = dSᵀ Q`. A [`QueryTile`] is the
//! right way round for `dQ = dS K`.

use core::f32::consts::LOG2_E;

use super::dropout::KeyDropout;
use super::functions::{ScoreFunction, Softcap, with_function};
use super::mask::VisibleColumns;
use super::modifiers::RowModifiers;
use super::softmax::exp;
use super::statistics::PerColumn;
use super::{KeyWork, Note, QueryStatistics, QueryWork, Statistics, Step};
use crate::abi::Problem;
use crate::isa::Half;
use crate::isa::math::{exp2, fma, neg};
use crate::isa::warp::warp_vote_any;
use crate::tile::{Accumulator, Extent, Operand, Place, Rows, per_row};
use crate::variants::Scores;

/// A warp's 16 keys against `N` queries of one head.
pub struct ScoreTile<'a, N: Extent> {
    problem: &'a Problem,
    scores: Scores,
    work: KeyWork,
    /// The step, from the tile's first query on.
    step: Step,
    first_key: u32,
    /// Whether any score is hidden, if a [`Note`] says.
    hides_any: Option<bool>,
    statistics: Statistics<N>,
    /// Those of plain scores. Others have no registers to load them early.
    offsets: Option<PerColumn<N>>,
}

/// What one block of scores adds to the gradients of its keys and values.
pub struct ScoreGradients<E, N: Extent> {
    /// `Pᵀ`, after dropout.
    pub weights: Operand<E, N>,
    /// `dSᵀ`. The gradients of Q and K are left to be multiplied by the scale.
    pub ds: Operand<E, N>,
}

impl<'a, N: Extent> ScoreTile<'a, N> {
    /// The tile from `key_row` of the work's keys on, and from `query_row` of a step's queries on.
    ///
    /// This reads shared memory, which is slow behind a product, so it should come before them.
    pub fn new(
        problem: &'a Problem,
        scores: Scores,
        work: KeyWork,
        step: Step,
        [key_row, query_row]: [u32; 2],
        statistics: Statistics<N>,
    ) -> Self {
        Self {
            problem,
            scores,
            work,
            first_key: work.first_key + key_row,
            step: Step { first_query: step.first_query + query_row, ..step },
            hides_any: None,
            statistics,
            offsets: (scores == Scores::Plain).then(|| statistics.offsets()),
        }
    }

    /// The same tile, as a loader's `note` describes it. The step's own queries are then never
    /// looked up.
    pub fn with_note(self, note: Note) -> Self {
        let step = Step { first_query: note.first_query, slot: Some(note.slot), ..self.step };
        Self { step, hides_any: Some(note.hides_any != 0), ..self }
    }

    /// Goes from the tile's `products` `K Qᵀ`, and from its `dPᵀ = V dOᵀ`, to its gradients. It asks
    /// for `dp` as late as it can. The whole warp must call it.
    #[inline(always)]
    pub fn differentiate<E: Half>(
        self,
        products: Accumulator<N>,
        dp: impl FnOnce() -> Accumulator<N>,
    ) -> ScoreGradients<E, N> {
        let (weights, mut ds) = match &self.offsets {
            Some(offsets) => self.plain(offsets, products, dp),
            None if self.scores == Scores::Dropout => self.dropped(products, dp),
            None => with_function!(
                self.scores,
                F => self.through::<F>(products, dp),
                self.general::<E>(products, dp)
            ),
        };
        ds.pin();
        ScoreGradients { weights: weights.to_operand(), ds: ds.to_operand() }
    }

    /// `Pᵀ` alone, from the `products` of plain scores. The whole warp must call it.
    pub fn weigh(self, mut products: Accumulator<N>) -> Accumulator<N> {
        let offsets = self.offsets.as_ref().expect("the scores are plain");
        exponentiate(self.problem, &mut products, |at| offsets.get(at));
        self.fill_hidden(&mut products, 0.0);
        products
    }

    fn keys(&self) -> Rows<u32> {
        per_row(|row| self.first_key + Place::rows()[row])
    }

    fn modifiers(&self) -> RowModifiers<'a> {
        RowModifiers::transposed(self.problem, &self.work, self.keys(), self.step.head)
    }

    #[inline(always)]
    fn dropout(&self) -> KeyDropout<'a, N> {
        KeyDropout::new(self.problem, self.scores, self.work.sequence, self.step, self.first_key)
    }

    /// Replaces what a block mask or the positions hide by `filler`.
    #[inline(always)]
    fn fill_hidden(&self, tile: &mut Accumulator<N>, filler: f32) {
        if self.hides_any.is_some_and(|hides_any| !warp_vote_any(hides_any)) {
            return;
        }
        let visible = VisibleColumns::transposed(&self.problem.window, &self.work, self.keys());
        visible.fill_others(tile, self.step.first_query, filler);
        let lists = &self.problem.block_mask.by_keys;
        lists.fill_hidden(tile, || self.keys(), self.step.columns(), filler);
    }

    #[inline(always)]
    fn plain(
        &self,
        offsets: &PerColumn<N>,
        mut weights: Accumulator<N>,
        dp: impl FnOnce() -> Accumulator<N>,
    ) -> (Accumulator<N>, Accumulator<N>) {
        exponentiate(self.problem, &mut weights, |at| offsets.get(at));
        let deltas = self.statistics.deltas();
        // Masking last puts a branch before the wait for `dp`, which ptxas would otherwise move
        // ahead of the exponentials.
        self.fill_hidden(&mut weights, 0.0);
        let ds = score_gradients(&weights, dp(), |at| deltas.get(at));
        (weights, ds)
    }

    /// The random numbers use other units than the exponentials, so the two run together.
    #[inline(always)]
    fn dropped(
        &self,
        mut weights: Accumulator<N>,
        dp: impl FnOnce() -> Accumulator<N>,
    ) -> (Accumulator<N>, Accumulator<N>) {
        let offsets = self.statistics.offsets();
        exponentiate(self.problem, &mut weights, |at| offsets.get(at));
        let dropout = self.dropout();
        self.fill_hidden(&mut weights, 0.0);
        let (mut ds, deltas) = (dp(), self.statistics.deltas());
        ds.for_each(|at, dp| {
            *dp = weights.get(at) * fma(*dp, dropout.factor(at), neg(deltas.get(at)));
        });
        weights.for_each(|at, weight| *weight *= dropout.factor(at));
        (weights, ds)
    }

    /// The score function runs while the tensor cores finish `dp`.
    #[inline(always)]
    fn through<F: ScoreFunction>(
        &self,
        products: Accumulator<N>,
        dp: impl FnOnce() -> Accumulator<N>,
    ) -> (Accumulator<N>, Accumulator<N>) {
        let function = self.modifiers().function::<F>(self.step.first_query);
        let mut scores = products.clone();
        scores.scale_rows([self.problem.scale; 2]);
        function.rescore(&mut scores);
        scores.pin();
        let weigh = || {
            let (mut weights, offsets) = (scores.clone(), self.statistics.offsets());
            function.hide(&mut weights);
            weights.for_each(|at, score| *score = exp2(fma(*score, LOG2_E, offsets.get(at))));
            weights.pin();
            self.fill_hidden(&mut weights, 0.0);
            weights
        };
        let early = F::IS_LINEAR.then(weigh);
        let (mut ds, deltas) = (dp(), self.statistics.deltas());
        ds.for_each(|at, dp| {
            *dp =
                (*dp - deltas.get(at)) * function.derivative(products.get(at), scores.get(at), at);
        });
        if !F::IS_LINEAR {
            ds.pin();
        }
        let weights = early.unwrap_or_else(weigh);
        ds.for_each(|at, ds| *ds *= weights.get(at));
        (weights, ds)
    }

    #[inline(always)]
    fn general<E: Half>(
        &self,
        mut scores: Accumulator<N>,
        dp: impl FnOnce() -> Accumulator<N>,
    ) -> (Accumulator<N>, Accumulator<N>) {
        let modifiers = self.modifiers();
        modifiers.scale_and_cap(&mut scores);

        let dropout = self.dropout();

        let mut ds = dp();
        dropout.apply(&mut ds);
        let deltas = self.statistics.deltas();
        ds.for_each(|at, dp| *dp -= deltas.get(at));
        // The slope of the cap follows from the capped score, so it must be taken before a bias is added.
        if self.problem.modifiers.softcap != 0.0 {
            let softcap = modifiers.function::<Softcap>(0);
            ds.for_each(|at, ds| *ds *= softcap.derivative(0.0, scores.get(at), at));
        }

        modifiers.add_and_mask::<E, N>(&mut scores, self.step.first_query);
        self.fill_hidden(&mut scores, f32::NEG_INFINITY);
        let (mut weights, offsets) = (scores, self.statistics.offsets());
        weights.for_each(|at, score| *score = exp(*score + offsets.get(at)));
        ds.for_each(|at, ds| *ds *= weights.get(at));
        dropout.apply(&mut weights);
        (weights, ds)
    }
}

/// A warp's 16 queries against block after block of keys, with plain scores.
pub struct QueryTile<'a> {
    problem: &'a Problem,
    visible: VisibleColumns,
    /// Each row's offset and Δ.
    statistics: Rows<[f32; 2]>,
}

impl<'a> QueryTile<'a> {
    /// The queries from `first_query` on, a multiple of 16.
    ///
    /// # Safety
    /// `statistics` must be the address of their strip's, if any of them exists.
    pub unsafe fn new(
        problem: &'a Problem,
        work: &QueryWork,
        first_query: u32,
        statistics: u64,
    ) -> Self {
        let rows = Place::rows();
        let seen = per_row(|row| work.keys_seen_by(&problem.window, first_query + rows[row]));
        // SAFETY: the caller vouches for the strip.
        let load = |row| unsafe { QueryStatistics::load(statistics, rows[row]) };
        let statistics = if first_query < work.queries.len { per_row(load) } else { [[0.0; 2]; 2] };
        Self { problem, visible: VisibleColumns::of_ranges(seen), statistics }
    }

    /// Goes from the `products` `Q Kᵀ` of the keys from `first_key` on, and from `dP`, to `dS`. It
    /// asks for `dp` as late as it can. The whole warp must call it.
    pub fn differentiate<E: Half, N: Extent>(
        &self,
        mut products: Accumulator<N>,
        first_key: u32,
        dp: impl FnOnce() -> Accumulator<N>,
    ) -> Operand<E, N> {
        exponentiate(self.problem, &mut products, |at| self.statistics[at.row][0]);
        self.visible.fill_others(&mut products, first_key, 0.0);
        score_gradients(&products, dp(), |at| self.statistics[at.row][1]).to_operand()
    }
}

/// `dS = P (dP - Δ)`.
pub fn score_gradients<N: Extent>(
    weights: &Accumulator<N>,
    mut dp: Accumulator<N>,
    delta: impl Fn(Place) -> f32,
) -> Accumulator<N> {
    dp.for_each(|at, dp| *dp = weights.get(at) * (*dp - delta(at)));
    dp
}

/// Replaces the products of plain scores by their weights.
fn exponentiate<N: Extent>(
    problem: &Problem,
    products: &mut Accumulator<N>,
    offset: impl Fn(Place) -> f32,
) {
    let rate = problem.scale * LOG2_E;
    products.for_each(|at, score| *score = exp2(fma(*score, rate, offset(at))));
    products.pin();
}
