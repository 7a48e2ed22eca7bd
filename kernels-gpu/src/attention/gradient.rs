//! The gradient of each score, by recomputing its weight from the LSE.
//!
//! With weights `P`, the gradient of a score is `dS = P (dP - Δ)`, where `dP = dO Vᵀ`, and a
//! query's `Δ = dO · O` is the mean of its `dP` under its weights. The LSE's derivative by a
//! score is `P` too, so a gradient of the LSE is simply taken off `Δ`.
//!
//! Tiles here are transposed: rows are keys, and columns are queries. `Pᵀ` and `dSᵀ` can then go
//! from registers straight into the products `dV = Pᵀ dO` and `dK = dSᵀ Q`.

use core::f32::consts::LOG2_E;

use super::dropout::KeyDropout;
use super::mask::VisibleColumns;
use super::modifiers::RowModifiers;
use super::softmax::exp;
use super::statistics::PerColumn;
use super::{KeyWork, Statistics, Step};
use crate::abi::Problem;
use crate::isa::Half;
use crate::isa::math::{exp2, fma, recip};
use crate::tile::{Accumulator, Extent, Operand, Place, Rows, per_row};
use crate::variants::Scores;

/// A warp's 16 keys against `N` queries of one head.
pub struct ScoreTile<'a, N: Extent> {
    problem: &'a Problem,
    work: KeyWork,
    /// The step, from the tile's first query on.
    step: Step,
    first_key: u32,
    statistics: Statistics<N>,
    /// Those of plain scores. General ones have no registers to load them early.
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
            work,
            first_key: work.first_key + key_row,
            step: Step { first_query: step.first_query + query_row, ..step },
            statistics,
            offsets: (scores == Scores::Plain).then(|| statistics.offsets()),
        }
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
            None => self.general::<E>(products, dp),
        };
        ds.pin();
        ScoreGradients { weights: weights.to_operand(), ds: ds.to_operand() }
    }

    fn keys(&self) -> Rows<u32> {
        per_row(|row| self.first_key + Place::rows()[row])
    }

    fn visible(&self) -> VisibleColumns {
        VisibleColumns::transposed(&self.problem.window, &self.work, self.keys())
    }

    #[inline(always)]
    fn plain(
        &self,
        offsets: &PerColumn<N>,
        mut weights: Accumulator<N>,
        dp: impl FnOnce() -> Accumulator<N>,
    ) -> (Accumulator<N>, Accumulator<N>) {
        let rate = self.problem.scale * LOG2_E;
        weights.for_each(|at, score| *score = exp2(fma(*score, rate, offsets.get(at))));
        weights.pin();
        let deltas = self.statistics.deltas();
        // Masking last puts a branch before the wait for `dp`, which ptxas would otherwise move
        // ahead of the exponentials.
        self.visible().fill_others(&mut weights, self.step.first_query, 0.0);
        let mut ds = dp();
        ds.for_each(|at, dp| *dp = weights.get(at) * (*dp - deltas.get(at)));
        (weights, ds)
    }

    #[inline(always)]
    fn general<E: Half>(
        &self,
        mut scores: Accumulator<N>,
        dp: impl FnOnce() -> Accumulator<N>,
    ) -> (Accumulator<N>, Accumulator<N>) {
        let modifiers =
            RowModifiers::transposed(self.problem, &self.work, self.keys(), self.step.head);
        modifiers.scale_and_cap(&mut scores);

        let dropout = KeyDropout::new(self.problem, self.work.sequence, self.step, self.first_key);

        let mut ds = dp();
        dropout.apply(&mut ds);
        let deltas = self.statistics.deltas();
        ds.for_each(|at, dp| *dp -= deltas.get(at));
        // The slope of the cap follows from the capped score, so it must be taken before a bias is added.
        let softcap = self.problem.modifiers.softcap;
        if softcap != 0.0 {
            let inverse = recip(softcap);
            ds.for_each(|at, ds| {
                let tanh = scores.get(at) * inverse;
                *ds *= fma(-tanh, tanh, 1.0);
            });
        }

        modifiers.add_and_mask::<E, N>(&mut scores, self.step.first_query);
        self.visible().hide_others(&mut scores, self.step.first_query);
        let (mut weights, offsets) = (scores, self.statistics.offsets());
        weights.for_each(|at, score| *score = exp(*score + offsets.get(at)));
        ds.for_each(|at, ds| *ds *= weights.get(at));
        dropout.apply(&mut weights);
        (weights, ds)
    }
}
