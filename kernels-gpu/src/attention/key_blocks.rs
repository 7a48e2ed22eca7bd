//! The walk over a tile's keys, which loaders and the warps that compute must all take alike.

use super::Work;
use crate::tile::uniform;

/// The first key of each block that is still to come.
#[derive(Clone)]
pub struct KeyBlocks {
    next: u32,
    end: u32,
    step: u32,
}

impl Work {
    /// Its keys, `block_n` at a time. The last block may reach past them.
    pub fn key_blocks(&self, block_n: u32) -> KeyBlocks {
        KeyBlocks { next: self.key_begin, end: self.key_end, step: block_n }
    }
}

impl KeyBlocks {
    /// The walk with blocks added past its end, until each of `groups` has as many, and at least one.
    pub fn in_rounds_of(self, groups: u32) -> Self {
        let keys = (self.end - self.next).max(1);
        let keys = if groups == 1 { keys } else { keys.next_multiple_of(groups * self.step) };
        Self { end: self.next + keys, ..self }
    }

    /// The `nth` block of each round, in a form that can stay in [uniform] registers. The whole warp
    /// must call it.
    pub fn dealt_to(self, nth: u32, groups: u32) -> Self {
        let offset = nth * self.step;
        let (next, end) = (uniform(self.next) + offset, uniform(self.end) + offset);
        Self { next, end, step: groups * self.step }
    }

    /// The first key of the next block, whether or not there is one.
    pub fn upcoming(&self) -> u32 {
        self.next
    }

    /// The key before which all its blocks start.
    pub fn end(&self) -> u32 {
        self.end
    }

    /// Whether its blocks that are left span at most this many keys.
    pub fn ends_within(&self, keys: u32) -> bool {
        self.next + keys >= self.end
    }

    /// Whether no block is left.
    pub fn is_over(&self) -> bool {
        self.next >= self.end
    }

    /// Counts off the next block, whether or not there is one, and returns its first key.
    pub fn advance(&mut self) -> u32 {
        self.next += self.step;
        self.next - self.step
    }
}

impl Iterator for KeyBlocks {
    type Item = u32;

    fn next(&mut self) -> Option<u32> {
        (!self.is_over()).then(|| self.advance())
    }
}
