//! Applies a score function to all of a thread's scores in a tile.

use super::{Pair, ScoreFunction};
use crate::attention::mask::hide_if;
use crate::tile::{Accumulator, Extent, Place, Rows};

/// A score function, and where a thread's scores lie.
pub struct TileFunction<F> {
    pub functions: Rows<F>,
    /// Each row's query, or in a transposed tile its key.
    pub rows: Rows<i32>,
    /// The thread's first key, or in a transposed tile its first query.
    pub column: i32,
    /// The column at which the query and the key of row 0 have the same position.
    pub diagonal: i32,
    pub scale: f32,
    pub is_transposed: bool,
}

impl<F: ScoreFunction> TileFunction<F> {
    /// Turns products into scores, in the function's units.
    pub fn score<N: Extent>(&self, products: &mut Accumulator<N>) {
        products.for_each(|at, product| {
            *product = self.functions[at.row].in_units(*product, self.scale, self.pair(at));
        });
    }

    /// Turns scaled products into scores.
    pub fn rescore<N: Extent>(&self, scores: &mut Accumulator<N>) {
        scores.for_each(|at, score| *score = self.functions[at.row].score(*score, self.pair(at)));
    }

    /// Sets the scores of the keys that it hides to -∞.
    pub fn hide<N: Extent>(&self, scores: &mut Accumulator<N>) {
        scores.for_each(|at, score| {
            hide_if(!self.functions[at.row].is_visible(self.pair(at)), score);
        });
    }

    /// The derivative of the `score`, in natural units, that came of a `product`.
    pub fn derivative(&self, product: f32, score: f32, at: Place) -> f32 {
        self.functions[at.row].derivative(product * self.scale, score, self.pair(at))
    }

    fn pair(&self, at: Place) -> Pair {
        let (row, offset) = (self.rows[at.row], at.column_offset());
        let column = self.column + offset as i32;
        let (first, step) = ((self.diagonal + row - self.column) as f32, offset as f32);
        match self.is_transposed {
            false => Pair { position: self.diagonal + row, key: column, distance: first - step },
            true => Pair { position: column - self.diagonal, key: row, distance: step - first },
        }
    }
}
