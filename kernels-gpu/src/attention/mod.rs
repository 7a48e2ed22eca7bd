//! The parts of attention that do not depend on how tiles are loaded or multiplied.
//!
//! A kernel finds its [`Work`], and for each block of keys hands the products `Q Kᵀ` to
//! [`Attention::weigh`], or after the first block to the faster [`Attention::guess`]. It multiplies
//! the weights by V, and ends with [`Attention::finish`] and [`Epilogue::store`].
//!
//! Everything here relies on the promise made at a kernel's launch: that the addresses in its
//! parameters are valid for the sizes in them.

mod bias;
mod bias_gradient;
mod block_mask;
mod chosen;
mod decode;
mod descales;
mod dropout;
mod epilogue;
mod fp8;
pub mod functions;
mod gradient;
mod item;
mod key_blocks;
mod key_work;
mod listed_steps;
mod mask;
mod modifiers;
mod partial;
mod query_work;
mod run;
mod schedule;
mod sequence;
mod shares;
mod softmax;
mod statistics;
mod strips;
mod tree;

pub use bias::BiasAhead;
pub use bias_gradient::{BiasTerm, BiasTile};
pub use block_mask::Columns;
pub use chosen::ChosenKeys;
pub use decode::{DecodeAttention, DecodeWork};
pub use descales::Descale;
pub use epilogue::Epilogue;
pub use fp8::{Fp8Attention, Searched, Weighing};
pub use gradient::{QueryTile, ScoreGradients, ScoreTile, score_gradients};
pub use item::{Item, Items};
pub use key_blocks::KeyBlocks;
pub use key_work::{KeyWork, Slot, Step};
pub use listed_steps::Note;
pub use partial::Partial;
pub use query_work::QueryWork;
pub use run::Run;
pub use schedule::{QueryRow, Work, sweep_number};
pub use sequence::Span;
pub use softmax::{Caution, RowTotal};
pub use statistics::{QueryStatistics, Statistics};
pub use strips::StripAttention;

use crate::abi::{Forward, Schedule};
use crate::isa::Half;
use crate::isa::math::fma;
use crate::isa::warp::warp_vote_any;
use crate::tile::{Accumulator, Empty, Extent, Full, Handover, Operand, Place, Rows, per_row};
use crate::variants::Scores;
use dropout::RowDropout;
use epilogue::Destination;
use functions::{ScoreFunction, with_function};
use mask::VisibleColumns;
use modifiers::RowModifiers;
use softmax::OnlineSoftmax;

/// What a thread keeps about its two query rows while its warp goes through their keys.
/// The whole warp must call each function together.
pub struct Attention<'a> {
    params: &'a Forward,
    scores: Scores,
    /// Whether the products arrive as scores, through a [`BiasAhead`].
    is_scored: bool,
    visible: VisibleColumns,
    queries: Rows<u32>,
    modifiers: RowModifiers<'a>,
    softmax: OnlineSoftmax,
    /// What the latest search has shrunk earlier weights by. Set in some blocks only and kept in
    /// the [`Guess`], it would hold its registers between tiles too.
    shrink: Rows<f32>,
    dropout: RowDropout<'a>,
    /// Where the rows go, if that was [found ahead](Self::plan_ahead).
    destination: Option<Destination>,
}

impl<'a> Attention<'a> {
    /// Starts on the 16 rows of `work` from `first_row` on.
    pub fn new(params: &'a Forward, scores: Scores, work: &Work, first_row: u32) -> Self {
        let problem = &params.problem;
        let rows = query_rows(&params.schedule, work, first_row);
        Self {
            params,
            scores,
            is_scored: false,
            visible: VisibleColumns::new(&problem.window, work, rows),
            queries: per_row(|row| rows[row].query),
            modifiers: RowModifiers::new(problem, work, rows),
            softmax: OnlineSoftmax::new(scores, problem),
            shrink: [1.0; 2],
            dropout: RowDropout::new(problem, work, rows),
            destination: None,
        }
    }

    /// Turns the products of the rows with a block of `keys` into softmax weights.
    /// Returns the factor by which each row's output so far must shrink.
    pub fn weigh<E: Half, N: Extent>(
        &mut self,
        products: &mut Accumulator<N>,
        keys: impl Into<Columns>,
    ) -> Rows<f32> {
        let keys @ Columns { first: first_key, .. } = keys.into();
        self.score::<E, N>(products, keys);
        let shrink = self.softmax.absorb(products);
        self.drop_out(products, first_key);
        shrink
    }

    /// The first half of a faster [`weigh`](Self::weigh), for any block but a row's first. It needs
    /// no output, so it can run while that is still being computed.
    pub fn guess<E: Half, N: Extent>(
        &mut self,
        mut products: Accumulator<N>,
        keys: impl Into<Columns>,
        caution: &Caution,
    ) -> Guess<N> {
        let keys @ Columns { first: first_key, .. } = keys.into();
        self.score::<E, N>(&mut products, keys);
        let is_searched = caution.is_due();
        if is_searched {
            self.shrink = self.softmax.make_room(&products);
        }
        let (weights, sums) = self.softmax.guess(&products);
        Guess { scores: products, weights, sums, is_searched, first_key }
    }

