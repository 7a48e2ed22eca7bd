//! The two ways in which a warp brings a tile's blocks of K or V into their ring.
//!
//! Either loads the same number of blocks for each key group, and at least one, so that the
//! consumers need no special case.

use core::hint::select_unpredictable;
use core::mem::replace;

use super::Config;
use crate::abi::{Forward, MAX_ROWS, Problem, View};
use crate::attention::{KeyBlocks, Span, Work};
use crate::isa::barrier::MBarrier;
use crate::isa::loops::opaque;
use crate::isa::tma::Map;
use crate::isa::warp::lane_id;
use crate::isa::{Stored, thread};
use crate::tile::{Cluster, Extent, Ring, SharedTile};

fn walk<C: Config>(problem: &Problem, work: &Work) -> (Work, KeyBlocks) {
    let (work, blocks) = work.walk(problem, C::Keys::LEN, C::TILE.listed);
    (work, blocks.in_order_for(C::TILE.scores, problem, &work).in_rounds_of(C::TILE.key_groups))
}

/// Fills `ring` row by row from `view`, for pages that are too small for TMA. Calls `started` with
/// those left after each block. The members of a cluster each load all of it.
pub fn gather<C: Config, E: Stored, D: Extent>(
    Forward { problem, .. }: &Forward,
    work: &Work,
    (view, columns): (&View, u32),
    ring: &mut Ring<SharedTile<E, C::Keys, D>>,
    mut started: impl FnMut(&KeyBlocks),
) {
    let (work, mut blocks) = walk::<C>(problem, work);
    let (pages, head) = (&problem.pages, work.kv_head(problem));
    // Rows past the end repeat the last key. What lies there might be a NaN, which no mask hides.
    let last_key = work.key_end.saturating_sub(1);
    let key = |first_key: u32, group: u32| (first_key + 32 * group + lane_id()).min(last_key);
    let columns = if work.key_begin < work.key_end { columns } else { 0 };
    let look_up = |first_key: u32| {
        // Here and below, addresses that were kept would take more registers than a loader has.
        let keys = Span { entry: opaque(work.keys.entry), ..work.keys };
        let mut numbers = C::Keys::splat(0);
        for group in 0..C::Keys::BLOCKS.div_ceil(2) {
            // SAFETY: the key is one of the sequence's, or 0; a table is never empty.
            numbers[group] = unsafe { pages.entry_for(keys, key(first_key, group as u32)) };
        }
        // Each line of the table is read once, and so would come from memory just when it is needed.
        let later = first_key + 2 * C::Keys::LEN + lane_id() * (C::Keys::LEN / 32);
        // SAFETY: as above.
        unsafe { pages.prefetch(keys, key(later, 0)) };
        numbers
    };
    thread::wait_for_earlier_kernels();
    let mut numbers = look_up(blocks.upcoming());
    let is_roomy = C::TILE.has_roomy_loaders();
    while let Some(first_key) = blocks.next() {
        // With the registers for both, the next block's page numbers arrive behind this one's copies.
        let early = is_roomy.then(|| look_up(blocks.upcoming()));
        let locate = |group| {
            // An index that is no constant would leave a stack frame.
            let mut number = numbers[0];
            for later in 1..C::Keys::BLOCKS.div_ceil(2) {
                number = select_unpredictable(group == later as u32, numbers[later], number);
            }
            let (page, row) = pages.page_and_row(number, key(first_key, group));
            view.at(page, row, opaque(head))
        };
        // SAFETY: page numbers are clamped, so every row is within the tensor.
        unsafe { ring.acquire().gather(columns, is_roomy, locate) };
        numbers = early.unwrap_or_else(|| look_up(blocks.upcoming()));
        started(&blocks);
    }
}

/// Hands `load` each block to copy by TMA, and those left after it. Chunks past the keys are zeros.
pub fn for_each<C: Config>(
    params: &Forward,
    work: &Work,
    map: Map,
    mut load: impl FnMut(Block, &KeyBlocks),
) {
    let (pages, head) = (&params.problem.pages, work.kv_head(&params.problem));
    let map = if work.reads_keys_once(&params.schedule) { map.streaming() } else { map };
    let row_in_block = lane_id() * pages.chunk_rows.get();
    let (work, mut blocks) = walk::<C>(&params.problem, work);
    let mut next_page = pages.look_up(work.keys, blocks.upcoming() + row_in_block);
    while let Some(first_key) = blocks.next() {
        let key = first_key + row_in_block;
        // The next block's page number is on its way while this one waits for a stage.
        let page =
            replace(&mut next_page, pages.look_up(work.keys, blocks.upcoming() + row_in_block));
        let (entry, row) = pages.locate_in(page, work.keys, key);
        // Out of bounds, TMA writes zeros.
        let row = select_unpredictable(key < work.key_end, row, MAX_ROWS);
        let is_past_end = first_key >= work.key_end;
        load(
            Block { first_key, is_past_end, map, row_in_block, source: [row, head, entry] },
            &blocks,
        );
    }
}

/// A block of K or V. Each lane copies one chunk of its rows. There is one chunk for each member of
/// the cluster, unless pages are smaller.
pub struct Block {
    /// Counted within the sequence.
    pub first_key: u32,
    /// Whether it has none of the tile's keys.
    pub is_past_end: bool,
    map: Map,
    /// Where this lane's chunk starts; past the end if it has none.
    row_in_block: u32,
    /// The row, head and batch entry of that chunk.
    source: [u32; 3],
}

impl Block {
    /// The members of `cluster` take the chunks in turn, and copy each to all of them.
    pub fn copy_to<E: Stored, R: Extent, D: Extent>(
        &self,
        tile: SharedTile<E, R, D>,
        done: MBarrier,
        cluster: Cluster,
    ) {
        self.copy_columns(0, tile, done, cluster);
    }

    /// [`copy_to`](Self::copy_to), from `first_column` on.
    pub fn copy_columns<E: Stored, R: Extent, D: Extent>(
        &self,
        first_column: u32,
        tile: SharedTile<E, R, D>,
        done: MBarrier,
        cluster: Cluster,
    ) {
        let [row, head, entry] = self.source;
        // As late as can be, so that the first copy starts the moment that it may.
        thread::wait_for_earlier_kernels();
        if self.row_in_block < R::LEN && cluster.is_dealt(lane_id()) {
            for panel in 0..SharedTile::<E, R, D>::PANELS {
                let to = tile.panel_row(panel, self.row_in_block);
                let column = first_column + panel * SharedTile::<E, R, D>::PANEL_COLUMNS;
                let corner = [column, row, head, entry];
                // SAFETY: the stage is ours to fill, and the box is this lane's part of a panel.
                unsafe {
                    match cluster.blocks {
                        1 => self.map.load_4d(to, corner, done),
                        blocks => self.map.multicast_4d(to, corner, done, (1 << blocks) - 1),
                    }
                }
            }
        }
    }
}
