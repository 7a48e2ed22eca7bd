//! Where a sequence's rows are. Every number read from the device is clamped, so that a bad one
//! cannot lead outside the tensors.

use crate::abi::{Divisor, Pages, Problem, Rotary, Sequences};
use crate::isa::global::{self, Word};

/// The rows of one sequence.
#[derive(Clone, Copy, Default, PartialEq)]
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

    /// The batch entry, or the row of the page table, that `sequence` may write to, and its first
    /// free row. Reads are clamped, but a write that was would land in another sequence.
    pub fn free_place(&self, sequence: u32) -> Option<(u32, u32)> {
        let entry =
            if self.entry_of == 0 { sequence } else { read(self.entry_of, sequence) as u32 };
        let row = read(self.used, sequence) as u32;
        (entry < self.entries && row < self.rows).then_some((entry, row))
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
        self.owner(batch, entry, row).is_some()
    }

    /// The sequence that [covers](Self::covers) the row, and the row's index in it.
    pub fn owner(&self, batch: u32, entry: u32, row: u32) -> Option<(u32, u32)> {
        let starts_before = |sequence| self.packed_start(sequence) <= row;
        let sequence = if self.starts == 0 { entry } else { last_where(batch, starts_before) };
        let span = self.span(sequence);
        let index = row.wrapping_sub(span.start);
        (index < span.len).then_some((sequence, index))
    }

    /// The rows that this call has appended to `sequence`.
    fn appended_to(&self, sequence: u32) -> u32 {
        if self.appended_starts == 0 {
            return self.appended;
        }
        let start = |sequence| read_clamped(self.appended_starts, sequence, self.appended);
        start(sequence + 1).saturating_sub(start(sequence))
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
            len = len.min(read_clamped(self.used, sequence, len) + self.appended_to(sequence));
        }
        if self.left_padding != 0 {
            let padding = read_clamped(self.left_padding, sequence, len);
            (start, len) = (start + padding, len - padding);
        }
        Span { entry, start, len: len.min(self.longest) }
    }
}

impl Problem {
    /// The same problem, if the host knows where all its rows are. The compiler can then see that
    /// too, and leaves out the code for lengths and pages.
    pub fn if_dense(&self) -> Option<Self> {
        let Self { queries, keys, pages, .. } = *self;
        let dense = |rows| Sequences { starts: 0, used: 0, left_padding: 0, entry_of: 0, ..rows };
        let is_dense = !(queries.is_on_device() | keys.is_on_device()) & (pages.table == 0);
        let (queries, keys, pages) = (dense(queries), dense(keys), Pages { table: 0, ..pages });
        is_dense.then_some(Self { queries, keys, pages, ..*self })
    }
}

impl Pages {
    /// The batch index and the row at which K and V hold `key`, which must be below `keys.len`.
    pub fn locate(&self, keys: Span, key: u32) -> (u32, u32) {
        self.locate_in(self.look_up(keys, key), keys, key)
    }

    /// [`locate`](Self::locate) for a write: nowhere, if the table names no page.
    pub fn locate_strictly(&self, keys: Span, key: u32) -> Option<(u32, u32)> {
        let page = self.look_up(keys, key);
        (self.table == 0 || (page as u32) < self.count).then(|| self.locate_in(page, keys, key))
    }

    /// The table's entry for `key`, or for the last key if that comes first. It is unchecked, so
    /// that nothing has to wait for it yet.
    pub fn look_up(&self, keys: Span, key: u32) -> i32 {
        if self.table == 0 || keys.len == 0 {
            return 0;
        }
        // SAFETY: a row of the table has an entry for each of a sequence's keys.
        unsafe { self.entry_for(keys, key.min(keys.len - 1)) }
    }

    /// [`look_up`](Self::look_up) where there is a table, without the clamp.
    ///
    /// # Safety
    /// The table must be wide enough for `key`.
    pub unsafe fn entry_for(&self, keys: Span, key: u32) -> i32 {
        // SAFETY: the caller vouches for the key.
        unsafe { i32::load(self.entry_address(keys, key)) }
    }

    /// Starts bringing that entry into L2.
    ///
    /// # Safety
    /// As for [`entry_for`](Self::entry_for).
    pub unsafe fn prefetch(&self, keys: Span, key: u32) {
        // SAFETY: the caller vouches for the key.
        unsafe { global::prefetch(self.entry_address(keys, key)) }
    }

    fn entry_address(&self, keys: Span, key: u32) -> u64 {
        self.table + keys.entry as u64 * self.table_stride + 4 * self.rows.quotient(key) as u64
    }

    /// [`locate`](Self::locate), given what [`look_up`](Self::look_up) found.
    pub fn locate_in(&self, page: i32, keys: Span, key: u32) -> (u32, u32) {
        if self.table == 0 {
            return (keys.entry, keys.start + key);
        }
        self.page_and_row(page, key)
    }

    /// [`locate_in`](Self::locate_in) where there is a table.
    pub fn page_and_row(&self, page: i32, key: u32) -> (u32, u32) {
        (clamp(page, self.count - 1), self.rows.div_rem(key).1)
    }
}

impl Rotary {
    /// The position of the first new key of `sequence`.
    pub fn first_position(&self, sequence: u32) -> u32 {
        read_clamped(self.first_positions, sequence, self.positions)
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

fn read(array: u64, index: u32) -> i32 {
    // SAFETY: the host checked that each array has an element for every index used here.
    unsafe { i32::load(array + 4 * index as u64) }
}

fn read_clamped(array: u64, index: u32, most: u32) -> u32 {
    clamp(read(array, index), most)
}

fn clamp(value: i32, most: u32) -> u32 {
    (value.max(0) as u32).min(most)
}
