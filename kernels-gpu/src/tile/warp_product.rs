//! Products that one warp does alone, with `mma.sync`. The whole warp must call each function.
//!
//! A warp may have `M` *strips* of 16 rows. Each block of the right operand is loaded once for all
//! of them, so two strips halve the traffic to shared memory.

use core::marker::PhantomData;

use super::{Accumulator, Extent, Operand, SharedTile, unrolled};
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{Half, mma, shared};

/// 16 rows by `K` columns of `E`, in registers or in shared memory.
pub trait Strip<E, K> {
    /// This thread's part of each block of 16 columns, by its index.
    fn blocks(&self) -> impl Fn(usize) -> [u32; 4];
}

impl<E: Half, K: Extent> Strip<E, K> for Operand<E, K> {
    fn blocks(&self) -> impl Fn(usize) -> [u32; 4] {
        |block| self.0[block]
    }
}

impl<E, K, S: Strip<E, K>> Strip<E, K> for &S {
    fn blocks(&self) -> impl Fn(usize) -> [u32; 4] {
        S::blocks(self)
    }
}

impl<E: Half, K: Extent> Operand<E, K> {
    /// A copy of `strip` in registers.
    pub(super) fn load(strip: impl Strip<E, K>) -> Self {
        let (load, mut blocks) = (strip.blocks(), K::splat([0; 4]));
        for block in 0..K::BLOCKS {
            blocks[block] = load(block);
        }
        sync_warp();
        Self(blocks, PhantomData)
    }
}

/// 16 rows of a [`SharedTile`].
#[derive(Clone, Copy)]
pub struct SharedStrip<E, R, C> {
    /// The tile.
    pub tile: SharedTile<E, R, C>,
    /// The first of the rows; a multiple of 16.
    pub first_row: u32,
}

impl<E: Half, R: Extent, K: Extent> Strip<E, K> for SharedStrip<E, R, K> {
    fn blocks(&self) -> impl Fn(usize) -> [u32; 4] {
        let lane = lane_id();
        let piece = self.tile.in_each_block(lane % 16, lane / 16 * 8);
        let rows_down = SharedTile::<E, R, K>::offset(self.first_row, 0);
        // SAFETY: the address is that of a 16-byte piece of the tile.
        move |block| unsafe { shared::load_matrices(piece(0, block) + rows_down) }
    }
}

/// 16 columns of a [`SharedTile`], as rows.
#[derive(Clone, Copy)]
pub struct TransposedStrip<E, R, C> {
    /// The tile.
    pub tile: SharedTile<E, R, C>,
    /// The first of the columns; a multiple of 16.
    pub first_column: u32,
}

impl<E: Half, K: Extent, C: Extent> Strip<E, K> for TransposedStrip<E, K, C> {
    fn blocks(&self) -> impl Fn(usize) -> [u32; 4] {
        let lane = lane_id();
        let piece =
            self.tile.in_each_block(lane / 16 * 8 + lane % 8, self.first_column + lane / 8 % 2 * 8);
        // SAFETY: the address is that of a 16-byte piece of the tile.
        move |block| unsafe { shared::load_matrices_transposed(piece(block, 0)) }
    }
}

/// `sums += left * rightᵀ`.
pub fn add_product_transposed<E: Half, N: Extent, K: Extent, const M: usize>(
    sums: &mut [Accumulator<N>; M],
    left: &[impl Strip<E, K>; M],
    right: SharedTile<E, N, K>,
) {
    add_product_transposed_from(sums, left, right, 0);
}

/// [`add_product_transposed`] for the `N` rows of `right` from `first_row` on, a multiple of 16.
pub fn add_product_transposed_from<E: Half, N: Extent, R: Extent, K: Extent, const M: usize>(
    sums: &mut [Accumulator<N>; M],
    left: &[impl Strip<E, K>; M],
    right: SharedTile<E, R, K>,
    first_row: u32,
) {
    let lane = lane_id();
    let piece = right.in_each_block(first_row + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
    // SAFETY: the address is that of a 16-byte piece of the tile.
    accumulate(sums, left, |k, n| unsafe { shared::load_matrices(piece(n, k)) });
}

/// `sums += left * right`.
pub fn add_product<E: Half, N: Extent, K: Extent, const M: usize>(
    sums: &mut [Accumulator<N>; M],
    left: &[impl Strip<E, K>; M],
    right: SharedTile<E, K, N>,
) {
    let lane = lane_id();
    let piece = right.in_each_block(lane % 16, lane / 16 * 8);
    // SAFETY: the address is that of a 16-byte piece of the tile.
    accumulate(sums, left, |k, n| unsafe { shared::load_matrices_transposed(piece(k, n)) });
}

/// `right(k, n)` loads a 16×16 block: two words for its first 8 columns, and two for the rest.
fn accumulate<E: Half, N: Extent, K: Extent, const M: usize>(
    sums: &mut [Accumulator<N>; M],
    left: &[impl Strip<E, K>; M],
    right: impl Fn(usize, usize) -> [u32; 4],
) {
    let left: [_; M] = unrolled(|strip| left[strip].blocks());
    for k in 0..K::BLOCKS {
        let a: [_; M] = unrolled(|strip| left[strip](k));
        for n in 0..N::BLOCKS {
            let [b0, b1, b2, b3] = right(k, n);
            for strip in 0..M {
                let [c0, c1, c2, c3, c4, c5, c6, c7] = &mut sums[strip].0[n];
                [*c0, *c1, *c2, *c3] = mma::multiply::<E>(a[strip], [b0, b1], [*c0, *c1, *c2, *c3]);
                [*c4, *c5, *c6, *c7] = mma::multiply::<E>(a[strip], [b2, b3], [*c4, *c5, *c6, *c7]);
            }
        }
    }
}
