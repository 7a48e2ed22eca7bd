//! The softcap.

use super::{Pair, ScoreFunction};
use crate::abi::Problem;
use crate::isa::math::{fma, neg, recip, tanh};

/// `cap * tanh(scaled / cap)`.
pub struct Softcap {
    cap: f32,
    inverse: f32,
}

impl ScoreFunction for Softcap {
    fn new(problem: &Problem, _: u32, _: u32) -> Self {
        Self { cap: problem.modifiers.softcap, inverse: recip(problem.modifiers.softcap) }
    }

    fn score(&self, scaled: f32, pair: Pair) -> f32 {
        self.cap * self.in_units(scaled, 1.0, pair)
    }

    fn derivative(&self, _: f32, score: f32, _: Pair) -> f32 {
        let tanh = score * self.inverse;
        fma(neg(tanh), tanh, 1.0)
    }

    fn unit(problem: &Problem) -> f32 {
        problem.modifiers.softcap
    }

    fn in_units(&self, product: f32, scale: f32, _: Pair) -> f32 {
        tanh(product * (scale * self.inverse))
    }
}
