//! Brings the operands to shared memory by `cp.async`, with zeros past the end of each sequence.
//!
//! With two stages, each part of the queries loads during the whole part before. With one, it can
//! only load during the product for dQ.

use core::marker::PhantomData;

use crate::abi::{Backward, Strips, View};
use crate::attention::{KeyWork, Span, Statistics};
use crate::backward::{Config, KeyBlock, QueryPart};
use crate::isa::warp::sync_warp;
use crate::isa::{Half, cp_async, thread};
use crate::tile::{Arena, Buffer, Copier, Extent, SharedTile};
use crate::variants::AmpereTile;

/// The block's loads. All its threads must call each function together. The parts of all steps are
/// numbered through, and the work ends before part `parts`.
pub struct Loader<'a, C> {
    params: &'a Backward,
    stages: u32,
    config: PhantomData<C>,
}

impl<'a, C: Config> Loader<'a, C> {
    const IS_DOUBLE: bool = C::TILE.stages == 2;

    pub fn new(params: &'a Backward, arena: &mut Arena) -> Self {
        const { assert!(C::TILE.stages == 1 || Self::IS_DOUBLE) };
        let [_, bytes, _] = AmpereTile(C::TILE).tile_bytes();
        let stages = arena.reserve(bytes, QueryPart::<C>::ALIGN);
        Self { params, stages, config: PhantomData }
    }

    /// Loads the keys and the first part.
    pub fn start(&self, work: &KeyWork, keys: KeyBlock<C>, first_part: u32, parts: u32) {
        let (problem, first, head) = (&self.params.problem, work.first_key, work.kv_head);
        // SAFETY: the tiles are fresh.
        unsafe {
            Self::start_rows(keys.k, &problem.k, problem.dim_qk, work.keys, first, head);
            Self::start_rows(keys.v, &problem.v, problem.dim_v, work.keys, first, head);
        }
        self.start_part(work, first_part, parts);
        Copier::wait_for_all();
    }

    /// Waits for the `nth` part.
    pub fn receive(&self, work: &KeyWork, nth: u32, parts: u32) -> QueryPart<C> {
        // The barrier also shows that no warp still reads the part before.
        Copier::wait_for_all();
        if Self::IS_DOUBLE {
            self.start_part(work, nth + 1, parts);
        }
        self.stage(nth)
    }

    /// Gives up the `nth` part, after a barrier. Only with one stage is that needed.
    pub fn release(&self, work: &KeyWork, nth: u32, parts: u32) {
        if !Self::IS_DOUBLE {
            self.start_part(work, nth + 1, parts);
        }
    }

    fn stage(&self, nth: u32) -> QueryPart<C> {
        // SAFETY: `new` reserved these bytes for this stage.
        unsafe { QueryPart::at(self.stages + nth % C::TILE.stages * QueryPart::<C>::BYTES) }
    }

    /// Starts loading the `nth` part, if there is one, into its stage, which must be free.
    fn start_part(&self, work: &KeyWork, nth: u32, parts: u32) {
        if nth >= parts {
            return;
        }
        let Backward { problem, dout, strips, .. } = self.params;
        let step = work.step(self.params, &C::TILE, nth / C::TILE.parts());
        let (part, row) = (self.stage(nth), nth % C::TILE.parts() * C::Part::LEN);
        let statistics = strips.statistics_at(step.strip + row / Strips::ROWS);
        let (first, offset) = (step.first_query + row, 16 * thread::thread_idx_x());
        // SAFETY: the stage is free, and the workspace is padded to whole blocks.
        unsafe {
            Self::start_rows(part.q, &problem.q, problem.dim_qk, work.queries, first, step.head);
            Self::start_rows(part.dout, dout, problem.dim_v, work.queries, first, step.head);
            if offset < Statistics::<C::Part>::BYTES {
                cp_async::start::<16>(
                    part.statistics.address + offset,
                    statistics + offset as u64,
                    true,
                );
            }
        }
        sync_warp();
    }

    /// Starts loading one head's rows of a sequence from `first` on.
    ///
    /// # Safety
    /// Nothing else may use the tile until it is whole.
    unsafe fn start_rows<E: Half, R: Extent, Dim: Extent>(
        tile: SharedTile<E, R, Dim>,
        view: &View,
        columns: u32,
        span: Span,
        first: u32,
        head: u32,
    ) {
        let start = view.at(span.entry, span.start + first, head);
        let locate = |row| {
            (start + row as u64 * view.row_stride, if first + row < span.len { columns } else { 0 })
        };
        // SAFETY: only rows of the sequence have columns, and the caller vouches for the tile.
        unsafe { Copier::new(32 * C::TILE.warps).start_gathered(tile, locate) }
    }
}
