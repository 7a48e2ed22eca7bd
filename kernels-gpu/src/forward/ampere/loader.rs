//! Brings Q, K and V to shared memory by `cp.async`, with zeros wherever a tile has no data.

use crate::abi::{Forward, View};
use crate::attention::{Span, Work};
use crate::isa::loops::opaque;
use crate::isa::{E4m3, Half};
use crate::tile::{Copier, Extent, SharedTile};
use crate::variants::Ampere;

/// The loads of one work item. All the block's threads must call each function together.
pub struct Loader<'a> {
    params: &'a Forward,
    work: &'a Work,
    /// A constant.
    config: Ampere,
}

impl<'a> Loader<'a> {
    pub fn new(params: &'a Forward, work: &'a Work, config: Ampere) -> Self {
        Self { params, work, config }
    }

    /// Waits until all that has been started has come, and every warp has got this far. `tile` then
    /// holds the block from `first_key` on, if the work has one.
    ///
    /// # Safety
    /// That block must have been the last to be started, and not have been waited for.
    pub unsafe fn wait<E: Half, R: Extent, C: Extent>(
        &self,
        tile: SharedTile<E, R, C>,
        first_key: u32,
    ) {
        if self.config.fp8_cache && first_key < self.work.key_end {
            // SAFETY: the caller's promise is the same.
            return unsafe { Copier::new(self.config.threads()).widen_and_wait(tile) };
        }
        Copier::wait_for_all();
    }

    /// Starts loading the queries.
    ///
    /// # Safety
    /// Nothing else may use `tile` until the next [`wait`](Self::wait).
    pub unsafe fn start_queries<E: Half, R: Extent, C: Extent>(&self, tile: SharedTile<E, R, C>) {
        let (Forward { problem, schedule, .. }, work) = (self.params, self.work);
        let locate = |row| {
            let row = work.row(schedule, row);
            let address =
                problem.q.at(work.queries.entry, work.queries.start + row.query, row.head);
            (address, if row.is_live { problem.dim_qk } else { 0 })
        };
        // SAFETY: a live row lies within Q, and the caller vouches for the tile.
        unsafe { Copier::new(self.config.threads()).start_gathered(tile, locate) }
    }

    /// Starts loading the block of K from `first_key` on, if the work has one.
    ///
    /// # Safety
    /// As for [`start_queries`](Self::start_queries).
    pub unsafe fn start_keys<E: Half, R: Extent, C: Extent>(
        &self,
        tile: SharedTile<E, R, C>,
        first_key: u32,
    ) {
        let problem = &self.params.problem;
        if first_key < self.work.key_end {
            // SAFETY: the block exists, and the caller vouches for the tile.
            unsafe { self.start_block(tile, &problem.k, problem.dim_qk, first_key) }
        }
    }

    /// Starts loading the block of V from `first_key` on.
    ///
    /// # Safety
    /// As for [`start_queries`](Self::start_queries), and the work must have that block.
    pub unsafe fn start_values<E: Half, R: Extent, C: Extent>(
        &self,
        tile: SharedTile<E, R, C>,
        first_key: u32,
    ) {
        let problem = &self.params.problem;
        // SAFETY: the caller's promise is the same.
        unsafe { self.start_block(tile, &problem.v, problem.dim_v, first_key) }
    }

    /// A whole block with no pages, as nearly all are, costs a few instructions a row.
    ///
    /// # Safety
    /// As for [`start_values`](Self::start_values), and `view` must be K or V, with its `columns`.
    unsafe fn start_block<E: Half, R: Extent, C: Extent>(
        &self,
        tile: SharedTile<E, R, C>,
        view: &View,
        columns: u32,
        first_key: u32,
    ) {
        let (problem, work) = (&self.params.problem, self.work);
        // Addresses are found anew for each block, since no registers are free to keep them in.
        let head = opaque(work.kv_head(problem));
        let keys = Span { entry: opaque(work.keys.entry), ..work.keys };
        let in_whole_block =
            |row| (view.at(keys.entry, keys.start + first_key + row, head), columns);
        let in_any_block = |row: u32| {
            let exists = first_key + row < work.key_end;
            let key = if exists { first_key + row } else { first_key };
            let (entry, row) = problem.pages.locate(keys, key);
            (view.at(entry, row, head), if exists { columns } else { 0 })
        };
        // SAFETY: the keys before `key_end` lie within the tensor; the caller vouches for the tile.
        unsafe {
            if problem.pages.table == 0 && first_key + R::LEN <= work.key_end {
                self.start_rows(tile, in_whole_block);
            } else {
                self.start_rows(tile, in_any_block);
            }
        }
    }

    /// # Safety
    /// As for [`Copier::start_gathered`], with rows of the cache's type.
    unsafe fn start_rows<E: Half, R: Extent, C: Extent>(
        &self,
        tile: SharedTile<E, R, C>,
        locate: impl Fn(u32) -> (u64, u32),
    ) {
        let copier = Copier::new(self.config.threads());
        // SAFETY: the caller's promise is the same.
        unsafe {
            match self.config.fp8_cache {
                false => copier.start_gathered(tile, locate),
                true => copier.start_gathered_from::<E4m3, _, _, _>(tile, locate),
            }
        }
    }
}
