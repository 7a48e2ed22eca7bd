//! Asynchronous products of 64-row tiles. A whole warpgroup must call each function together.

use core::marker::PhantomData;
use core::ops::Deref;

use super::{Accumulator, Blocks, Extent, Full, Operand, SharedTile};
use crate::isa::wgmma::{self, Left};
use crate::isa::{Half, Stored, loops, math};

/// 64 rows by `K` columns of `E`, in the registers of four warps or in shared memory.
pub trait LeftOperand<E, K> {
    /// The columns of one instruction, by the index of their first block of 16.
    fn blocks(&self) -> impl Fn(usize) -> Left;
}

impl<E: Half, K: Extent> LeftOperand<E, K> for Operand<E, K> {
    fn blocks(&self) -> impl Fn(usize) -> Left {
        |block| Left::Registers(self.0[block])
    }
}

impl<E: Stored, K: Extent> LeftOperand<E, K> for SharedTile<E, Blocks<4>, K> {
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
/// that early. It borrows its left operand and owns the lease `R` of its right one, so nothing can
/// overwrite those early.
#[must_use]
pub struct InFlight<'left, N: Extent, R> {
    result: Accumulator<N>,
    left: PhantomData<&'left ()>,
    right: R,
}

impl<'l, E: Stored, N: Extent, K: Extent, R: Lease<Target = SharedTile<E, N, K>>>
    InFlight<'l, N, R>
{
    /// Starts `left * rightᵀ`.
    pub fn product_transposed(left: &'l impl LeftOperand<E, K>, right: R) -> Self {
        Self::product_with_part(left, right, 0)
    }
}

impl<'l, E: Stored, N: Extent, M: Extent, K: Extent, R: Lease<Target = SharedTile<E, M, K>>>
    InFlight<'l, N, R>
{
    /// Starts `left * partᵀ`, for the `nth` part of `N` rows of `right`.
    pub fn product_with_part(left: &'l impl LeftOperand<E, K>, right: R, nth: usize) -> Self {
        assert!(nth < M::BLOCKS / N::BLOCKS);
        let mut result = Accumulator::<N>::zero();
        let (a, b) = (left.blocks(), right.descriptors(0));
        wgmma::fence();
        for step in 0..K::LEN as usize / E::DEPTH {
            let k = step * (E::DEPTH / 16);
            // SAFETY: the accumulator and the stage are out of reach until `finish`.
            unsafe { N::wgmma::<E, 0, 0>(&mut result.0, a(k), b(nth * N::BLOCKS, k), k > 0) }
        }
        wgmma::commit();
        Self { result, left: PhantomData, right }
    }
}

impl<'l, E: Half, N: Extent, K: Extent, R: Lease<Target = SharedTile<E, K, N>>> InFlight<'l, N, R> {
    /// Starts `leftᵀ * right`.
    pub fn transposed_product(left: &'l SharedTile<E, K, Blocks<4>>, right: R) -> Self {
        let mut result = Accumulator::<N>::zero();
        let (a, b) = (left.descriptors(0), right.descriptors(0));
        wgmma::fence();
        for k in 0..K::BLOCKS {
            // SAFETY: the accumulator and the stage are out of reach until `finish`.
            unsafe { N::wgmma::<E, 1, 1>(&mut result.0, Left::Shared(a(k, 0)), b(k, 0), k > 0) }
        }
        wgmma::commit();
        Self { result, left: PhantomData, right }
    }

    /// Starts `sum + left * right`.
    pub fn add_product(
        mut sum: Accumulator<N>,
        left: &'l impl LeftOperand<E, K>,
        right: R,
    ) -> Self {
        sum.pin();
        let (a, b) = (left.blocks(), right.descriptors(0));
        wgmma::fence();
        for k in 0..K::BLOCKS {
            // SAFETY: the accumulator and the stage are out of reach until `finish`.
            unsafe { N::wgmma::<E, 0, 1>(&mut sum.0, a(k), b(k, 0), true) }
        }
        wgmma::commit();
        Self { result: sum, left: PhantomData, right }
    }
}

impl<N: Extent, B> InFlight<'_, N, Full<B>> {
    /// [`finish`](Self::finish), but no sooner than `progress` has been computed. Left alone, ptxas
    /// waits as early as it can, and the work that could have run meanwhile does not.
    pub fn finish_after(self, progress: f32) -> Accumulator<N> {
        self.right.use_after(progress);
        self.finish()
    }
}

