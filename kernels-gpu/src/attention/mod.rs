//! The parts of attention that do not depend on how tiles are loaded or multiplied.
//!
//! A kernel finds its [`Work`], and for each block of keys hands the products `Q Kᵀ` to
//! [`Attention::weigh`]. It multiplies the weights that this leaves by V, and ends with
//! [`Attention::finish`] and [`Epilogue::store`].
//!
//! A backward kernel finds its [`KeyWork`], and for each [`Step`] hands two products to
//! [`KeyRows::differentiate`].
//!
//! Everything here relies on the promise made at a kernel's launch: that the addresses in its
//! parameters are valid for the sizes in them.

mod dropout;
mod epilogue;
mod gradient;
mod key_work;
mod mask;
mod modifiers;
mod partial;
mod schedule;
mod sequence;
mod softmax;
mod statistics;
mod strips;

pub use epilogue::Epilogue;
pub use gradient::{KeyRows, ScoreGradients};
pub use key_work::{KeyWork, Step};
pub use partial::Partial;
pub use schedule::{Items, QueryRow, Work, sweep_number};
pub use sequence::Span;
pub use softmax::RowTotal;
pub use statistics::{QueryStatistics, Statistics};
pub use strips::StripAttention;

use crate::abi::Forward;
use crate::isa::Half;
use crate::tile::{Accumulator, Extent, Place, Rows, per_row};
use crate::variants::Scores;
use dropout::RowDropout;
use mask::VisibleKeys;
use modifiers::RowModifiers;
use softmax::OnlineSoftmax;

/// What a thread keeps about its two query rows while its warp goes through their keys.
/// The whole warp must call each function together.
pub struct Attention<'a> {
    params: &'a Forward,
    scores: Scores,
    visible: VisibleKeys,
    modifiers: RowModifiers<'a>,
    softmax: OnlineSoftmax,
    dropout: RowDropout<'a>,
}

impl<'a> Attention<'a> {
    /// Starts on the 16 rows of `work` from `first_row` on.
    pub fn new(params: &'a Forward, scores: Scores, work: &Work, first_row: u32) -> Self {
        let problem = &params.problem;
        let rows = query_rows(params, work, first_row);
        Self {
            params,
            scores,
            visible: VisibleKeys::new(&problem.window, work, rows),
            modifiers: RowModifiers::new(problem, work, rows),
            softmax: OnlineSoftmax::new(scores, problem.scale),
            dropout: RowDropout::new(problem, work, rows),
        }
    }

    /// Turns the products of the rows with the keys from `first_key` on into softmax weights.
    /// Returns the factor by which each row's output so far must shrink.
    pub fn weigh<E: Half, N: Extent>(
        &mut self,
        products: &mut Accumulator<N>,
        first_key: u32,
    ) -> Rows<f32> {
        if self.scores == Scores::General {
            self.modifiers.apply::<E, N>(products, first_key);
        }
        self.visible.hide_others(products, first_key);
        let shrink = self.softmax.absorb(products);
        if self.scores == Scores::General {
            self.dropout.apply(products, first_key);
        }
        shrink
    }

    /// Ends the softmax, and writes the LSE. `work` and `first_row` are those given to
    /// [`new`](Self::new).
    pub fn finish(self, work: &Work, first_row: u32) -> Epilogue<'a> {
        Epilogue::new(self.params, work, query_rows(self.params, work, first_row), self.softmax)
            .scaled(self.params.problem.modifiers.dropout.scale(self.scores))
    }
}

fn query_rows(params: &Forward, work: &Work, first_row: u32) -> Rows<QueryRow> {
    per_row(|row| work.row(&params.schedule, first_row + Place::rows()[row]))
}
