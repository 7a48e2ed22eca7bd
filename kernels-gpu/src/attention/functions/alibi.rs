//! ALiBi.

use super::{Pair, ScoreFunction};
use crate::abi::Problem;
use crate::isa::global::Word;
use crate::isa::math::{abs, fma, neg, recip};

/// `scaled - slope * |distance|`.
pub struct Alibi {
    slope: f32,
}

impl ScoreFunction for Alibi {
    const FADES: bool = true;
    const IS_LINEAR: bool = true;

    fn new(problem: &Problem, sequence: u32, head: u32) -> Self {
        // SAFETY: the host checked that there is a slope for each sequence and head.
        Self { slope: unsafe { f32::load(problem.modifiers.slopes.at(sequence, 0, head)) } }
    }

    fn score(&self, scaled: f32, pair: Pair) -> f32 {
        fma(neg(self.slope), abs(pair.distance), scaled)
    }

    fn derivative(&self, _: f32, _: f32, _: Pair) -> f32 {
        1.0
    }

    fn unit(problem: &Problem) -> f32 {
        problem.scale
    }

    fn in_units(&self, product: f32, scale: f32, pair: Pair) -> f32 {
        Self { slope: self.slope * recip(scale) }.score(product, pair)
    }
}
