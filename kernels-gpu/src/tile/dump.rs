//! Accumulators in global memory, for many warps to add to. A *dump* keeps the order of the
//! registers, so that every access of a warp is contiguous.
//!
//! A dump is a run of [`DUMP_COLUMN_BYTES`] for each column, and may be cut at any multiple of 16
//! columns. The whole warp must call each function together.

use core::marker::PhantomData;

use super::{Accumulator, Buffer, Empty, Extent, Full, unrolled};
use crate::isa::global::{self, Word};
use crate::isa::warp::{lane_id, sync_warp};
use crate::isa::{barrier, shared, thread, tma};

/// One `f32` for each of 16 rows.
pub const DUMP_COLUMN_BYTES: u32 = 64;

/// How many of a thread's elements are adjacent: as many as one instruction can add. A dump thus
/// means nothing to a kernel for the other target.
const RUN: usize = if cfg!(target_feature = "sm_90") { 4 } else { 1 };

/// Where this thread's first element lies.
fn own_offset() -> u32 {
    4 * RUN as u32 * lane_id()
}

/// How far after that its `i`th element of a block of columns lies.
fn offset(block: usize, i: usize) -> u32 {
    let run_start = i / RUN * RUN;
    4 * (256 * block + 32 * run_start + (i - run_start)) as u32
}

impl<N: Extent> Accumulator<N> {
    /// Reads a dump of at most `columns`. The others are zeros.
    ///
    /// # Safety
    /// The dump must be readable, and aligned to 16 bytes.
    pub unsafe fn from_dump(dump: u64, columns: u32) -> Self {
        let (mut tile, own) = (Self::zero(), dump + own_offset() as u64);
        for block in 0..N::BLOCKS {
            let at = |i| own + offset(block, i) as u64;
            if 16 * (block as u32) < columns {
                // SAFETY: the caller vouches for the dump.
                tile.0[block] = unsafe {
                    if RUN == 4 {
                        let halves: [[f32; 4]; 2] = [Word::load(at(0)), Word::load(at(4))];
                        unrolled(|i| halves[i / 4][i % 4])
                    } else {
                        unrolled(|i| f32::load(at(i)))
                    }
                };
            }
        }
        tile
    }

    /// Writes a dump of at most `columns`.
    ///
    /// # Safety
    /// The dump must be aligned to 16 bytes, and this warp's to write.
    pub unsafe fn to_dump(&self, dump: u64, columns: u32) {
        // SAFETY: the caller vouches for the dump.
        self.for_each_run(
            dump,
            columns,
            |to, four| unsafe { four.store(to) },
            |to, one| unsafe { one.store(to) },
        );
    }

    /// Adds to a dump of at most `columns`, each element atomically.
    ///
    /// # Safety
    /// The dump must be aligned to 16 bytes, and meanwhile only be added to.
    pub unsafe fn add_to_dump(&self, dump: u64, columns: u32) {
        // SAFETY: the caller vouches for the dump.
        self.for_each_run(
            dump,
            columns,
            |to, four| unsafe { global::add_four(to, four) },
            |to, one| unsafe { global::add(to, one) },
        );
    }

    /// Hands each run of the first `columns`, and its address in `dump`, to the function for its length.
    fn for_each_run(
        &self,
        dump: u64,
        columns: u32,
        of_four: impl Fn(u64, [f32; 4]),
        of_one: impl Fn(u64, f32),
    ) {
        let own = dump + own_offset() as u64;
        self.for_each_four(|block, first, four| {
            let at = |i| own + offset(block, first + i) as u64;
            match RUN {
                _ if 16 * block as u32 >= columns => {}
                4 => of_four(at(0), four),
                _ => (0..4).for_each(|i| of_one(at(i), four[i])),
            }
        });
    }

    fn for_each_four(&self, mut visit: impl FnMut(usize, usize, [f32; 4])) {
        for block in 0..N::BLOCKS {
            let [a, b, c, d, e, f, g, h] = self.0[block];
            visit(block, 0, [a, b, c, d]);
            visit(block, 4, [e, f, g, h]);
        }
    }
}

/// Room for a warpgroup's accumulator, from where another warpgroup can take it, or TMA can add it
/// to four dumps.
#[derive(Clone, Copy)]
pub struct Outbox<N>(u32, PhantomData<N>);

impl<N: Extent> Buffer for Outbox<N> {
    const BYTES: u32 = 4 * Self::WARP_BYTES;
    const ALIGN: u32 = 128;

    unsafe fn at(address: u32) -> Self {
        Self(address, PhantomData)
    }
}

impl<N: Extent> Outbox<N> {
    const WARP_BYTES: u32 = N::LEN * DUMP_COLUMN_BYTES;

    /// Where this thread's first element lies.
    fn own(&self) -> u32 {
        self.0 + thread::thread_idx_x() / 32 % 4 * Self::WARP_BYTES + own_offset()
    }
}

impl<N: Extent> Empty<Outbox<N>> {
    /// Hands this warp's rows to the reader.
    pub fn send(self, tile: &Accumulator<N>) {
        let own = self.own();
        // SAFETY: the stage is the warpgroup's to fill, and these bytes are this thread's.
        tile.for_each_four(|block, first, four| unsafe {
            shared::store(own + offset(block, first), four)
        });
        self.publish();
    }
}

impl<N: Extent> Full<Outbox<N>> {
    /// Takes what this thread's counterpart sent.
    pub fn take(self) -> Accumulator<N> {
        let (mut tile, own) = (Accumulator::<N>::zero(), self.own());
        for block in 0..N::BLOCKS {
            // SAFETY: the stage has been filled, and stays so until it is released.
            let halves: [[f32; 4]; 2] =
                unrolled(|half| unsafe { shared::load(own + offset(block, 4 * half)) });
            tile.0[block] = unrolled(|i| halves[i / 4][i % 4]);
        }
        sync_warp();
        self.release();
        tile
    }

    /// Starts [adding](Accumulator::add_to_dump) at most `columns` of each warp `w` to the dump at
    /// `dump(w)`, and releases the stage once they have left it. [`flush_outboxes`] waits for the rest.
    ///
    /// If it `is_first`, it overwrites the dumps instead.
    ///
    /// # Safety
    /// As for that function. If it is first, nothing else may access the dumps until the flush.
    pub unsafe fn add_to_dumps(self, dump: impl Fn(u32) -> u64, columns: u32, is_first: bool) {
        // One fence here spares each writer its own.
        barrier::fence_async_proxy();
        if lane_id() == 0 && columns > 0 {
            let bytes = columns.min(N::LEN) * DUMP_COLUMN_BYTES;
            for warp in 0..4 {
                let (to, from) = (dump(warp), self.0 + warp * Outbox::<N>::WARP_BYTES);
                // SAFETY: the caller vouches for the dump, and we hold the stage until it is read.
                unsafe {
                    if is_first { tma::store(to, from, bytes) } else { tma::add(to, from, bytes) }
                }
            }
        }
        sync_warp();
        tma::commit();
        tma::wait_until_read();
        self.release();
    }
}

/// Waits until all that this warp has sent from outboxes has been added.
pub fn flush_outboxes() {
    tma::wait_until_written();
    tma::fence_global();
}
