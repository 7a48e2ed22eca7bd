//! A bias that is read one block ahead. Loaded when its scores are in, it would hold up the softmax
//! for a trip to L2.

use super::modifiers::{Octets, RowModifiers, add_octets};
use super::{Attention, Work};
use crate::abi::{BiasType, Problem};
use crate::isa::Half;
use crate::isa::global::Word;
use crate::isa::math::fma;
use crate::isa::warp::{lane_id, warp_vote_any};
use crate::tile::{Accumulator, Extent, Rows, per_row};
use crate::variants::Scores;

/// A thread's part of the next block of a bias. The whole warp must call each function together.
pub struct BiasAhead<'a, N: Extent> {
    scale: f32,
    modifiers: RowModifiers<'a>,
    /// Where this lane's first octet of the sequence's keys is.
    rows: Rows<u64>,
    /// The blocks that start before this key are loaded ahead. Any other is read when it is needed.
    end: u32,
    keys: u32,
    octets: Octets<N>,
}

impl<'a> Attention<'a> {
    /// With [`Scores::Bias`], leaves the scale and the bias to the caller, who must put every
    /// block's products through the result. `work` is that given to [`new`](Self::new).
    pub fn bias_ahead<N: Extent>(&mut self, work: &Work) -> Option<BiasAhead<'a, N>> {
        self.is_scored = self.scores == Scores::Bias && N::LEN % 32 == 0;
        self.is_scored.then(|| BiasAhead::new(&self.params.problem, self.modifiers, work))
    }
}

impl<'a, N: Extent> BiasAhead<'a, N> {
    fn new(problem: &Problem, modifiers: RowModifiers<'a>, work: &Work) -> Self {
        let bias = &problem.modifiers.bias;
        let rows = modifiers.rows_of(bias);
        let first = per_row(|row| rows[row] + 2 * work.key_begin as u64);
        let is_narrow = problem.modifiers.bias_type != BiasType::Element
            || bias.key_stride != 2
            || !(first[0] | first[1]).is_multiple_of(16);
        let keys = work.keys.len;
        // No load may reach past the keys, so a last block that ends within an octet comes late.
        let is_ragged = !(keys - work.key_begin).is_multiple_of(8);
        let end = keys.saturating_sub(if is_ragged { N::LEN } else { 0 });
        Self {
            scale: problem.scale,
            modifiers,
            rows: per_row(|row| rows[row] + (lane_id() % 4) as u64 * 16),
            end: if warp_vote_any(is_narrow) { 0 } else { end },
            keys,
            octets: N::splat([[0; 4]; 2]),
        }
    }

    /// Starts loading the block from `first_key` on, whether or not there is one.
    #[inline(always)]
    pub fn load(&mut self, first_key: u32) {
        let left = if first_key < self.end { self.keys - first_key } else { 0 };
        for span in 0..N::BLOCKS / 2 {
            let exists = 32 * span as u32 + lane_id() % 4 * 8 < left;
            let address = |row: usize| self.rows[row] + 2 * first_key as u64 + 64 * span as u64;
            // SAFETY: these 8 keys are aligned, and the sequence's.
            let load = |row| if exists { unsafe { Word::load(address(row)) } } else { [0; 4] };
            self.octets[span] = per_row(load);
        }
    }

    /// Turns the products of the block that was [loaded](Self::load) last into scores.
    #[inline(always)]
    pub fn score<E: Half>(&self, products: &mut Accumulator<N>, first_key: u32) {
        // Both ways round alike, so that strides change no result.
        let add = |product: &mut f32, bias| *product = fma(*product, self.scale, bias);
        if warp_vote_any(first_key >= self.end) {
            return self.modifiers.add_bias_by::<E, N>(products, first_key, add);
        }
        add_octets::<E, N>(products, self.octets, add);
    }
}