impl<B> Full<B> {
    /// Keeps ptxas from going on to a wait or a barrier until `progress` has been computed.
    pub fn use_after(&self, progress: f32) {
        // SAFETY: this never holds. ptxas does not see that, and keeps what follows behind it.
        unsafe { self.release_if(math::abs(progress) == -1.0) };
    }
}

impl<N: Extent, R: Lease> InFlight<'_, N, R> {
    /// Waits for this and all other products, ends its lease, and returns it.
    pub fn finish(self) -> Accumulator<N> {
        // SAFETY: this leaves none in flight.
        unsafe { self.finish_before::<0>() }
    }

    /// [`finish`](Self::finish), but the latest `LATER` products go on.
    ///
    /// # Safety
    /// At least that many must have been started after this one.
    pub unsafe fn finish_before<const LATER: u32>(mut self) -> Accumulator<N> {
        wgmma::wait::<LATER>();
        self.result.pin();
        self.right.end();
        self.result
    }

    /// Pairs it with a `later` product, so that it can be finished while that goes on.
    ///
    /// # Safety
    /// `later` must be a product that was started after this one.
    pub unsafe fn followed_by<Later>(self, later: Later) -> InOrder<Self, Later> {
        InOrder(self, later)
    }
}

/// Two products in flight, in the order in which they were started.
#[must_use]
pub struct InOrder<First, Second>(First, Second);

impl<N: Extent, R: Lease, Second> InOrder<InFlight<'_, N, R>, Second> {
    /// [Finishes](InFlight::finish) the first, and leaves the second in flight.
    pub fn finish_first(self) -> (Accumulator<N>, Second) {
        // SAFETY: the second was started after it.
        (unsafe { self.0.finish_before::<1>() }, self.1)
    }
}

impl<E, N: Extent> Operand<E, N> {
    /// As [`Accumulator::pin`].
    pub fn pin(&mut self) {
        for block in 0..N::BLOCKS {
            for word in &mut self.0[block] {
                *word = loops::opaque(*word);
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

impl<'l, N: Extent, R: Lease> InFlight<'l, N, R> {
    /// Goes on to add `left * rightᵀ`. Then waits for what was started before, and ends its lease.
    pub fn plus_transposed<E: Half, K: Extent, S: Lease<Target = SharedTile<E, N, K>>>(
        mut self,
        left: &'l impl LeftOperand<E, K>,
        right: S,
    ) -> InFlight<'l, N, S> {
        let (a, b) = (left.blocks(), right.descriptors(0));
        wgmma::fence();
        for k in 0..K::BLOCKS {
            // SAFETY: the accumulator and the stage are out of reach until `finish`.
            unsafe { N::wgmma::<E, 0, 0>(&mut self.result.0, a(k), b(0, k), true) }
        }
        wgmma::commit();
        wgmma::wait::<1>();
        self.right.end();
        InFlight { result: self.result, left: PhantomData, right }
    }
}

impl<'l, E: Half, N: Extent, K: Extent, R: Lease<Target = SharedTile<E, K, N>>> InFlight<'l, N, R> {
    /// [`add_product`](Self::add_product), by instructions of `P` columns: whole panels, that divide
    /// `N`. ptxas refuses one that takes more registers than a thread has at launch.
    pub fn add_product_in_pieces<P: Extent>(
        mut sum: Accumulator<N>,
        left: &'l impl LeftOperand<E, K>,
        right: R,
    ) -> Self {
        const { assert!(N::BLOCKS % P::BLOCKS == 0 && P::LEN % 64 == 0) };
        sum.pin();
        let (a, b) = (left.blocks(), right.descriptors(0));
        let pieces = (&raw mut sum.0).cast::<P::Array<[f32; 8]>>();
        wgmma::fence();
        for k in 0..K::BLOCKS {
            for nth in 0..N::BLOCKS / P::BLOCKS {
                // SAFETY: an array of blocks is an array of pieces. The accumulator and the stage are
                // out of reach until `finish`.
                unsafe {
                    P::wgmma::<E, 0, 1>(&mut *pieces.add(nth), a(k), b(k, nth * P::BLOCKS), true)
                }
            }
        }
        wgmma::commit();
        Self { result: sum, left: PhantomData, right }
    }
}
