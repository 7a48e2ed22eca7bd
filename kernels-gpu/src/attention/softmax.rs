//! The online softmax: weights relative to a reference score, corrected whenever that changes.
//!
//! The usual reference is the row's largest score so far, which [`OnlineSoftmax::absorb`] keeps.
//! But any score of the row will do while no weight is far above 1, since the reference cancels when
//! the weights are normalised. [`OnlineSoftmax::guess`] therefore keeps the old one and skips the
//! search for a maximum, a quarter of the work; the weights' sum then shows if that was too bold.
//!
//! A key that dominates its row must become the reference all the same. Its weight then rounds to
//! 1, and no rounding error scales its value row.

use core::f32::consts::{LN_2, LOG2_E};

use super::functions::{ScoreFunction, with_function};
use crate::abi::Problem;
use crate::isa::math::{exp2, fma, log2, max, neg, recip};
use crate::isa::warp::warp_vote_any;
use crate::isa::wgmma::pin;
use crate::tile::{Accumulator, Extent, Rows, per_row, quad_reduce};
use crate::variants::Scores;

/// The running state of a thread's two rows. The whole warp must call each function together.
pub struct OnlineSoftmax {
    kind: Scores,
    /// What a score must be multiplied by to become a natural exponent.
    unit: f32,
    /// The score that has weight 1.
    reference: Rows<f32>,
    /// The [rate](Self::rate_for) that goes with it.
    rate: Rows<f32>,
    /// What is subtracted before exponentiating: a base-2 exponent, or a score if
    /// those are unbounded. Always finite, so that a hidden key's -∞ gives 0 and not NaN.
    offset: Rows<f32>,
    /// The sum of this thread's weights; its quad has the rest.
    sum: Rows<f32>,
}

impl OnlineSoftmax {
    /// The base-2 exponent from which neighbouring `f32` scores differ 16-fold in weight.
    const COARSE: f32 = (1 << 26) as f32;
    /// How far a natural exponent may pass the reference before a lazy update follows it.
    const SLACK: f32 = 5.0;
    /// The most that a thread's guessed weights in one row of a block may add up to unexamined.
    const LIMIT: f32 = 1023.0;
    /// The base-2 exponent of a weight that is sure to break that limit. From 11 on, the rounding of a
    /// dominant key's weight in bf16 would show in the gradients.
    const HEADROOM: f32 = 10.0;

    /// Starts with no scores.
    pub fn new(kind: Scores, problem: &Problem) -> Self {
        // A bias can make a score the lowest float, and a guess then gives it weight 1.
        let lowest = if kind.are_unbounded() { f32::MIN } else { f32::NEG_INFINITY };
        let unit = with_function!(kind, F => F::unit(problem), kind.unit(problem.scale));
        let (reference, offset) = ([lowest; 2], [f32::MIN; 2]);
        Self { kind, unit, reference, rate: [1.0; 2], offset, sum: [0.0; 2] }
    }

    /// Replaces scores by weights. Returns the factor by which each row's earlier weights shrink.
    pub fn absorb<N: Extent>(&mut self, scores: &mut Accumulator<N>) -> Rows<f32> {
        self.absorb_against(scores.row_max(self.reference), scores)
    }

    /// [`absorb`](Self::absorb), but a reference follows only a much larger score, so that most
    /// factors are exactly 1. Unlike a guess, this needs no second copy of the scores.
    pub fn absorb_lazily<N: Extent>(&mut self, scores: &mut Accumulator<N>) -> Rows<f32> {
        self.absorb_against(self.lazy_reference(scores.row_max(self.reference)), scores)
    }

    /// [`absorb_lazily`](Self::absorb_lazily) with the same results, for a warp whose chain of
    /// instructions is what counts. In most blocks one vote takes the place of the quads' maxima.
    pub fn absorb_by_vote<N: Extent>(&mut self, scores: &mut Accumulator<N>) -> Rows<f32> {
        let (own, mut shrink) = (scores.own_max(self.reference), [1.0; 2]);
        if warp_vote_any(self.is_passed(0, own[0]) | self.is_passed(1, own[1])) {
            shrink = self.refer_to(self.lazy_reference(per_row(|row| quad_reduce(own[row], max))));
        }
        self.add_weights(shrink, scores);
        shrink
    }

