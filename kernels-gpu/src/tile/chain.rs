//! A product whose factors arrive piece by piece. A whole warpgroup must call it together.

use core::mem::replace;

use super::{Accumulator, Blocks, Extent, SharedTile};
use crate::isa::Half;
use crate::isa::wgmma::{self, Left};

/// The same `K` columns of both factors.
pub struct Link<E, N, K, L> {
    /// Those of the left factor.
    pub left: SharedTile<E, Blocks<4>, K>,
    /// Those of the right one.
    pub right: SharedTile<E, N, K>,
    /// What keeps them from being overwritten.
    pub lease: L,
}

/// The sum of `left * rightᵀ` over the first `count` links, at least one. Each is started before
/// the last has finished, and its lease goes to `end` as soon as it has.
#[inline(always)]
pub fn chained_product<E: Half, N: Extent, K: Extent, L>(
    count: u32,
    mut link: impl FnMut(u32) -> Link<E, N, K, L>,
    end: impl Fn(L),
) -> Accumulator<N> {
    let mut sum = Accumulator::zero();
    let mut lease = link(0).start(&mut sum, false);
    for nth in 1..count {
        let later = link(nth).start(&mut sum, true);
        wgmma::wait::<1>();
        end(replace(&mut lease, later));
    }
    wgmma::wait::<0>();
    sum.pin();
    end(lease);
    sum
}

impl<E: Half, N: Extent, K: Extent, L> Link<E, N, K, L> {
    #[inline(always)]
    fn start(self, sum: &mut Accumulator<N>, adds: bool) -> L {
        let (a, b) = (self.left.descriptors(0), self.right.descriptors(0));
        wgmma::fence();
        for k in 0..K::BLOCKS {
            // SAFETY: `chained_product` gives up neither the sum nor the lease before it has waited.
            unsafe {
                N::wgmma::<E, 0, 0>(&mut sum.0, Left::Shared(a(0, k)), b(0, k), adds || k > 0)
            }
        }
        wgmma::commit();
        self.lease
    }
}
