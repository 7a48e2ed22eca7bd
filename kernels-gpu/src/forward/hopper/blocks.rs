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
use crate::isa::loops::{self, opaque};
use crate::isa::tma::Map;
use crate::isa::warp::lane_id;
use crate::isa::{Stored, thread};
use crate::tile::{Cluster, Extent, Ring, SharedTile};

/// The page numbers that a lane holds: one for every 32 keys.
const MOST_GROUPS: u32 = 8;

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
    let (is_roomy, groups) = (C::TILE.has_roomy_loaders(), C::Keys::LEN.div_ceil(32));
    // A page number arrives only after all the copies that were started before it. So a warp with
    // the registers for it looks up several blocks at once, and as many ahead.
    let at_once = if is_roomy { MOST_GROUPS / groups } else { 1 };
    let look_up = |blocks: &mut KeyBlocks| {
        // Here and below, addresses that were kept would take more registers than a loader has.
        let keys = Span { entry: opaque(work.keys.entry), ..work.keys };
        let (mut numbers, first_key) = ([0; MOST_GROUPS as usize], blocks.upcoming());
        for block in 0..at_once {
            let first_key = blocks.advance();
            for group in 0..groups {
                // SAFETY: the key is one of the sequence's, or 0; a table is never empty.
                numbers[(block * groups + group) as usize] =
                    unsafe { pages.entry_for(keys, key(first_key, group)) };
            }
        }
        // Each line of the table is read once, and so would come from memory just when it is needed.
        let reach = at_once * C::Keys::LEN;
        // SAFETY: as above.
        unsafe { pages.prefetch(keys, key(first_key + 2 * reach + lane_id() * (reach / 32), 0)) };
        numbers
    };
    thread::wait_for_earlier_kernels();
    let mut ahead = blocks.clone();
    let mut numbers = look_up(&mut ahead);
    while !blocks.is_over() {
        let early = is_roomy.then(|| look_up(&mut ahead));
        loops::repeat(at_once, at_once > 1, |block| {
            let Some(first_key) = blocks.next() else { return };
            let locate = |group| {
                // An index that is no constant would leave a stack frame.
                let mut number = numbers[0];
                for later in 1..at_once * groups {
                    let is_own = block * groups + group == later;
                    number = select_unpredictable(is_own, numbers[later as usize], number);
                }
                let (page, row) = pages.page_and_row(number, key(first_key, group));
                view.at(page, row, opaque(head))
            };
            // SAFETY: page numbers are clamped, so every row is within the tensor.
            unsafe { ring.acquire().gather(columns, is_roomy, locate) };
            started(&blocks);
        });
        numbers = early.unwrap_or_else(|| look_up(&mut blocks.clone()));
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
