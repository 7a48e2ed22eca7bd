//! Asynchronous products of 64-row tiles. A whole warpgroup must call each function together.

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
        let descriptor = self.descriptors();
        move |block| Left::Shared(descriptor(0, block))
    }
}

/// A product that the tensor cores are working on. It owns its accumulator, so nothing can read
/// that early, and the stage `B` of its right operand, so nothing can overwrite that early.
#[must_use]
pub struct InFlight<N: Extent, B> {
    result: Accumulator<N>,
    right: Full<B>,
}

impl<E: Half, N: Extent, K: Extent> InFlight<N, SharedTile<E, N, K>> {
    /// Starts `left * rightᵀ`.
    pub fn product_transposed(
        left: &impl LeftOperand<E, K>,
        right: Full<SharedTile<E, N, K>>,
    ) -> Self {
        let mut result = Accumulator::<N>::zero();
        let (a, b) = (left.blocks(), right.descriptors());
        wgmma::fence();
        for k in 0..K::BLOCKS {
            // SAFETY: the accumulator and the stage are out of reach until `finish`.
            unsafe { N::wgmma::<E, 0>(&mut result.0, a(k), b(0, k), k > 0) }
        }
        wgmma::commit();
        Self { result, right }
    }
}

impl<E: Half, N: Extent, K: Extent> InFlight<N, SharedTile<E, K, N>> {
    /// Starts `sum + left * right`.
    pub fn add_product(
        mut sum: Accumulator<N>,
        left: &impl LeftOperand<E, K>,
        right: Full<SharedTile<E, K, N>>,
    ) -> Self {
        sum.pin();
        let (a, b) = (left.blocks(), right.descriptors());
        wgmma::fence();
        for k in 0..K::BLOCKS {
            // SAFETY: the accumulator and the stage are out of reach until `finish`.
            unsafe { N::wgmma::<E, 1>(&mut sum.0, a(k), b(k, 0), true) }
        }
        wgmma::commit();
        Self { result: sum, right }
    }
}

impl<N: Extent, B> InFlight<N, B> {
    /// Waits for the product, frees its stage, and returns it. The `LATER` products that were
    /// started after it go on.
    pub fn finish<const LATER: u32>(mut self) -> Accumulator<N> {
        wgmma::wait::<LATER>();
        self.result.pin();
        self.right.release();
        self.result
    }
}

impl<N: Extent> Accumulator<N> {
    /// Keeps the compiler from moving work on these registers across this point.
    pub fn pin(&mut self) {
        self.for_each(|_, value| wgmma::pin(value));
    }
}
