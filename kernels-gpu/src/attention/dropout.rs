//! Dropout: which weights stay, as a function of the seed and of where each weight is.
//!
//! One call of the generator decides an *octet*: 8 keys of one query, from a multiple of 8 on. Its
//! counter names the sequence, head, query and octet, so the mask is the same for every tile shape
//! and in both passes. A 16 × 16 block has 32 octets. Each lane draws one, and the lanes then trade
//! bits, so that nothing is drawn twice, whichever way round the tile lies.

use super::{QueryRow, Step, Work};
use crate::abi::{Dropout, Problem};
use crate::isa::global::Word;
use crate::isa::loops::opaque;
use crate::isa::math::{add_unless_below, widening_mul};
use crate::isa::warp::{lane_id, warp_shuffle_idx};
use crate::tile::{Accumulator, Extent, Place, Rows};
use crate::variants::Scores;

/// The lowest bit of each byte.
const BYTES: u32 = 0x0101_0101;

impl Dropout {
    /// Whether any weight can be dropped.
    pub fn is_on(&self) -> bool {
        self.threshold != 0
    }

    /// What the weights that stay must be multiplied by, in a kernel with these `scores`.
    pub fn scale(&self, scores: Scores) -> f32 {
        if scores.may_drop() && self.is_on() { self.keep_scale } else { 1.0 }
    }
}

/// Dropout for a thread's two query rows.
pub struct RowDropout<'a> {
    problem: &'a Problem,
    sequence: u32,
    rows: Rows<QueryRow>,
}

impl<'a> RowDropout<'a> {
    pub fn new(problem: &'a Problem, work: &Work, rows: Rows<QueryRow>) -> Self {
        Self { problem, sequence: work.sequence, rows }
    }

    /// Sets the dropped weights to 0, in the block from `first_key` on, which must be a multiple
    /// of 8. The whole warp must call it.
    #[inline(always)]
    pub fn apply<N: Extent>(&self, scores: Scores, weights: &mut Accumulator<N>, first_key: u32) {
        let is_on = scores == Scores::Dropout || self.problem.modifiers.dropout.is_on();
        if !(scores.may_drop() && is_on) {
            return;
        }
        let [first, second] = self.rows;
        let own = |first, second| if lane_id().is_multiple_of(2) { first } else { second };
        let (query, head) = (own(first.query, second.query), own(first.head, second.head));
        let generator = Generator::new(self.problem, self.sequence, head);
        let draw = |block| generator.draw(query, first_key / 8 + 2 * block + lane_id() / 2 % 2);
        // Lane `i` of the quad has drawn the octet that holds each thread's pair `i`.
        let collect = |drawn| {
            let of_lane = |i| warp_shuffle_idx(drawn, lane_id() & !3 | i) >> Place::first_column();
            gather::<4>(|i| (of_lane(i) & (3 * BYTES)) << (2 * i))
        };
        // The scale is left to the epilogue, where it cannot overflow a 16-bit weight.
        Kept::new(scores, draw, collect).keep(weights, 1.0);
    }
}

/// Dropout for a transposed tile, whose rows are keys and whose columns are queries.
pub struct KeyDropout<'a, N: Extent> {
    dropout: &'a Dropout,
    kept: Kept<N>,
}

impl<'a, N: Extent> KeyDropout<'a, N> {
    /// Draws for the queries of `step` and the aligned run of 16 keys that holds `key`. The
    /// whole warp must call it.
    #[inline(always)]
    pub fn new(problem: &'a Problem, scores: Scores, sequence: u32, step: Step, key: u32) -> Self {
        let dropout = &problem.modifiers.dropout;
        if scores == Scores::General && !dropout.is_on() {
            return Self { dropout, kept: Kept(N::splat(u32::MAX)) };
        }
        let generator = Generator::new(problem, sequence, step.head);
        // What follows from the lane would otherwise be kept in registers from step to step.
        let lane = opaque(lane_id());
        let (query, octet) = (step.first_query + lane % 16, opaque(key) / 16 * 2 + lane / 16);
        let draw = |block| generator.draw(query + 16 * block, octet);
        // Each of a thread's 8 elements of a block is in another octet.
        let collect = |drawn| {
            let owner = |i: u32| i / 2 % 2 * 16 + i / 4 * 8 + i % 2 + lane % 4 * 2;
            gather::<8>(|i| (warp_shuffle_idx(drawn, owner(i)) >> (lane / 4) & BYTES) << i)
        };
        Self { dropout, kept: Kept::new(scores, draw, collect) }
    }

