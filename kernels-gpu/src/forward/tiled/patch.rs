//! The part of a matrix product that one warp holds, and the two ways to compute it.
//!
//! Of each 16 rows, a thread holds rows `lane / 4` and the one 8 below it; of each 8 columns, two
//! adjacent ones. The tensor cores dictate that, and the scalar product keeps to it.

use super::shared::Tile;
use super::{Config, repeat};
use crate::isa::math::fma;
use crate::isa::thread::thread_idx_x;
use crate::isa::{F16, mma};
use crate::tile::{Extent, Place, Rows};

/// The right side of a product, whose rows are its *depth* unless it is stored transposed.
#[derive(Clone, Copy)]
pub enum Right<C> {
    Plain(Tile<C>),
    Transposed(Tile<C>),
}

impl<C: Config> Right<C> {
    fn element(self, depth: u32, column: u32) -> f32 {
        match self {
            Self::Plain(tile) => tile.element(depth, column),
            Self::Transposed(tile) => tile.element(column, depth),
        }
    }

    /// 16 steps of depth for each of two octets of columns, as the tensor cores take them.
    fn fragments(self, depth: u32, column: u32) -> [[u32; 2]; 2] {
        match self {
            Self::Plain(tile) => {
                let [a, b, c, d] = tile.fragments(depth, column, true);
                [[a, b], [c, d]]
            }
            Self::Transposed(tile) => {
                let [a, b, c, d] = tile.fragments(column, depth, false);
                [[a, c], [b, d]]
            }
        }
    }
}

/// `C::Rows` by `N` sums, in the registers of one warp, all of which must call each function.
pub struct Patch<C: Config, N: Extent> {
    first_row: u32,
    first_column: u32,
    strips: <C::Rows as Extent>::Array<Rows<Row<N>>>,
}

/// A thread's elements in one row of a patch.
#[derive(Clone, Copy)]
pub struct Row<N: Extent> {
    first_column: u32,
    /// For each 16 columns, one pair from each octet.
    pairs: N::Array<[[f32; 2]; 2]>,
}

impl<N: Extent> Row<N> {
    /// Visits each pair, with the column of its first element.
    pub fn for_each_pair(&mut self, mut visit: impl FnMut(u32, &mut [f32; 2])) {
        for octet in 0..2 * N::BLOCKS {
            visit(self.first_column + 8 * octet as u32, &mut self.pairs[octet / 2][octet % 2]);
        }
    }
}

impl<C: Config, N: Extent> Patch<C, N> {
    /// This warp's patch of a product, all zeros.
    pub fn zero() -> Self {
        let (warp, across) = (thread_idx_x() / 32, C::TILE.warps_across());
        let (first_row, first_column) = (warp / across * C::Rows::LEN, warp % across * N::LEN);
        let pairs = N::splat([[0.0; 2]; 2]);
        let row = Row { first_column: first_column + Place::first_column(), pairs };
        Self { first_row, first_column, strips: C::Rows::splat([row; 2]) }
    }

    /// Visits each of this thread's rows, with its number in the tile.
    pub fn for_each_row(&mut self, mut visit: impl FnMut(u32, &mut Row<N>)) {
        for strip in 0..C::Rows::BLOCKS {
            for half in 0..2 {
                let row = self.first_row + 16 * strip as u32 + Place::rows()[half];
                visit(row, &mut self.strips[strip][half]);
            }
        }
    }

    /// Multiplies each row by its factor.
    pub fn scale_rows(&mut self, factor_of: impl Fn(u32) -> f32) {
        self.for_each_row(|row, sums| {
            let factor = factor_of(row);
            sums.for_each_pair(|_, [a, b]| (*a, *b) = (*a * factor, *b * factor));
        });
    }

    /// Adds this patch of `left * right`, where `left` has `depth` columns.
    pub fn add_product(&mut self, left: Tile<C>, right: Right<C>, depth: u32) {
        if C::TILE.use_wmma {
            repeat::<C>(depth / 16, |step| self.add_on_tensor_cores(left, right, 16 * step));
        } else {
            repeat::<C>(depth, |step| self.add_scalars(left, right, step));
        }
    }

    /// Adds the terms at one `depth`.
    fn add_scalars(&mut self, left: Tile<C>, right: Right<C>, depth: u32) {
        let mut factors = self.strips[0][0];
        factors.for_each_pair(|column, pair| {
            *pair = [right.element(depth, column), right.element(depth, column + 1)];
        });
        self.for_each_row(|row, sums| {
            let a = left.element(row, depth);
            for i in 0..4 * N::BLOCKS {
                let sum = &mut sums.pairs[i / 4][i / 2 % 2][i % 2];
                *sum = fma(a, factors.pairs[i / 4][i / 2 % 2][i % 2], *sum);
            }
        });
    }

    /// Adds the terms of 16 steps from `depth` on. One instruction covers 16 rows by 8 columns.
    fn add_on_tensor_cores(&mut self, left: Tile<C>, right: Right<C>, depth: u32) {
        let mut a = C::Rows::splat([0; 4]);
        for strip in 0..C::Rows::BLOCKS {
            a[strip] = left.fragments(self.first_row + 16 * strip as u32, depth, false);
        }
        for block in 0..N::BLOCKS {
            let b = right.fragments(depth, self.first_column + 16 * block as u32);
            for strip in 0..C::Rows::BLOCKS {
                for octet in 0..2 {
                    let [upper, lower] = &mut self.strips[strip];
                    let [c0, c1] = &mut upper.pairs[block][octet];
                    let [c2, c3] = &mut lower.pairs[block][octet];
                    [*c0, *c1, *c2, *c3] =
                        mma::multiply::<F16>(a[strip], b[octet], [*c0, *c1, *c2, *c3]);
                }
            }
        }
    }
}
