//! Score functions: what becomes of each score before the softmax. One type serves both passes, in
//! every family.

mod alibi;
mod example;
mod softcap;
mod tile;

pub use alibi::Alibi;
pub use example::Example;
pub use softcap::Softcap;
pub(super) use tile::TileFunction;

use crate::abi::Problem;

/// Which query and key a score belongs to. What a function does not read is not computed.
#[derive(Clone, Copy)]
pub struct Pair {
    /// Where the query stands among the keys.
    pub position: i32,
    /// The key, counted within its sequence.
    pub key: i32,
    /// `position - key`, at the cost of one addition.
    pub distance: f32,
}

/// A function of each scaled product `scale * q·k`. It is also called for pairs that are hidden or
/// do not exist. Its results for those are not used, unless it [is linear](Self::IS_LINEAR).
pub trait ScoreFunction {
    /// Whether scores tend to fall with the distance. The keys then come from the diagonal outwards,
    /// so that the first block has a reference score that will last.
    const FADES: bool = false;
    /// Whether the derivative is positive and the same for any score, so that -∞ stays -∞. Masks can
    /// then come first, and the backward pass has the registers to find the weights sooner.
    const IS_LINEAR: bool = false;

    /// The function for one head of one sequence. This runs for each block of scores.
    fn new(problem: &Problem, sequence: u32, head: u32) -> Self;

    /// What `scaled` becomes. It must be finite, and below 1e38 in size.
    fn score(&self, scaled: f32, pair: Pair) -> f32;

    /// The derivative of that `score` by `scaled`. Using `scaled` takes more registers.
    fn derivative(&self, scaled: f32, score: f32, pair: Pair) -> f32;

    /// Whether the query sees the key, unless a window hides it.
    fn is_visible(&self, _: Pair) -> bool {
        true
    }

    /// A positive factor that [`in_units`](Self::in_units) leaves to the softmax, where it is free.
    fn unit(_: &Problem) -> f32 {
        1.0
    }

    /// The [score](Self::score) of `scale * product`, divided by the [unit](Self::unit).
    fn in_units(&self, product: f32, scale: f32, pair: Pair) -> f32 {
        self.score(product * scale, pair)
    }
}

/// Evaluates `$body` with `$F` as the function that `$scores` stand for, or else `$otherwise`.
macro_rules! with_function {
    ($scores:expr, $F:ident => $body:expr, $otherwise:expr) => {
        with_function!(@of [Softcap, Alibi, Example] $scores, $F => $body, $otherwise)
    };
    (@of [$($name:ident),*] $scores:expr, $F:ident => $body:expr, $otherwise:expr) => {
        match $scores {
            $(Scores::$name => {
                type $F = $crate::attention::functions::$name;
                $body
            })*
            Scores::Plain | Scores::General | Scores::Dropout | Scores::Bias => $otherwise,
        }
    };
}
pub(super) use with_function;
