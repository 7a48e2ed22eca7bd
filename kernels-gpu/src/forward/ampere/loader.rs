//! Brings Q, K and V to shared memory by `cp.async`, ahead of their use.
//!
//! With one stage, V loads during `Q Kᵀ`, and the next K during the product with V. With two, both
//! load during the whole step before, which also saves one of a step's two barriers.

use core::marker::PhantomData;

use super::{Config, KTile, QTile, VTile};
use crate::abi::{Forward, Problem, View};
use crate::attention::Work;
use crate::isa::warp::sync_warp;
use crate::isa::{cp_async, thread};
use crate::tile::{Arena, Buffer, Copier, Extent, SharedTile};

/// The block's loads. All its threads must call each function together.
pub struct Loader<'a, C: Config> {
    queries: QTile<C>,
    keys: Stream<'a, C, C::DimQk>,
    values: Stream<'a, C, C::DimV>,
    /// Where the current block of keys starts.
    first_key: u32,
    key_end: u32,
    /// The stage that holds the current block.
    stage: u32,
}

impl<'a, C: Config> Loader<'a, C> {
    const IS_DOUBLE: bool = C::TILE.stages == 2;

    /// Starts loading the queries and the first block. Work without keys gets one block of zeros,
    /// so that nothing else needs a special case.
    pub fn start(params: &'a Forward, work: &'a Work, mut arena: Arena) -> Self {
        const { assert!(C::TILE.stages == 1 || Self::IS_DOUBLE) };
        let problem = &params.problem;
        let loader = Self {
            queries: arena.take(),
            keys: Stream::new(problem, work, &problem.k, problem.dim_qk, &mut arena),
            values: Stream::new(problem, work, &problem.v, problem.dim_v, &mut arena),
            first_key: work.key_begin,
            key_end: work.key_end,
            stage: 0,
        };
        loader.start_block(loader.first_key, 0);
        let locate = |row| {
            let row = work.row(&params.schedule, row);
            let query = work.queries.start + row.query;
            let columns = if row.is_live { problem.dim_qk } else { 0 };
            (problem.q.at(work.queries.entry, query, row.head), columns)
        };
        // SAFETY: a live row lies within Q, and the tile is fresh.
        unsafe { copier::<C>().start_gathered(loader.queries, locate) }
        loader
    }

    /// Waits for Q.
    pub fn queries(&self) -> QTile<C> {
        wait_for_all();
        self.queries
    }

    /// Where the current block of keys starts.
    pub fn first_key(&self) -> u32 {
        self.first_key
    }

    /// Waits for the current block's K.
    pub fn keys(&self) -> KTile<C> {
        // The barrier also shows that no warp still reads the block before.
        wait_for_all();
        if Self::IS_DOUBLE {
            self.start_next_block();
        } else {
            self.values.start(self.first_key, 0);
        }
        self.keys.tile(self.stage)
    }

    /// Gives up the current block's K, and waits for its V.
    pub fn values(&self) -> VTile<C> {
        if !Self::IS_DOUBLE {
            // The barrier also shows that no warp still reads K.
            wait_for_all();
            self.start_next_block();
        }
        self.values.tile(self.stage)
    }

    /// Gives up the current block's V. Returns whether there is another block.
    pub fn advance(&mut self) -> bool {
        (self.first_key, self.stage) = self.next_block();
        self.first_key < self.key_end
    }

    fn next_block(&self) -> (u32, u32) {
        (self.first_key + C::Keys::LEN, (self.stage + 1) % C::TILE.stages)
    }

    fn start_next_block(&self) {
        let (first_key, stage) = self.next_block();
        if first_key < self.key_end {
            self.start_block(first_key, stage);
        }
    }

    /// Starts loading as much of a block as there is room for.
    fn start_block(&self, first_key: u32, stage: u32) {
        self.keys.start(first_key, stage);
        if Self::IS_DOUBLE {
            self.values.start(first_key, stage);
        }
    }
}

/// K or V: where its rows come from, and the stages that they go to.
struct Stream<'a, C, Dim> {
    problem: &'a Problem,
    work: &'a Work,
    view: &'a View,
    columns: u32,
    stages: u32,
    tile: PhantomData<(C, Dim)>,
}

type Tile<C, Dim> = SharedTile<<C as Config>::Element, <C as Config>::Keys, Dim>;

impl<'a, C: Config, Dim: Extent> Stream<'a, C, Dim> {
    fn new(
        problem: &'a Problem,
        work: &'a Work,
        view: &'a View,
        columns: u32,
        arena: &mut Arena,
    ) -> Self {
        let stages = arena.reserve(C::TILE.stages * Tile::<C, Dim>::BYTES, Tile::<C, Dim>::ALIGN);
        Self { problem, work, view, columns, stages, tile: PhantomData }
    }

    fn tile(&self, stage: u32) -> Tile<C, Dim> {
        // SAFETY: `new` reserved these bytes for this stage.
        unsafe { Tile::<C, Dim>::at(self.stages + stage * Tile::<C, Dim>::BYTES) }
    }

    /// Starts loading the block from `first_key` on into a free stage, with zeros past the last key.
    fn start(&self, first_key: u32, stage: u32) {
        let Self { problem, work, view, columns, .. } = *self;
        let head = work.kv_head(problem);
        let in_whole_block =
            |row| (view.at(work.keys.entry, work.keys.start + first_key + row, head), columns);
        let anywhere = |row| {
            let key = first_key + row;
            if key >= work.key_end {
                return (view.address, 0);
            }
            let (entry, row) = problem.pages.locate(work.keys, key);
            (view.at(entry, row, head), columns)
        };
        // SAFETY: the keys before `key_end` lie within the tensor, and the stage is free.
        unsafe {
            if problem.pages.table == 0 && first_key + C::Keys::LEN <= work.key_end {
                copier::<C>().start_gathered(self.tile(stage), in_whole_block);
            } else {
                copier::<C>().start_gathered(self.tile(stage), anywhere);
                sync_warp();
            }
        }
    }
}

fn copier<C: Config>() -> Copier {
    Copier::new(C::TILE.resources().threads)
}

/// Waits until all that the block's threads have started to load has arrived.
fn wait_for_all() {
    cp_async::commit();
    cp_async::wait::<0>();
    thread::sync_threads();
}
