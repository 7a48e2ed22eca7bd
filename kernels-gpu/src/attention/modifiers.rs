//! Applies a score function to a tile, or all that general scores go through: the scale, softcap,
//! ALiBi, a bias and masks, in that order.

use super::functions::{Alibi, ScoreFunction, Softcap, TileFunction, with_function};
use super::mask::hide_if;
use super::{DecodeWork, KeyWork, QueryRow, Work};
use crate::abi::{BiasType, Problem, ScoreView, View};
use crate::isa::Half;
use crate::isa::global::{self, Word};
use crate::isa::loops::opaque;
use crate::isa::math::unpack;
use crate::isa::warp::{lane_id, warp_vote_any};
use crate::tile::{Accumulator, Extent, Place, Rows, per_row, quad_transpose};
use crate::variants::Scores;

/// The modifiers, as they apply to a thread's two rows.
#[derive(Clone, Copy)]
pub struct RowModifiers<'a> {
    problem: &'a Problem,
    sequence: u32,
    heads: Rows<u32>,
    /// Each row's query, or in a transposed tile its key.
    rows: Rows<u32>,
    /// The column at which the query and the key of row 0 have the same position.
    diagonal: i32,
    column_end: u32,
    is_transposed: bool,
}

impl<'a> RowModifiers<'a> {
    /// For a tile whose rows are queries, and whose columns are keys.
    pub fn new(problem: &'a Problem, work: &Work, rows: Rows<QueryRow>) -> Self {
        Self {
            problem,
            sequence: work.sequence,
            heads: per_row(|row| rows[row].head),
            rows: per_row(|row| rows[row].query),
            diagonal: work.position(&problem.window, 0),
            column_end: work.key_end,
            is_transposed: false,
        }
    }

    /// For a tile whose rows are some `heads` of a lone query.
    pub fn of_decode(problem: &'a Problem, work: &DecodeWork, heads: Rows<u32>) -> Self {
        Self {
            problem,
            sequence: work.sequence,
            heads,
            rows: [0; 2],
            diagonal: problem.window.first_position(1, work.keys.len),
            column_end: work.key_end,
            is_transposed: false,
        }
    }

    /// For a tile whose rows are `keys`, and whose columns are the queries of one `head`.
    pub fn transposed(problem: &'a Problem, work: &KeyWork, keys: Rows<u32>, head: u32) -> Self {
        Self {
            problem,
            sequence: work.sequence,
            heads: [head; 2],
            rows: per_row(|row| keys[row].min(work.keys.len - 1)),
            diagonal: work.query_at(&problem.window, 0),
            column_end: work.queries.len,
            is_transposed: true,
        }
    }

    /// Turns the products in the columns from `first_column` on into scores of this `kind`. What it
    /// leaves for columns past the end means nothing. The whole warp must call it.
    #[inline(always)]
    pub fn score<E: Half, N: Extent>(
        &self,
        kind: Scores,
        scores: &mut Accumulator<N>,
        first_column: u32,
    ) {
        with_function!(
            kind,
            F => {
                let function = self.function::<F>(first_column);
                function.score(scores);
                function.hide(scores);
            },
            if kind.are_unbounded() {
                self.apply::<E, N>(scores, first_column);
            }
        );
    }

    /// A score function, in the columns from `first_column` on.
    pub fn function<F: ScoreFunction>(&self, first_column: u32) -> TileFunction<F> {
        let column = (first_column + Place::first_column()) as i32;
        TileFunction {
            functions: per_row(|row| F::new(self.problem, self.sequence, self.heads[row])),
            // Each row's pairs would otherwise be kept in registers from block to block.
            rows: per_row(|row| opaque(self.rows[row]) as i32),
            column,
            diagonal: self.diagonal,
            scale: self.problem.scale,
            is_transposed: self.is_transposed,
        }
    }

    /// [`score`](Self::score), for general scores.
    pub fn apply<E: Half, N: Extent>(&self, scores: &mut Accumulator<N>, first_column: u32) {
        self.scale_and_cap(scores);
        self.add_and_mask::<E, N>(scores, first_column);
        let tree = &self.problem.modifiers.tree;
        if opaque(tree.size) != 0 {
            tree.apply(scores, self.sequence, self.rows, first_column as i32 - self.diagonal);
        }
    }