    /// The second half: returns the weights, having shrunk `out` in the rare case that it must.
    pub fn confirm<E: Half, N: Extent, D: Extent>(
        &mut self,
        guess: Guess<N>,
        out: &mut Accumulator<D>,
        caution: &mut Caution,
    ) -> Operand<E, N> {
        let Guess { scores, mut weights, mut sums, is_searched, first_key } = guess;
        self.drop_out(&mut weights, first_key);
        let mut rounded = weights.to_operand();
        // Rounded only after the branch, the weights would need twice the registers until then.
        rounded.pin();
        let is_too_bold = OnlineSoftmax::is_too_bold(sums);
        if warp_vote_any(is_too_bold | is_searched) {
            if !is_searched {
                self.shrink = self.softmax.make_room(&scores);
                (weights, sums) = self.softmax.guess(&scores);
                if self.scores.may_drop() {
                    // In its short form, which shares no registers with the first time.
                    self.dropout.apply(Scores::General, &mut weights, first_key);
                }
                rounded = weights.to_operand();
            }
            if warp_vote_any(is_too_bold | (self.shrink[0] * self.shrink[1] != 1.0)) {
                caution.count_miss();
                out.scale_rows(self.shrink);
            }
        }
        caution.count_block();
        self.softmax.accept(sums);
        rounded
    }

    /// Hands the rows' state and their `out` to the warp that has their other keys.
    pub fn hand_over<D: Extent>(self, out: &Accumulator<D>, to: Empty<Handover<D>>) {
        to.send(self.softmax.notes(), out);
    }

    /// Adds what another warp has [handed over](Self::hand_over) to the rows' state. Returns the
    /// function that adds it to their output.
    pub fn take_over<D: Extent>(
        &mut self,
        from: Full<Handover<D>>,
    ) -> impl FnOnce(Accumulator<D>) -> Accumulator<D> + use<D> {
        let (notes, mut other) = from.take();
        let (own, others) = self.softmax.merge(notes);
        other.scale_rows(others);
        move |mut out| {
            out.for_each(|at, value| *value = fma(*value, own[at.row], other.get(at)));
            out
        }
    }

    fn score<E: Half, N: Extent>(&self, products: &mut Accumulator<N>, keys: Columns) {
        let (first_key, lists) = (keys.first, &self.params.problem.block_mask.by_queries);
        // With no branch after it, a function runs in the gaps between the exponentials.
        let hides_first = with_function!(self.scores, F => F::IS_LINEAR, false);
        if !hides_first && !self.is_scored {
            self.modifiers.score::<E, N>(self.scores, products, first_key);
        }
        lists.fill_hidden(products, || self.queries, keys, f32::NEG_INFINITY);
        self.visible.hide_others(products, first_key);
        if hides_first {
            self.modifiers.score::<E, N>(self.scores, products, first_key);
        }
    }

    fn drop_out<N: Extent>(&self, weights: &mut Accumulator<N>, first_key: u32) {
        self.dropout.apply(self.scores, weights, first_key);
    }

    /// Finds now which keys the rows see, and where their output goes, for a warp that has no time
    /// later. `work` and `first_row` are those given to [`new`](Self::new).
    pub fn plan_ahead(&mut self, work: &Work, first_row: u32) {
        let rows = query_rows(&self.params.schedule, work, first_row);
        self.visible = self.visible.settled();
        self.destination = Some(Destination::settled(self.params, work, rows));
    }

    /// Ends the softmax, and writes the LSE. `work` and `first_row` are as above.
    pub fn finish(self, work: &Work, first_row: u32) -> Epilogue<'a> {
        let Self { params, softmax, destination, .. } = self;
        let epilogue = match destination {
            Some(destination) if destination.is_bare => {
                let totals = softmax.finish();
                Epilogue::bare(params, destination, per_row(|row| totals[row].0))
            }
            _ => {
                let rows = query_rows(&params.schedule, work, first_row);
                Epilogue::new(params, work, rows, || softmax.finish()).with_addresses(destination)
            }
        };
        epilogue.scaled(params.problem.modifiers.dropout.scale(self.scores))
    }
}

/// A block's scores, and weights for them that are very likely right.
#[must_use]
pub struct Guess<N: Extent> {
    scores: Accumulator<N>,
    weights: Accumulator<N>,
    sums: Rows<f32>,
    /// Whether room was made for the weights first, so that they are certain.
    is_searched: bool,
    first_key: u32,
}

impl<N: Extent> Guess<N> {
    /// A number that is known once the weights of the first `keys`, a multiple of 8, are.
    pub fn sum_of_first(&self, keys: u32) -> f32 {
        let [upper, lower] = self.weights.own_sums(keys as usize / 8);
        upper + lower
    }
}

fn query_rows(schedule: &Schedule, work: &Work, first_row: u32) -> Rows<QueryRow> {
    per_row(|row| work.row(schedule, first_row + Place::rows()[row]))
}
