//! The online softmax: weights against the largest score so far, corrected as that grows.

use core::f32::consts::{LN_2, LOG2_E};

use crate::isa::math::{exp2, fma, log2, max, recip};
use crate::isa::wgmma::pin;
use crate::tile::{Accumulator, Extent, Rows, per_row, quad_reduce};
use crate::variants::Scores;

/// The running state of a thread's two rows. The whole warp must call each function together.
pub struct OnlineSoftmax {
    kind: Scores,
    /// What a score must be multiplied by to become a natural exponent.
    unit: f32,
    /// The largest score so far.
    largest: Rows<f32>,
    /// What was last subtracted before exponentiating: in base-2 exponents for plain scores, and
    /// in scores for general ones. Always finite, so that a hidden key's -∞ gives 0 and not NaN.
    offset: Rows<f32>,
    /// The sum of this thread's weights; its quad has the rest.
    sum: Rows<f32>,
}

impl OnlineSoftmax {
    /// The base-2 exponent from which neighbouring `f32` scores differ 16-fold in weight.
    const COARSE: f32 = (1 << 26) as f32;

    pub fn new(kind: Scores, scale: f32) -> Self {
        let unit = if kind == Scores::Plain { scale } else { 1.0 };
        Self { kind, unit, largest: [f32::NEG_INFINITY; 2], offset: [f32::MIN; 2], sum: [0.0; 2] }
    }

    /// Replaces scores by weights. Returns the factor by which each row's earlier weights shrink.
    pub fn absorb<N: Extent>(&mut self, scores: &mut Accumulator<N>) -> Rows<f32> {
        let earlier = self.offset;
        self.largest = scores.row_max(self.largest);
        let shrink = match self.kind {
            // One multiply-add a score. The offset is rounded, but by the same amount for all the
            // weights of a row, so that cancels when they are normalised.
            Scores::Plain => {
                let rate = per_row(|row| self.rate(self.largest[row]));
                self.offset = per_row(|row| max(self.largest[row] * rate[row], f32::MIN));
                scores.for_each(|at, score| {
                    *score = exp2(fma(*score, rate[at.row], -self.offset[at.row]))
                });
                per_row(|row| exp2(earlier[row] - self.offset[row]))
            }
            // A bias can take scores to the end of the range, where only differences can be scaled.
            Scores::General => {
                self.offset = per_row(|row| max(self.largest[row], f32::MIN));
                scores.for_each(|at, score| *score = exp(*score - self.offset[at.row]));
                per_row(|row| exp(earlier[row] - self.offset[row]))
            }
        };
        scores.for_each(|at, weight| {
            let sum = &mut self.sum[at.row];
            *sum = if at.index == 0 { fma(*sum, shrink[at.row], *weight) } else { *sum + *weight };
        });
        // Left free, the compiler puts the additions off, and keeps all the weights in registers.
        self.sum.iter_mut().for_each(pin);
        shrink
    }

    /// What turns a plain score into a base-2 exponent, in a row with this `largest` score.
    ///
    /// From [`COARSE`](Self::COARSE) on, the rounding of the offset alone could overflow a weight.
    /// The rate is then raised to a power of two, which makes the offset exact, and changes a
    /// weight by less than the rounding of its score already has.
    fn rate(&self, largest: f32) -> f32 {
        let rate = self.unit * LOG2_E;
        let power_of_two = f32::from_bits((rate.to_bits() + 0x007f_ffff) & 0x7f80_0000);
        if (largest * rate).abs() < Self::COARSE { rate } else { power_of_two }
    }

    /// For each row, the factor that normalises its weights, and what they add up to.
    pub fn finish(self) -> Rows<(f32, RowTotal)> {
        per_row(|row| {
            let (largest, sum) = (self.largest[row], quad_reduce(self.sum[row], |a, b| a + b));
            let rounding = match self.kind {
                Scores::Plain => fma(largest, self.rate(largest), -self.offset[row]),
                Scores::General => 0.0,
            };
            // The floors matter only to a row that saw no key, and keep its zeros from becoming NaN.
            let total =
                RowTotal { largest, sum: sum * exp2(-max(rounding, -64.0)), unit: self.unit };
            (recip(max(sum, f32::MIN_POSITIVE)), total)
        })
    }
}

/// A row's softmax denominator, `sum * exp(largest * unit)`. Unlike an LSE, this form keeps its
/// precision however large the scores are.
#[derive(Clone, Copy)]
pub struct RowTotal {
    /// The largest score; -∞ if the row sees no key.
    pub largest: f32,
    /// The sum of `exp((score - largest) * unit)`; 0 if the row sees no key.
    pub sum: f32,
    /// What a score must be multiplied by to become a natural exponent.
    pub unit: f32,
}

impl RowTotal {
    /// The share of the row's weight that its keys keep beside a `sink` logit, and its LSE.
    pub fn share_and_lse(self, sink: Option<f32>) -> (f32, f32) {
        let lse = fma(self.largest, self.unit, ln(self.sum));
        match sink {
            Some(sink) if sink != f32::NEG_INFINITY => {
                let top = max(lse, sink);
                let (keys, sink) = (exp(lse - top), exp(sink - top));
                (keys * recip(keys + sink), top + ln(keys + sink))
            }
            _ => (1.0, lse),
        }
    }
}

pub(super) fn exp(x: f32) -> f32 {
    exp2(x * LOG2_E)
}

fn ln(x: f32) -> f32 {
    log2(x) * LN_2
}