    /// The first step of [`apply`](Self::apply).
    pub fn scale_and_cap<N: Extent>(&self, scores: &mut Accumulator<N>) {
        let Problem { scale, modifiers, .. } = self.problem;
        // Tested anew each time, since the answer would otherwise keep a register.
        if opaque(modifiers.softcap.to_bits()) == 0 {
            scores.scale_rows([*scale; 2]);
        } else {
            self.function::<Softcap>(0).score(scores);
            scores.scale_rows([Softcap::unit(self.problem); 2]);
        }
    }

    /// The second step, after which only the tree mask is left. The backward pass has none.
    #[inline(always)]
    pub fn add_and_mask<E: Half, N: Extent>(&self, scores: &mut Accumulator<N>, first_column: u32) {
        self.add_alibi(scores, first_column);
        self.add_bias::<E, N>(scores, first_column);
        self.mask(scores, first_column);
    }

    #[inline(always)]
    pub fn add_bias<E: Half, N: Extent>(&self, scores: &mut Accumulator<N>, first_column: u32) {
        self.add_bias_by::<E, N>(scores, first_column, |score, bias| *score += bias);
    }

    /// Hands `add` each score and its bias.
    #[inline(always)]
    pub fn add_bias_by<E: Half, N: Extent>(
        &self,
        scores: &mut Accumulator<N>,
        first_column: u32,
        add: impl Fn(&mut f32, f32),
    ) {
        let modifiers = &self.problem.modifiers;
        if let Some(bias) = self.block_of::<N>(&modifiers.bias, first_column) {
            match modifiers.bias_type {
                BiasType::Element => bias.add_halves::<E, N>(scores, add),
                BiasType::F32 => bias.add_floats(scores, add),
            }
        }
    }

    #[inline(always)]
    pub fn mask<N: Extent>(&self, scores: &mut Accumulator<N>, first_column: u32) {
        let modifiers = &self.problem.modifiers;
        if let Some(mask) = self.block_of::<N>(&modifiers.mask, first_column) {
            // A padding mask hides nothing in most blocks. Looking first would slow other masks down.
            let is_padding = !self.is_transposed && modifiers.mask.rows.row_stride == 0;
            if !(is_padding && mask.is_all_true::<N>()) {
                mask.hide_zeros(scores);
            }
        }
    }

    pub fn add_alibi<N: Extent>(&self, scores: &mut Accumulator<N>, first_column: u32) {
        if self.problem.modifiers.slopes.address != 0 {
            self.function::<Alibi>(first_column).rescore(scores);
        }
    }

    /// Where the rows start in a bias or mask. They must be queries.
    pub fn rows_of(&self, view: &ScoreView) -> Rows<u64> {
        per_row(|row| view.rows.at(self.sequence, self.rows[row], self.heads[row]))
    }

    /// The part of a bias or mask for the block from `first_column` on, if there is any.
    fn block_of<N: Extent>(&self, view: &ScoreView, first_column: u32) -> Option<ScoreBlock> {
        if view.rows.address == 0 || first_column >= self.column_end {
            return None;
        }
        let (row_stride, column_stride) = match self.is_transposed {
            false => (view.rows.row_stride, view.key_stride),
            true => (view.key_stride, view.rows.row_stride),
        };
        let rows = View { row_stride, ..view.rows };
        let skipped_bytes = first_column as u64 * column_stride;
        // The forward pass has no registers to keep parts of these addresses in.
        let anew = |index: u32| if self.is_transposed { index } else { opaque(index) };
        let block = ScoreBlock {
            rows: per_row(|row| {
                rows.at(anew(self.sequence), anew(self.rows[row]), anew(self.heads[row]))
                    + skipped_bytes
            }),
            column_stride,
            columns: self.column_end - first_column,
            is_transposed: self.is_transposed,
        };
        if !self.is_transposed {
            block.prefetch_next::<N>();
        }
        Some(block)
    }
}

/// A block of a 16-bit bias, as wide loads bring it: of every 32 keys, each lane of a quad has 8.
pub type Octets<N> = <N as Extent>::Array<Rows<[u32; 4]>>;

/// The lanes trade pairs, and hand `add` each score and its bias. The whole warp must call it.
#[inline(always)]
pub fn add_octets<E: Half, N: Extent>(
    scores: &mut Accumulator<N>,
    mut octets: Octets<N>,
    add: impl Fn(&mut f32, f32),
) {
    for span in 0..N::BLOCKS / 2 {
        octets[span] = per_row(|row| quad_transpose(octets[span][row]));
    }
    scores.for_each(|Place { row, index }, score| {
        let index = index as usize;
        add(score, unpack::<E>(octets[index / 8][row][index / 2 % 4])[index % 2]);
    });
}

