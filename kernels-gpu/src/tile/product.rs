//! Asynchronous products of 64-row tiles. A whole warpgroup must call each function together.

use core::ops::Deref;

use super::{Accumulator, Blocks, Extent, Full, Operand, SharedTile};
use crate::isa::Half;
use crate::isa::wgmma::{self, Left};

/// 64 rows by `K` columns of `E`, in the registers of four warps or in shared memory.
pub trait LeftOperand<E, K> {
    /// Each block of 16 columns, by its index.
    fn blocks(&self) -> impl Fn(usize) -> Left;
}

impl<E: Half, K: Extent> LeftOperand<E, K> for Operand<E, K> {
    fn blocks(&self) -> impl Fn(usize) -> Left {
        |block| Left::Registers(self.0[block])
    }
}

impl<E: Half, K: Extent> LeftOperand<E, K> for SharedTile<E, Blocks<4>, K> {
    fn blocks(&self) -> impl Fn(usize) -> Left {
        let descriptor = self.descriptors(0);
        move |block| Left::Shared(descriptor(0, block))
    }
}

/// 64 rows of a [`SharedTile`].
pub struct RowGroup<E, R, C> {
    /// The tile.
    pub tile: SharedTile<E, R, C>,
    /// The first of the rows; a multiple of 64.
    pub first_row: u32,
}

impl<E: Half, R: Extent, K: Extent> LeftOperand<E, K> for RowGroup<E, R, K> {
    fn blocks(&self) -> impl Fn(usize) -> Left {
        let descriptor = self.tile.descriptors(self.first_row);
        move |block| Left::Shared(descriptor(0, block))
    }
}

/// The use of a tile for the length of one product.
pub trait Lease: Deref {
    /// Ends the use.
    fn end(self);
}

/// A stage that serves one product, and is then released.
impl<B> Lease for Full<B> {
    fn end(self) {
        self.release();
    }
}

/// A tile that serves several.
impl<B> Lease for &B {
    fn end(self) {}
}

/// A product that the tensor cores are working on. It owns its accumulator, so nothing can read
/// that early, and the lease `R` of its right operand, so nothing can overwrite that early.
#[must_use]
pub struct InFlight<N: Extent, R> {
    result: Accumulator<N>,
    right: R,
}

impl<E: Half, N: Extent, K: Extent, R: Lease<Target = SharedTile<E, N, K>>> InFlight<N, R> {
    /// Starts `left * rightᵀ`.
    pub fn product_transposed(left: &impl LeftOperand<E, K>, right: R) -> Self {
        let mut result = Accumulator::<N>::zero();
        let (a, b) = (left.blocks(), right.descriptors(0));
        wgmma::fence();
        for k in 0..K::BLOCKS {
            // SAFETY: the accumulator and the stage are out of reach until `finish`.
            unsafe { N::wgmma::<E, 0, 0>(&mut result.0, a(k), b(0, k), k > 0) }
        }
        wgmma::commit();
        Self { result, right }
    }
}

impl<E: Half, N: Extent, K: Extent, R: Lease<Target = SharedTile<E, K, N>>> InFlight<N, R> {
    /// Starts `leftᵀ * right`. `left` must stay as it is until the product has finished.
    pub fn transposed_product(left: &SharedTile<E, K, Blocks<4>>, right: R) -> Self {
        let mut result = Accumulator::<N>::zero();
        let (a, b) = (left.descriptors(0), right.descriptors(0));
        wgmma::fence();
        for k in 0..K::BLOCKS {
            // SAFETY: the accumulator and the stage are out of reach until `finish`.
            unsafe { N::wgmma::<E, 1, 1>(&mut result.0, Left::Shared(a(k, 0)), b(k, 0), k > 0) }
        }
        wgmma::commit();
        Self { result, right }
    }

    /// Starts `sum + left * right`.
    pub fn add_product(mut sum: Accumulator<N>, left: &impl LeftOperand<E, K>, right: R) -> Self {
        sum.pin();
        let (a, b) = (left.blocks(), right.descriptors(0));
        wgmma::fence();
        for k in 0..K::BLOCKS {
            // SAFETY: the accumulator and the stage are out of reach until `finish`.
            unsafe { N::wgmma::<E, 0, 1>(&mut sum.0, a(k), b(k, 0), true) }
        }
        wgmma::commit();
        Self { result: sum, right }
    }
}

impl<N: Extent, B> InFlight<N, Full<B>> {
    /// [`finish`](Self::finish) for the latest product, but no sooner than `progress`, which must
    /// not be negative, has been computed. Left alone, ptxas waits as early as it can, and the
    /// work that could have run meanwhile does not.
    pub fn finish_after(self, progress: f32) -> Accumulator<N> {
        // This never arrives, but ptxas cannot know that, and keeps the wait behind it.
        self.right.release_if(progress == -1.0);
        self.finish::<0>()
    }
}

impl<N: Extent, R: Lease> InFlight<N, R> {
    /// Waits for the product, ends its lease, and returns it. The `LATER` products that were
    /// started after it go on.
    pub fn finish<const LATER: u32>(mut self) -> Accumulator<N> {
        wgmma::wait::<LATER>();
        self.result.pin();
        self.right.end();
        self.result
    }
}

impl<E, N: Extent> Operand<E, N> {
    /// As [`Accumulator::pin`].
    pub fn pin(&mut self) {
        for block in 0..N::BLOCKS {
            for word in &mut self.0[block] {
                let mut bits = f32::from_bits(*word);
                wgmma::pin(&mut bits);
                *word = bits.to_bits();
            }
        }
    }
}

impl<N: Extent> Accumulator<N> {
    /// Keeps the compiler from moving work on these registers across this point.
    pub fn pin(&mut self) {
        self.for_each(|_, value| wgmma::pin(value));
    }
}
