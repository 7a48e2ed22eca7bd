//! What each warp computes. Scores, weights and output never leave its registers.

use super::{Config, KTile, QTile, VTile};
use crate::abi::Forward;
use crate::attention::{StripAttention, Work};
use crate::isa::warp::warp_vote_any;
use crate::tile::{
    Accumulator, Operand, SharedStrip, add_product, add_product_transposed, unrolled, warp_index,
};

type Scores<C> = Accumulator<<C as Config>::Keys>;
type Weights<C> = Operand<<C as Config>::Element, <C as Config>::Keys>;

/// A warp's part of the tile: `STRIPS` times 16 rows. The whole warp must call each function.
pub struct WarpRows<'a, C: Config, const STRIPS: usize> {
    queries: [SharedStrip<C::Element, C::Queries, C::DimQk>; STRIPS],
    /// A copy of the queries, if the configuration keeps one.
    query_registers: Option<[Operand<C::Element, C::DimQk>; STRIPS]>,
    attention: StripAttention<'a, STRIPS>,
    out: [Accumulator<C::DimV>; STRIPS],
}

impl<'a, C: Config, const STRIPS: usize> WarpRows<'a, C, STRIPS> {
    pub fn new(params: &'a Forward, work: &'a Work, tile: QTile<C>) -> Self {
        let first_row = warp_index() * 16 * STRIPS as u32;
        let attention = StripAttention::new(params, C::TILE.scores, work, first_row);
        let first_row = |strip| first_row + 16 * strip as u32;
        Self {
            queries: unrolled(|strip| SharedStrip { tile, first_row: first_row(strip) }),
            query_registers: C::TILE
                .q_in_registers
                .then(|| unrolled(|strip| tile.load_rows(first_row(strip)))),
            attention,
            out: unrolled(|_| Accumulator::zero()),
        }
    }

    /// `Q Kᵀ`.
    pub fn scores(&self, keys: KTile<C>) -> [Scores<C>; STRIPS] {
        let mut scores = unrolled(|_| Accumulator::zero());
        match &self.query_registers {
            Some(queries) => add_product_transposed(&mut scores, queries, keys),
            None => add_product_transposed(&mut scores, &self.queries, keys),
        }
        scores
    }

    /// Turns the scores of the block from `first_key` on into weights, and shrinks the output so
    /// far to match them.
    pub fn weigh(
        &mut self,
        mut scores: [Scores<C>; STRIPS],
        first_key: u32,
    ) -> [Weights<C>; STRIPS] {
        let shrink = self.attention.weigh::<C::Element, _>(&mut scores, first_key);
        let weights = unrolled(|strip| scores[strip].to_operand());
        let mut shrinks = false;
        for strip in 0..STRIPS {
            shrinks |= (shrink[strip][0] != 1.0) | (shrink[strip][1] != 1.0);
        }
        if !C::TILE.lazy_rescale || warp_vote_any(shrinks) {
            for strip in 0..STRIPS {
                self.out[strip].scale_rows(shrink[strip]);
            }
        }
        weights
    }

    /// `out += weights * V`.
    pub fn add_values(&mut self, weights: &[Weights<C>; STRIPS], values: VTile<C>) {
        add_product(&mut self.out, weights, values);
    }

    /// Writes the results.
    pub fn finish(self) {
        self.attention.finish::<C::Element, _>(self.out);
    }
}
