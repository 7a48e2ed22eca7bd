//! The score function that `docs/score-functions.md` shows.

use super::{Pair, ScoreFunction};
use crate::abi::Problem;
use crate::isa::math::recip;

/// Bounds scores by a softsign. A query sees the keys within 16 places, and every fourth of the rest.
pub struct Example {
    bound: f32,
}

impl ScoreFunction for Example {
    fn new(_: &Problem, _sequence: u32, head: u32) -> Self {
        Self { bound: 2.0 + head as f32 }
    }

    fn score(&self, scaled: f32, _: Pair) -> f32 {
        self.bound * scaled * recip(self.bound + scaled.abs())
    }

    fn derivative(&self, _scaled: f32, score: f32, _: Pair) -> f32 {
        let room = 1.0 - score.abs() * recip(self.bound);
        room * room
    }

    fn is_visible(&self, pair: Pair) -> bool {
        (pair.distance.abs() <= 16.0) | ((pair.position - pair.key) % 4 == 0)
    }
}
