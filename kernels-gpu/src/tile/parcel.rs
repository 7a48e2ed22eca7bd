//! Passing a block's weights, or a few registers, from one warpgroup to several others.

use super::{Blocks, Buffer, Empty, Full, Operand, Rows, SharedTile, unrolled};
use crate::isa::{Half, barrier, shared, thread, warp};
use crate::variants::Wide;

/// A tile of 64 by 64 weights, followed by two numbers from each thread.
#[derive(Clone, Copy)]
pub struct Parcel(u32);

type Weights<E> = SharedTile<E, Blocks<4>, Blocks<4>>;

impl Buffer for Parcel {
    const BYTES: u32 = Wide::PARCEL_BYTES;
    const ALIGN: u32 = 1024;

    unsafe fn at(address: u32) -> Self {
        Self(address)
    }
}

impl Parcel {
    /// The weights, for the tensor cores to read.
    pub fn weights<E: Half>(&self) -> Weights<E> {
        // SAFETY: the parcel starts with them.
        unsafe { Weights::at(self.0) }
    }

    fn own_notes(&self) -> u32 {
        self.0 + Self::BYTES - 128 * 8 + 8 * own_place()
    }

    /// Where this thread's vectors are, in place of the weights.
    fn own_vectors(&self) -> Rows<u32> {
        unrolled(|nth| self.0 + 16 * (128 * nth as u32 + own_place()))
    }
}

fn own_place() -> u32 {
    thread::thread_idx_x() % 128
}

/// The whole warp must call each of these.
impl Empty<Parcel> {
    /// Sends this warp's rows of the weights, and a number for each.
    pub fn send_weights<E: Half>(self, weights: &Operand<E, Blocks<4>>, notes: Rows<f32>) {
        // SAFETY: the stage is ours to fill, and each warp has rows of its own.
        unsafe {
            self.weights().store_rows(own_place() / 32 * 16, 0, weights);
            shared::store(self.own_notes(), notes);
        }
        barrier::fence_async_proxy();
        self.publish();
    }

    /// Sends four words for each of this thread's rows.
    pub fn send_words(self, words: Rows<[u32; 4]>) {
        for (slot, words) in self.own_vectors().into_iter().zip(words) {
            // SAFETY: the stage is ours to fill, and each thread has slots of its own.
            unsafe { shared::store(slot, words) }
        }
        self.publish();
    }
}

/// What this thread's counterpart sent. The whole warp must call each of these.
impl Full<Parcel> {
    /// The numbers that came with [weights](Empty::send_weights).
    pub fn notes(&self) -> Rows<f32> {
        // SAFETY: the stage has been filled, and stays so until it is released.
        let notes = unsafe { shared::load(self.own_notes()) };
        warp::sync_warp();
        notes
    }

    /// The [words](Empty::send_words).
    pub fn words(&self) -> Rows<[u32; 4]> {
        // SAFETY: as above.
        let words = unrolled(|nth| unsafe { shared::load(self.own_vectors()[nth]) });
        warp::sync_warp();
        words
    }
}