    /// What a weight is multiplied by.
    pub fn factor(&self, at: Place) -> f32 {
        if self.kept.has(at) { self.dropout.keep_scale } else { 0.0 }
    }

    /// Sets the dropped elements to 0, and scales the others up.
    pub fn apply(&self, tile: &mut Accumulator<N>) {
        if self.dropout.is_on() {
            // Two calls would otherwise share their tests, each in a register of its own.
            let mut words = self.kept.0;
            for word in 0..N::BLOCKS.div_ceil(4) {
                words[word] = opaque(words[word]);
            }
            Kept::<N>(words).keep(tile, self.dropout.keep_scale);
        }
    }
}

/// Which of a thread's elements of a tile stay: a byte for each block, and four of them to a word.
struct Kept<N: Extent>(N::Array<u32>);

impl<N: Extent> Kept<N> {
    /// `draw` gives this lane's octet of a block. `collect` trades a word of four such octets for
    /// the bits of the thread's own elements.
    #[inline(always)]
    fn new(scores: Scores, draw: impl Fn(u32) -> u32, collect: impl Fn(u32) -> u32) -> Self {
        let mut words = N::splat(0);
        for word in 0..N::BLOCKS.div_ceil(4) {
            let (mut block, mut drawn) = (N::BLOCKS.min(4 * word + 4) as u32, 0);
            // General scores leave too few registers to unroll this.
            let hide = |block| if scores == Scores::General { opaque(block) } else { block };
            while hide(block) > 4 * word as u32 {
                block -= 1;
                drawn = drawn << 8 | draw(block);
            }
            words[word] = collect(drawn);
        }
        Self(words)
    }

    /// Multiplies the elements that stay by `scale`, and sets the others to 0.
    fn keep(&self, tile: &mut Accumulator<N>, scale: f32) {
        tile.for_each(|at, value| *value = if self.has(at) { *value * scale } else { 0.0 });
    }

    fn has(&self, Place { row, index }: Place) -> bool {
        let bit = index / 2 * 4 + row as u32 * 2 + index % 2;
        self.0[bit as usize / 32] & 1 << (bit % 32) != 0
    }
}

/// The union of `bits(0)` to `bits(COUNT - 1)`.
#[inline(always)]
fn gather<const COUNT: u32>(bits: impl Fn(u32) -> u32) -> u32 {
    let mut all = 0;
    for i in 0..COUNT {
        all |= bits(i);
    }
    all
}

/// The random numbers of one head's matrix of weights, in one sequence.
struct Generator {
    key: [u32; 2],
    offset: u32,
    matrix: u32,
    threshold: u32,
}

impl Generator {
    fn new(problem: &Problem, sequence: u32, head: u32) -> Self {
        let dropout = &problem.modifiers.dropout;
        let plus_state = |value: u64, index: u32| {
            if dropout.state == 0 {
                return value;
            }
            // SAFETY: the host checked that the state is two aligned 64-bit numbers.
            let [low, high] = unsafe { <[u32; 2]>::load(dropout.state + opaque(8 * index) as u64) };
            value.wrapping_add((high as u64) << 32 | low as u64)
        };
        let (seed, offset) = (plus_state(dropout.seed, 0), plus_state(dropout.offset, 1));
        let key = [seed as u32, ((seed ^ offset) >> 32) as u32];
        let matrix = sequence.wrapping_mul(problem.heads).wrapping_add(head);
        Self { key, offset: offset as u32, matrix, threshold: dropout.threshold }
    }

    /// A bit for each key of an octet, set if its weight stays.
    ///
    /// Each word decides two keys, with its halves one way round and then the other. The leading
    /// half all but settles a comparison, so the two are as good as independent, and yet each has
    /// the probability to 32 bits.
    fn draw(&self, query: u32, octet: u32) -> u32 {
        let words = philox([self.offset, self.matrix, query, octet], self.key);
        let mut kept = 0;
        for key in 0..8 {
            let number = words[key / 2].rotate_left(key as u32 % 2 * 16);
            kept = add_unless_below(kept, 1 << key, [number, self.threshold]);
        }
        kept
    }
}

/// Philox4x32 with 7 rounds, the fewest that pass the BigCrush tests (Salmon et al., 2011).
fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..7 {
        let [a, b, c, d] = counter;
        let (low_a, high_a) = widening_mul(a, 0xd251_1f53);
        let (low_c, high_c) = widening_mul(c, 0xcd9e_8d57);
        counter = [high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    counter
}
