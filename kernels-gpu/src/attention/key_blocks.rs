//! The walk over a tile's keys, which loaders and the warps that compute must all take alike.

use super::Work;
use super::block_mask::{Columns, TileList};
use super::functions::{ScoreFunction, with_function};
use crate::abi::{BlockMask, Problem};
use crate::tile::uniform;
use crate::variants::Scores;

/// The first key of each block that is still to come.
#[derive(Clone)]
pub struct KeyBlocks {
    next: u32,
    end: u32,
    step: u32,
    /// If there is one, `next` and `end` are [places](super::block_mask) in it. Whether there is
    /// must be known at compile time.
    list: Option<KeyList>,
    /// The blocks from the first of these keys to the second, which come in reverse order. Whether
    /// any do must be known at compile time.
    reversed: Option<[u32; 2]>,
}

#[derive(Clone, Copy)]
struct KeyList {
    tiles: TileList,
    /// The first place that is not the tile's to visit.
    end: u32,
    /// The length of the sequence. A block past the list starts there, and so is hidden.
    keys: u32,
}

impl Work {
    /// Its keys, `block_n` at a time. The last block may reach past them.
    pub fn key_blocks(&self, block_n: u32) -> KeyBlocks {
        let (next, end) = (self.key_begin, self.key_end);
        KeyBlocks { next, end, step: block_n, list: None, reversed: None }
    }

    /// The same for work that [may be listed](Self::listed), and the work as all but the walk must
    /// see it. The whole warp must call it.
    pub fn walk(&self, problem: &Problem, block_n: u32, is_listed: bool) -> (Self, KeyBlocks) {
        if !is_listed {
            return (*self, self.key_blocks(block_n));
        }
        let lists = &problem.block_mask.by_queries;
        let tiles =
            lists.list(uniform(lists.line(self.sequence, self.first_head, self.first_query)));
        let (next, end, keys) = (self.key_begin, uniform(self.key_end), uniform(self.keys.len));
        let list = Some(KeyList { tiles, end, keys });
        (
            Self { key_begin: 0, key_end: keys, ..*self },
            KeyBlocks { next, end, step: block_n, list, reversed: None },
        )
    }
}

impl KeyBlocks {
    /// The whole walk of `work`, in the order that suits its `scores`. Those that
    /// [fade](ScoreFunction::FADES) go back from the first query's own block, and then on from there.
    pub fn in_order_for(self, scores: Scores, problem: &Problem, work: &Work) -> Self {
        if self.list.is_some() || !with_function!(scores, F => F::FADES, false) {
            return self;
        }
        let position = work.position(&problem.window, work.first_query);
        let earlier_keys = (position.min(self.end as i32 - 1) - self.next as i32).max(0) as u32;
        let diagonal = self.next + earlier_keys / self.step * self.step;
        Self { reversed: Some([self.next, diagonal]), ..self }
    }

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
        let next = uniform(self.next) + offset;
        let end = if self.list.is_some() { self.end } else { uniform(self.end) } + offset;
        let reversed = self.reversed.map(|[first, last]| [uniform(first), uniform(last)]);
        Self { next, end, step: groups * self.step, reversed, ..self }
    }

    /// The first key of the next block, whether or not there is one.
    pub fn upcoming(&self) -> u32 {
        self.peek().first
    }

    /// The next block, whether or not there is one. A list is read here, so ask early.
    pub fn peek(&self) -> Columns {
        match self.list {
            None => match self.reversed {
                Some([first, last]) if self.next <= last => (first + last - self.next).into(),
                _ => self.next.into(),
            },
            Some(KeyList { tiles, end, keys }) if self.next < end => {
                tiles.columns_at(self.next, keys)
            }
            Some(KeyList { keys, .. }) => Columns { first: keys, slot: Some(BlockMask::FULL) },
        }
    }

    /// Whether the next block starts before `end`, which counts as its own [end](Self::end) does.
    pub fn starts_before(&self, end: u32) -> bool {
        self.next < end
    }

    /// The key, or in a list the place, before which all its blocks start.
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
        let looked_up = (self.list.is_some() || self.reversed.is_some()).then(|| self.upcoming());
        self.next += self.step;
        looked_up.unwrap_or(self.next - self.step)
    }
}

impl Iterator for KeyBlocks {
    type Item = u32;

    fn next(&mut self) -> Option<u32> {
        (!self.is_over()).then(|| self.advance())
    }
}