    fn lazy_reference(&self, largest: Rows<f32>) -> Rows<f32> {
        per_row(
            |row| {
                if self.is_passed(row, largest[row]) { largest[row] } else { self.reference[row] }
            },
        )
    }

    fn is_passed(&self, row: usize, score: f32) -> bool {
        (score - self.reference[row]) * self.unit > Self::SLACK
    }

    /// The weights of `scores` if the reference stays, and this thread's sums of them.
    pub fn guess<N: Extent>(&self, scores: &Accumulator<N>) -> (Accumulator<N>, Rows<f32>) {
        let mut weights = scores.clone();
        let sums = self.exponentiate(&mut weights);
        (weights, sums)
    }

    /// Whether a [`guess`](Self::guess) with these `sums` may have a weight that is too large.
    pub fn is_too_bold(sums: Rows<f32>) -> bool {
        (sums[0] > Self::LIMIT) | (sums[1] > Self::LIMIT)
    }

    /// Moves the reference of each row in which a guess would give one of `scores` too large a
    /// weight. Returns the factor by which each row's earlier weights shrink.
    ///
    /// It changes nothing in a row whose guess is not too bold. So no result depends on whether
    /// the warp calls it, nor on the row's neighbours.
    pub fn make_room<N: Extent>(&mut self, scores: &Accumulator<N>) -> Rows<f32> {
        let own = scores.own_max(self.reference);
        let is_passed = |row, score| self.exponent(row, score) > Self::HEADROOM;
        // General scores leave no registers for this shortcut.
        if self.kind != Scores::General
            && !warp_vote_any(is_passed(0, own[0]) | is_passed(1, own[1]))
        {
            return [1.0; 2];
        }
        let reference = per_row(|row| {
            let largest = quad_reduce(own[row], max);
            if is_passed(row, largest) { largest } else { self.reference[row] }
        });
        let shrink = self.refer_to(reference);
        self.sum = per_row(|row| self.sum[row] * shrink[row]);
        shrink
    }

    /// Counts in the guessed weights that have these `sums`.
    pub fn accept(&mut self, sums: Rows<f32>) {
        self.sum = per_row(|row| self.sum[row] + sums[row]);
    }

    /// The state, for [`merge`](Self::merge) in another thread.
    pub fn notes(&self) -> [f32; 4] {
        [self.reference[0], self.reference[1], self.sum[0], self.sum[1]]
    }

    /// Takes in the `notes` on other keys of the same rows. Returns the factors by which the own
    /// weights and the others shrink.
    pub fn merge(&mut self, notes: [f32; 4]) -> (Rows<f32>, Rows<f32>) {
        let mut other = Self { sum: [notes[2], notes[3]], ..*self };
        other.refer_to([notes[0], notes[1]]);
        let reference = per_row(|row| max(self.reference[row], other.reference[row]));
        let (own, others) = (self.refer_to(reference), other.refer_to(reference));
        self.sum = per_row(|row| self.sum[row] * own[row] + other.sum[row] * others[row]);
        (own, others)
    }

    /// Changes the reference. Returns the factor by which that shrinks each row's weights.
    fn refer_to(&mut self, reference: Rows<f32>) -> Rows<f32> {
        let earlier = self.offset;
        self.reference = reference;
        self.rate = per_row(|row| self.rate_for(reference[row]));
        self.offset = per_row(|row| match self.kind.are_unbounded() {
            false => max(reference[row] * self.rate[row], f32::MIN),
            true => reference[row],
        });
        per_row(|row| match self.kind.are_unbounded() {
            false => exp2(earlier[row] - self.offset[row]),
            true => exp(earlier[row] - self.offset[row]),
        })
    }

    /// Returns the factors by which earlier weights shrink.
    fn absorb_against<N: Extent>(
        &mut self,
        reference: Rows<f32>,
        scores: &mut Accumulator<N>,
    ) -> Rows<f32> {
        let shrink = self.refer_to(reference);
        self.add_weights(shrink, scores);
        shrink
    }

    /// Replaces scores by weights, and adds them to the earlier ones.
    fn add_weights<N: Extent>(&mut self, shrink: Rows<f32>, scores: &mut Accumulator<N>) {
        let sums = self.exponentiate(scores);
        self.sum = per_row(|row| fma(self.sum[row], shrink[row], sums[row]));
        // Left free, the compiler puts the additions off, and keeps all the weights in registers.
        self.sum.iter_mut().for_each(pin);
    }

