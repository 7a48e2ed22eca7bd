//! The gradient of each score, by recomputing its weight from the LSE.
//!
//! With weights `P`, the gradient of a score is `dS = P (dP - Δ)`, where `dP = dO Vᵀ`, and a
//! query's `Δ = dO · O` is the mean of its `dP` under its weights.
//!
//! Tiles here are transposed: rows are keys, and columns are queries. `Pᵀ` and `dSᵀ` can then go
//! from registers straight into the products `dV = Pᵀ dO` and `dK = dSᵀ Q`.

use core::f32::consts::LOG2_E;

use super::dropout::KeyDropout;
use super::mask::VisibleKeys;
use super::modifiers::RowModifiers;
use super::softmax::exp;
use super::{KeyWork, Statistics, Step};
use crate::abi::Problem;
use crate::isa::Half;
use crate::isa::math::{exp2, fma, recip};
use crate::tile::{Accumulator, Extent, Operand, Place, Rows, per_row};
use crate::variants::Scores;

/// What a thread keeps about its two keys while its warp goes through their queries.
pub struct KeyRows<'a> {
    problem: &'a Problem,
    scores: Scores,
    work: KeyWork,
    keys: Rows<u32>,
    visible: VisibleKeys,
    /// Experiment.
    pub pin: bool,
}

/// What one block of scores adds to the gradients of its keys and values.
pub struct ScoreGradients<E, N: Extent> {
    /// `Pᵀ`, after dropout.
    pub weights: Operand<E, N>,
    /// `dSᵀ`. The gradients of Q and K are left to be multiplied by the scale.
    pub ds: Operand<E, N>,
}

impl<'a> KeyRows<'a> {
    /// Starts on the 16 keys of `work` from `first_row` on.
    pub fn new(problem: &'a Problem, scores: Scores, work: &KeyWork, first_row: u32) -> Self {
        let keys = per_row(|row| work.first_key + first_row + Place::rows()[row]);
        let visible = VisibleKeys::transposed(&problem.window, work, keys);
        Self { problem, scores, work: *work, keys, visible, pin: true }
    }

    /// Goes from the `products` `K Qᵀ` of a step, and from its `dPᵀ = V dOᵀ`, to its gradients.
    /// It asks for `dp` as late as it can. The whole warp must call it.
    #[inline(always)]
    pub fn differentiate<E: Half, N: Extent>(
        &self,
        step: Step,
        statistics: Statistics<N>,
        products: Accumulator<N>,
        dp: impl FnOnce() -> Accumulator<N>,
    ) -> ScoreGradients<E, N> {
        let (weights, ds) = match self.scores {
            Scores::Plain => self.plain(step, statistics, products, dp),
            Scores::General => self.general::<E, N>(step, statistics, products, dp),
        };
        ScoreGradients { weights: weights.to_operand(), ds: ds.to_operand() }
    }

    #[inline(always)]
    fn plain<N: Extent>(
        &self,
        step: Step,
        statistics: Statistics<N>,
        mut weights: Accumulator<N>,
        dp: impl FnOnce() -> Accumulator<N>,
    ) -> (Accumulator<N>, Accumulator<N>) {
        let rate = self.problem.scale * LOG2_E;
        statistics.with_offsets(&mut weights, |_, score, offset| exp2(fma(score, rate, offset)));
        // Masking last puts a branch before the wait for `dp`, which ptxas would otherwise move
        // ahead of the exponentials.
        weights.pin();
        self.visible.fill_others(&mut weights, step.first_query, 0.0);
        let mut ds = dp();
        statistics.with_deltas(&mut ds, |at, dp, delta| weights.get(at) * (dp - delta));
        if self.pin {
            ds.pin();
        }
        (weights, ds)
    }

    #[inline(always)]
    fn general<E: Half, N: Extent>(
        &self,
        step: Step,
        statistics: Statistics<N>,
        mut scores: Accumulator<N>,
        dp: impl FnOnce() -> Accumulator<N>,
    ) -> (Accumulator<N>, Accumulator<N>) {
        let modifiers = RowModifiers::transposed(self.problem, &self.work, self.keys, step.head);
        modifiers.scale_and_cap(&mut scores);

        let dropout = KeyDropout::new(self.problem, self.work.sequence, step, self.keys[0]);

        let mut ds = dp();
        dropout.apply(&mut ds);
        statistics.with_deltas(&mut ds, |_, dp, delta| dp - delta);
        // The slope of the cap follows from the capped score, so it must be taken before a bias is added.
        let softcap = self.problem.modifiers.softcap;
        if softcap != 0.0 {
            let inverse = recip(softcap);
            ds.for_each(|at, ds| {
                let tanh = scores.get(at) * inverse;
                *ds *= fma(-tanh, tanh, 1.0);
            });
        }

        modifiers.add_and_mask::<E, N>(&mut scores, step.first_query);
        self.visible.hide_others(&mut scores, step.first_query);
        let mut weights = scores;
        statistics.with_offsets(&mut weights, |_, score, offset| exp(score + offset));
        ds.for_each(|at, ds| *ds *= weights.get(at));
        dropout.apply(&mut weights);
        ds.pin();
        (weights, ds)
    }
}
