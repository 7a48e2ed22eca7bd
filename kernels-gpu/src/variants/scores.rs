//! What a kernel's inner loop does to a score.

use core::ops::RangeInclusive;

use super::{Kernel, Variant};

configuration! {
    /// What the inner loop can do to a score, besides masking it by its position.
    pub enum Scores {
        /// Multiply by a scale within [`Scores::PLAIN_SCALES`].
        Plain,
        /// Multiply by any scale, and apply all [`Modifiers`](crate::abi::Modifiers) that are given.
        General,
        /// As `Plain`, and then drop weights.
        Dropout,
        /// As `Plain`, and then add a bias.
        Bias,
        /// The score function of a softcap.
        Softcap,
        /// The score function of ALiBi.
        Alibi,
        /// The score function in `docs/score-functions.md`. No shipped kernel has it.
        Example,
    }
}

impl Scores {
    /// The scales that plain scores can take. They are scaled after the row maximum is found,
    /// which needs a positive factor that neither vanishes nor overflows.
    pub const PLAIN_SCALES: RangeInclusive<f32> = 1e-18..=1e4;

    /// The word for them, in the name of a kernel.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::General => "general",
            Self::Dropout => "dropout",
            Self::Bias => "bias",
            Self::Softcap => "softcap",
            Self::Alibi => "alibi",
            Self::Example => "example",
        }
    }

    /// Whether no option stands for them, so that a call gets them only by naming their kernel.
    pub const fn is_custom(self) -> bool {
        !matches!(
            self,
            Self::Plain | Self::General | Self::Dropout | Self::Bias | Self::Softcap | Self::Alibi
        )
    }

    /// Whether a kernel with them can run a call that needs `wanted`.
    pub fn serve(self, wanted: Self) -> bool {
        self == wanted || (self == Self::General && !wanted.is_custom())
    }

    /// What a row's reference score must be multiplied by, in a call with this `scale`.
    pub const fn unit(self, scale: f32) -> f32 {
        if matches!(self, Self::Plain | Self::Dropout) { scale } else { 1.0 }
    }

    /// Whether they can be any float, as with a bias. Only their differences may then be scaled.
    pub const fn are_unbounded(self) -> bool {
        matches!(self, Self::General | Self::Bias)
    }

    /// Whether their weights go through dropout, if the call has any.
    pub const fn may_drop(self) -> bool {
        matches!(self, Self::General | Self::Dropout)
    }

    /// For [`write_flags`](super::write_flags).
    pub(super) fn flag(self) -> (bool, &'static str) {
        (self != Self::Plain, self.name())
    }
}

impl Variant {
    /// Its scores, if they are [custom](Scores::is_custom).
    pub fn custom_scores(&self) -> Option<Scores> {
        let scores = match self.kernel {
            Kernel::Hopper(config) => config.scores,
            Kernel::Ampere(config) => config.scores,
            Kernel::HopperBackward(tile) => tile.0.scores,
            Kernel::AmpereBackward(tile) => tile.0.scores,
            _ => Scores::Plain,
        };
        scores.is_custom().then_some(scores)
    }
}
