//! Passing registers from the threads of one warpgroup to their counterparts in another.

use core::marker::PhantomData;

use super::{Accumulator, Buffer, Empty, Extent, Full};
use crate::isa::{shared, thread, warp};

/// Room for a warpgroup's accumulator of `N` columns, and four more numbers from each thread.
#[derive(Clone, Copy)]
pub struct Handover<N>(u32, PhantomData<N>);

impl<N: Extent> Buffer for Handover<N> {
    const BYTES: u32 = (Accumulator::<N>::OCTETS as u32 + 1) * 128 * 16;
    const ALIGN: u32 = 16;

    unsafe fn at(address: u32) -> Self {
        Self(address, PhantomData)
    }
}

impl<N: Extent> Handover<N> {
    /// Where this thread's `nth` four numbers are.
    fn slot(&self, nth: usize) -> u32 {
        self.0 + 16 * (128 * nth as u32 + thread::thread_idx_x() % 128)
    }
}

impl<N: Extent> Empty<Handover<N>> {
    /// Hands over this warp's part. The whole warp must call it.
    pub fn send(self, notes: [f32; 4], tile: &Accumulator<N>) {
        // SAFETY: the stage is ours to fill, and each thread has slots of its own.
        let store = |nth, numbers: [f32; 4]| unsafe { shared::store(self.slot(nth), numbers) };
        store(0, notes);
        for octet in 0..Accumulator::<N>::OCTETS {
            let ([a, b], [c, d]) = (tile.pair(0, octet), tile.pair(1, octet));
            store(1 + octet, [a, b, c, d]);
        }
        self.publish();
    }
}

impl<N: Extent> Full<Handover<N>> {
    /// Takes what this thread's counterpart sent. The whole warp must call it.
    pub fn take(self) -> ([f32; 4], Accumulator<N>) {
        // SAFETY: the stage has been filled, and stays so until it is released.
        let load = |nth| unsafe { shared::load::<[f32; 4]>(self.slot(nth)) };
        let (notes, mut tile) = (load(0), Accumulator::<N>::zero());
        for block in 0..N::BLOCKS {
            let ([a, b, c, d], [e, f, g, h]) = (load(1 + 2 * block), load(2 + 2 * block));
            tile.0[block] = [a, b, c, d, e, f, g, h];
        }
        warp::sync_warp();
        self.release();
        (notes, tile)
    }
}
