//! Reading a [`BlockMask`]: which tiles to visit, and which of their scores to hide.
//!
//! A line's kept tiles, laid end to end, are a shorter sequence. A column's index in that is its
//! *place*. A kernel walks over a range of places as it would over a range of columns, and so
//! splits it, or shares it out, in the same way.

use core::ops::Range;

use crate::abi::{BlockMask, TileLists};
use crate::isa::global::Word;
use crate::isa::loops::{keep_rolled, opaque};
use crate::isa::warp::{lane_id, sync_warp, warp_vote_any};
use crate::tile::{Accumulator, Extent, Rows, per_row, uniform, warp_sum};

const TILE: u32 = BlockMask::TILE;

/// The columns that one step visits.
#[derive(Clone, Copy)]
pub struct Columns {
    /// The first of them.
    pub first: u32,
    /// The slot of their tile, or [`BlockMask::FULL`]. Known at compile time to be none in a kernel
    /// that takes no block mask.
    pub(super) slot: Option<u32>,
}

impl From<u32> for Columns {
    fn from(first: u32) -> Self {
        Self { first, slot: None }
    }
}

/// The kept tiles of one line.
#[derive(Clone, Copy)]
pub(super) struct TileList {
    entries: u64,
}

impl TileList {
    /// The columns from `place` on, which must be below the end of some [`TileLists::places`].
    /// They start no later than `limit`.
    pub fn columns_at(self, place: u32, limit: u32) -> Columns {
        let [tile, slot] = self.entry(place / TILE);
        Columns { first: (tile.wrapping_mul(TILE) | (place % TILE)).min(limit), slot: Some(slot) }
    }

    fn entry(self, nth: u32) -> [u32; 2] {
        // SAFETY: places end with the line's count, which is clamped to its room.
        unsafe { Word::load(self.entries + nth as u64 * TileLists::ENTRY_BYTES as u64) }
    }
}

impl TileLists {
    /// The number of the line that has `row`, which the mask must cover.
    pub(super) fn line(&self, sequence: u32, head: u32, row: u32) -> u32 {
        sequence * self.batch_lines + head * self.head_lines + row / TILE
    }

    pub(super) fn list(&self, line: u32) -> TileList {
        TileList { entries: self.entries + (line * self.width) as u64 * Self::ENTRY_BYTES as u64 }
    }

    /// The row to work on in place of `row`, so that the longest lines go first. `turn` says how
    /// many lines come before a line in the kernel's usual order, which must cover the whole plane.
    pub(super) fn longest_first(
        &self,
        [sequence, head, row]: [u32; 3],
        turn: impl Fn(u32) -> u32,
    ) -> u32 {
        let at = self.line(sequence, head, 0) + turn(row / TILE).min(self.lines - 1);
        // SAFETY: the index is one of the plane's.
        let line = unsafe { u32::load(self.order + 4 * at as u64) };
        line.min(self.lines - 1) * TILE + row % TILE
    }

    /// The places of those of `columns` that a line keeps, from a multiple of `block` on. The whole
    /// warp must call it.
    pub(super) fn places(&self, line: u32, columns: Range<u32>, block: u32) -> Range<u32> {
        // SAFETY: each line has a count.
        let count = unsafe { u32::load(self.counts + 4 * line as u64) }.min(self.width);
        let (mut nth, mut start, mut end) = (lane_id(), 0, 0);
        while nth < count {
            keep_rolled();
            let first = self.list(line).entry(nth)[0].wrapping_mul(TILE);
            let kept_before = |column: u32| column.saturating_sub(first).min(TILE);
            start += kept_before(columns.start / block * block);
            end += kept_before(columns.end);
            nth += 32;
        }
        sync_warp();
        let total = |own: u32| uniform(warp_sum(own as f32) as u32);
        let (start, end) = (total(start), total(end));
        start..if columns.is_empty() { start } else { end }
    }

    /// If the tile of `columns` is partial, sets the scores that it hides from a thread's `rows` to
    /// `filler`. The whole warp must call it.
    pub(super) fn fill_hidden<N: Extent>(
        &self,
        scores: &mut Accumulator<N>,
        rows: impl FnOnce() -> Rows<u32>,
        columns: Columns,
        filler: f32,
    ) {
        let Some(slot) = columns.slot else { return };
        if !warp_vote_any(slot != BlockMask::FULL) {
            return;
        }
        let (tile, rows) =
            (self.bits + slot.min(self.slots - 1) as u64 * self.slot_bytes as u64, rows());
        let kept = per_row(|row| {
            // Nothing is computed ahead of the branch, where it would take registers from every block.
            let offset = opaque(rows[row]) % TILE * Self::ROW_BYTES + lane_id() % 4 * 4;
            // SAFETY: the slot is clamped, and the word lies within it.
            let word = unsafe { u32::load(tile + offset as u64) };
            if N::LEN == TILE { word } else { word >> (columns.first % TILE / 4) }
        });
        scores.for_each(|at, score| {
            *score = if kept[at.row] & 1 << at.index != 0 { *score } else { filler };
        });
    }
}

impl BlockMask {
    /// Where the keys end that a `query` keeps before the block from `key` on, to a whole tile.
    pub(super) fn end_of_earlier_keys(&self, [sequence, head, query]: [u32; 3], key: u32) -> u32 {
        if !key.is_multiple_of(TILE) {
            return key;
        }
        let lists = &self.by_queries;
        let tile = lists.line(sequence, head, query) * lists.width + key / TILE;
        // SAFETY: the mask covers the query and the key.
        let tiles = unsafe { u16::load(self.earlier + 2 * tile as u64) };
        (tiles as u32 * TILE).min(key)
    }
}