/// A thread's two rows of a bias or mask, from the first column of a block on.
///
/// A whole block of aligned, contiguous rows is read in wide loads; any other, element by element.
struct ScoreBlock {
    rows: Rows<u64>,
    column_stride: u64,
    /// How many columns may be read; at least 1.
    columns: u32,
    is_transposed: bool,
}

impl ScoreBlock {
    fn add_halves<E: Half, N: Extent>(
        &self,
        scores: &mut Accumulator<N>,
        add: impl Fn(&mut f32, f32),
    ) {
        if N::LEN % 32 != 0 || !self.is_dense::<N>(2) {
            let bias = |at| unpack::<E>(self.element::<u16>(at) as u32)[0];
            return scores.for_each(|at, score| add(score, bias(at)));
        }
        let mut octets = N::splat([[0; 4]; 2]);
        for span in 0..N::BLOCKS / 2 {
            octets[span] = per_row(|row| self.word(row, 64 * span as u32 + lane_id() % 4 * 16));
        }
        add_octets::<E, N>(scores, octets, add);
    }

    fn add_floats<N: Extent>(&self, scores: &mut Accumulator<N>, add: impl Fn(&mut f32, f32)) {
        if !self.is_dense::<N>(4) {
            return scores.for_each(|at, score| add(score, self.element::<f32>(at)));
        }
        scores.for_each(|at, score| {
            let pair: [f32; 2] =
                self.word(at.row, 4 * (Place::first_column() + at.column_offset() / 8 * 8));
            add(score, pair[at.index as usize % 2]);
        });
    }

    fn hide_zeros<N: Extent>(&self, scores: &mut Accumulator<N>) {
        // A padding mask is the same for all queries.
        if self.is_transposed && self.column_stride == 0 {
            let is_hidden = per_row(|row| self.element::<u8>(Place { row, index: 0 }) == 0);
            return scores.for_each(|at, score| hide_if(is_hidden[at.row], score));
        }
        if !self.is_dense::<N>(1) {
            return scores.for_each(|at, score| hide_if(self.element::<u8>(at) == 0, score));
        }
        // All lanes of a quad load the same 16 keys, and pick their own bytes.
        let first = Place::first_column();
        scores.for_each(|at, score| {
            let keys: [u32; 4] = self.word(at.row, at.column_offset() / 16 * 16);
            let octet = at.index as usize / 2 % 2;
            let word = if first < 4 { keys[2 * octet] } else { keys[2 * octet + 1] };
            hide_if(word & 0xff << (8 * (first % 4 + at.index % 2)) == 0, score);
        });
    }

    /// Whether the warp's block is [dense](Self::is_dense), and every byte odd, as `true` is.
    fn is_all_true<N: Extent>(&self) -> bool {
        if !self.is_dense::<N>(1) {
            return false;
        }
        const TRUE: u32 = 0x0101_0101;
        let mut all = TRUE;
        for block in 0..N::BLOCKS as u32 {
            let [upper, lower] =
                per_row(|row| self.word::<u32>(row, 16 * block + lane_id() % 4 * 4));
            all &= upper & lower;
        }
        !warp_vote_any(all != TRUE)
    }

    /// Whether wide loads can read the block, in every lane.
    fn is_dense<N: Extent>(&self, element_bytes: u64) -> bool {
        if self.is_transposed {
            return false;
        }
        let misaligned = warp_vote_any(!(self.rows[0] | self.rows[1]).is_multiple_of(16));
        self.column_stride == element_bytes && self.columns >= N::LEN && !misaligned
    }

    /// The bytes from `offset` on in a row of a [dense](Self::is_dense) block.
    fn word<W: Word>(&self, row: usize, offset: u32) -> W {
        // SAFETY: the whole block is readable, and its rows are aligned.
        unsafe { W::load(self.rows[row] + offset as u64) }
    }

    /// The element for a score, or the last one where the columns end before it.
    fn element<W: Word>(&self, at: Place) -> W {
        let column = (Place::first_column() + at.column_offset()).min(self.columns - 1);
        // SAFETY: the column is one of those that may be read.
        unsafe { W::load(self.rows[at.row] + column as u64 * self.column_stride) }
    }

    /// Starts bringing the next block into L2, a quarter of each row by each lane of the quad.
    fn prefetch_next<N: Extent>(&self) {
        let column = (N::LEN + lane_id() % 4 * (N::LEN / 4)).min(self.columns - 1);
        for row in 0..2 {
            // SAFETY: the column is one of those that may be read.
            unsafe { global::prefetch(self.rows[row] + column as u64 * self.column_stride) }
        }
    }
}