    /// Replaces scores by weights, and returns this thread's sums of them.
    fn exponentiate<N: Extent>(&self, scores: &mut Accumulator<N>) -> Rows<f32> {
        scores.for_each(|at, score| *score = exp2(self.exponent(at.row, *score)));
        scores.own_sums(Accumulator::<N>::OCTETS)
    }

    /// The base-2 exponent of the weight of a `score` in this `row`.
    fn exponent(&self, row: usize, score: f32) -> f32 {
        match self.kind.are_unbounded() {
            // One multiply-add. The offset is rounded, but alike for all of a row's weights.
            false => fma(score, self.rate[row], neg(self.offset[row])),
            // A bias can take scores to the end of the range, where only differences scale.
            true => (score - self.offset[row]) * LOG2_E,
        }
    }

    /// What turns a bounded score into a base-2 exponent, in a row with this `reference`.
    ///
    /// From [`COARSE`](Self::COARSE) on, the rounding of the offset alone could overflow a weight.
    /// The rate is then raised to a power of two, which makes the offset exact, and changes a
    /// weight by less than the rounding of its score already has.
    fn rate_for(&self, reference: f32) -> f32 {
        let rate = self.unit * LOG2_E;
        let power_of_two = f32::from_bits((rate.to_bits() + 0x007f_ffff) & 0x7f80_0000);
        if (reference * rate).abs() < Self::COARSE { rate } else { power_of_two }
    }

    /// For each row, the factor that normalises its weights, and what they add up to.
    pub fn finish(self) -> Rows<(f32, RowTotal)> {
        per_row(|row| {
            let (reference, sum) = (self.reference[row], quad_reduce(self.sum[row], |a, b| a + b));
            // With the rate found anew, a kernel that never guesses need not keep it.
            let rounding = match self.kind.are_unbounded() {
                false => fma(reference, self.rate_for(reference), -self.offset[row]),
                true => 0.0,
            };
            // The floor and the 1 are for a row that saw no key, whose zeros must not become NaN.
            let sum_of_total = sum * exp2(-max(rounding, -64.0));
            // The kernel that combines split keys knows no function's unit.
            let (reference, unit) = match with_function!(self.kind, _F => true, false) {
                true => (reference * self.unit, 1.0),
                false => (reference, self.unit),
            };
            let total = RowTotal { reference, sum: sum_of_total, unit };
            (recip(if sum == 0.0 { 1.0 } else { sum }), total)
        })
    }
}

/// How often a warp has lately met scores that a guess gets wrong. Peaked scores do that in many
/// blocks, and it is then cheaper to search first than to weigh twice.
pub struct Caution {
    may_search: bool,
    level: i32,
}

impl Caution {
    /// Searching pays from one miss in this many blocks on. Each miss adds as much, and each block takes off 1.
    const MISS: i32 = 24;
    const MOST: i32 = 3 * Self::MISS;

    /// With no miss yet. Unless it `may_search`, it stays so, and costs nothing.
    pub fn new(may_search: bool) -> Self {
        Self { may_search, level: 0 }
    }

    /// Whether to search the next block first. A lone miss is not enough.
    pub(super) fn is_due(&self) -> bool {
        self.may_search && self.level > Self::MISS
    }

    pub(super) fn count_block(&mut self) {
        self.level = self.level.wrapping_sub(1);
    }

    pub(super) fn count_miss(&mut self) {
        self.level = self.level.clamp(0, Self::MOST - Self::MISS) + Self::MISS;
    }
}

/// A row's softmax denominator, `sum * exp(reference * unit)`. Unlike an LSE, this form keeps its
/// precision however large the scores are.
#[derive(Clone, Copy)]
pub struct RowTotal {
    /// About one of the largest scores; no larger than any float if the row sees no key.
    pub reference: f32,
    /// The sum of `exp((score - reference) * unit)`; 0 if the row sees no key.
    pub sum: f32,
    /// What a score must be multiplied by to become a natural exponent.
    pub unit: f32,
}

impl RowTotal {
    /// The share of the row's weight that its keys keep beside a `sink` logit, and its LSE.
    pub fn share_and_lse(self, sink: Option<f32>) -> (f32, f32) {
        let lse = fma(self.reference, self.unit, ln(self.sum));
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
