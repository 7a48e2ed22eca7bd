//! Where a sequence's rows are. Every number read from the device is clamped, so that a bad one
//! cannot lead outside the tensors.

use crate::abi::{Divisor, Pages, Sequences};
use crate::isa::global::Word;

/// The rows of one sequence.
#[derive(Clone, Copy, Default)]
pub struct Span {
    /// The batch entry, or the row of the page table, that holds them.
    pub entry: u32,
    /// The first of them in that entry.
    pub start: u32,
    /// How many there are.
    pub len: u32,
}

impl Sequences {
    /// The first row of a packed `sequence`, which may be one past the last.
    pub fn packed_start(&self, sequence: u32) -> u32 {
        read_clamped(self.starts, sequence, self.rows)
    }

    /// How many rows of a cache `sequence` had in use before this call. `used` must be given.
    pub fn used_before_append(&self, sequence: u32) -> u32 {
        read_clamped(self.used, sequence, self.rows)
    }

    /// The sequence that owns a `tile` of batch entry `entry`, and the tile's index in that sequence;
    /// [`tiles_per_entry`](Self::tiles_per_entry) defines the numbering. The index may be past the
    /// sequence's end.
    pub fn find_tile(&self, batch: u32, entry: u32, tile_rows: &Divisor, tile: u32) -> (u32, u32) {
        if self.starts == 0 {
            return (entry, tile);
        }
        let first_tile = |sequence| tile_rows.quotient(self.packed_start(sequence)) + sequence;
        let sequence = last_where(batch, |sequence| first_tile(sequence) <= tile);
        // Before the first sequence's start this wraps, to a tile that no sequence has.
        (sequence, tile.wrapping_sub(first_tile(sequence)))
    }

    /// Whether `row` of batch entry `entry` belongs to a sequence. There must be no `entry_of`.
    pub fn covers(&self, batch: u32, entry: u32, row: u32) -> bool {
        let starts_before = |sequence| self.packed_start(sequence) <= row;
        let span =
            self.span(if self.starts == 0 { entry } else { last_where(batch, starts_before) });
        row.wrapping_sub(span.start) < span.len
    }

    /// Finds `sequence`, which must be below the batch size.
    pub fn span(&self, sequence: u32) -> Span {
        let (mut entry, mut start, mut len) = (sequence, 0, self.rows);
        if self.starts != 0 {
            (entry, start) = (0, self.packed_start(sequence));
            len = self.packed_start(sequence + 1).saturating_sub(start);
        }
        if self.entry_of != 0 {
            entry = read_clamped(self.entry_of, sequence, self.entries - 1);
        }
        if self.used != 0 {
            len = len.min(read_clamped(self.used, sequence, len) + self.appended);
        }
        if self.left_padding != 0 {
            let padding = read_clamped(self.left_padding, sequence, len);
            (start, len) = (start + padding, len - padding);
        }
        Span { entry, start, len: len.min(self.longest) }
    }
}

impl Pages {
    /// The batch index and the row at which K and V hold `key`, which must be below `keys.len`.
    pub fn locate(&self, keys: Span, key: u32) -> (u32, u32) {
        if self.table == 0 {
            return (keys.entry, keys.start + key);
        }
        let (page, row) = self.rows.div_rem(key);
        let pages = self.table + keys.entry as u64 * self.table_stride;
        (read_clamped(pages, page, self.count - 1), row)
    }
}

/// The last index below `count` for which `holds`, or else 0, by bisection.
fn last_where(count: u32, holds: impl Fn(u32) -> bool) -> u32 {
    let (mut low, mut high) = (0, count);
    while high - low > 1 {
        let middle = (low + high) / 2;
        if holds(middle) { low = middle } else { high = middle }
    }
    low
}

fn read_clamped(array: u64, index: u32, most: u32) -> u32 {
    // SAFETY: the host checked that each array has an element for every index used here.
    let value = unsafe { i32::load(array + 4 * index as u64) };
    (value.max(0) as u32).min(most)
}
