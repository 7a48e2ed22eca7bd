//! Where a sequence's rows are. Every number read from the device is clamped, so that a bad one
//! cannot lead outside the tensors.

use crate::abi::{Pages, Sequences};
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
    /// Whether finding a sequence reads device memory.
    pub fn is_on_device(&self) -> bool {
        self.starts | self.used | self.left_padding | self.entry_of != 0
    }

    /// The first row of a packed `sequence`, which may be one past the last.
    pub fn packed_start(&self, sequence: u32) -> u32 {
        read_clamped(self.starts, sequence, self.rows)
    }

    /// How many rows of a cache `sequence` had in use before this call. `used` must be given.
    pub fn used_before_append(&self, sequence: u32) -> u32 {
        read_clamped(self.used, sequence, self.rows)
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

fn read_clamped(array: u64, index: u32, most: u32) -> u32 {
    // SAFETY: the host checked that each array has an element for every index used here.
    let value = unsafe { i32::load(array + 4 * index as u64) };
    (value.max(0) as u32).min(most)
}
