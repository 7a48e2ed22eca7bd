//! One warp's loads, by `cp.async`. Its K and V have one buffer each, which refills as soon as it
//! has been used. Every start closes a group of copies, so the groups of K and V alternate.

use super::{Config, KvTile, QTile};
use crate::abi::{Problem, View};
use crate::attention::DecodeWork;
use crate::isa::loops::opaque;
use crate::isa::warp::sync_warp;
use crate::isa::{cp_async, thread};
use crate::tile::{Buffer, Copier, Extent};

/// The whole warp must call each function together.
pub struct Loader<'a, C: Config> {
    problem: &'a Problem,
    work: &'a DecodeWork,
    k: KvTile<C>,
    v: KvTile<C>,
}

/// A block of keys, and where each 16 of them are: a batch entry or a page, and a row.
pub struct Block<C: Config> {
    pub first_key: u32,
    places: <C::Keys as Extent>::Array<(u32, u32)>,
}

impl<'a, C: Config> Loader<'a, C> {
    /// # Safety
    /// The two tiles from address `room` on must be this warp's alone.
    pub unsafe fn new(problem: &'a Problem, work: &'a DecodeWork, room: u32) -> Self {
        // SAFETY: the caller's promise is the same.
        let (k, v) = unsafe { (Buffer::at(room), Buffer::at(room + KvTile::<C>::BYTES)) };
        Self { problem, work, k, v }
    }

    /// Finds the block from `first_key` on, which may be past the work's end.
    pub fn locate(&self, first_key: u32) -> Block<C> {
        let (pages, keys) = (&self.problem.pages, self.work.keys);
        let mut places = C::Keys::splat((0, 0));
        for nth in 0..C::Keys::BLOCKS {
            places[nth] = (keys.entry, keys.start + first_key + 16 * nth as u32);
        }
        if pages.table != 0 && first_key < self.work.key_end {
            for nth in 0..C::Keys::BLOCKS {
                places[nth] = pages.locate(keys, opaque(places[nth].1));
            }
        }
        Block { first_key, places }
    }

    /// Starts on the first `block`, and on this warp's part of the queries, which have so many `rows`.
    ///
    /// # Safety
    /// Nothing else may use `q` until [`wait_for_queries`](Self::wait_for_queries).
    pub unsafe fn start_first(&mut self, block: &Block<C>, q: QTile<C>, rows: u32) {
        let (problem, work) = (self.problem, self.work);
        let source = (problem.q.at(work.sequence, 0, work.first_head), problem.q.head_stride);
        let copier = Copier::new(32 * C::TILE.warps);
        // SAFETY: those heads lie within Q, and the caller vouches for the tile.
        unsafe { copier.start_strided((q, 0), source, (rows as i32, problem.dim_qk)) };
        cp_async::commit();
        self.start(self.k, &problem.k, problem.dim_qk, block);
        self.start(self.v, &problem.v, problem.dim_v, block);
    }

    /// Every warp of the block must call it, once.
    pub fn wait_for_queries(&self) {
        cp_async::wait::<2>();
        thread::sync_threads();
    }

    /// Calls `multiply` once K's block is there, and then starts on the `next`.
    pub fn use_keys(&mut self, next: &Block<C>, multiply: impl FnOnce(KvTile<C>)) {
        use_oldest(|| multiply(self.k));
        self.start(self.k, &self.problem.k, self.problem.dim_qk, next);
    }

    /// The same for V, which must take turns with it.
    pub fn use_values(&mut self, next: &Block<C>, multiply: impl FnOnce(KvTile<C>)) {
        use_oldest(|| multiply(self.v));
        self.start(self.v, &self.problem.v, self.problem.dim_v, next);
    }

    /// Starts on a `block`, if the work has it. Rows past the work's end become zeros.
    fn start(&mut self, tile: KvTile<C>, view: &View, columns: u32, block: &Block<C>) {
        let rows = self.work.key_end as i32 - block.first_key as i32;
        if rows > 0 {
            for nth in 0..C::Keys::BLOCKS {
                let ((entry, row), first_row) = (block.places[nth], 16 * nth as u32);
                let source = (view.at(entry, row, self.work.kv_head), view.row_stride);
                let size = (rows - first_row as i32, columns);
                // SAFETY: the work's keys lie within the tensor, each 16 of them within one page.
                // The tile is not in use.
                unsafe { Copier::new(32).start_strided((tile, first_row), source, size) }
            }
        }
        cp_async::commit();
    }
}

/// Calls `read` once the older of the two groups in flight has come, and lets all lanes finish that.
fn use_oldest(read: impl FnOnce()) {
    cp_async::wait::<1>();
    sync_warp();
    read();
    sync_warp();
}
