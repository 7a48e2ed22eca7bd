//! The work of one thread block, if the schedule has [`Runs`](crate::abi::Runs).
//!
//! Each thread block works out its own run from all the lengths, so no kernel need come first. One
//! warp does that, with a lane for each sequence, in rounds of 32.

use core::mem::{replace, transmute};

use super::{Item, Work};
use crate::abi::{Cut, Forward, Schedule};
use crate::isa::global::Word;
use crate::isa::loops::opaque;
use crate::isa::thread;
use crate::isa::warp::{lane_id, warp_shuffle_idx, warp_sum, warp_vote_any, warp_vote_bits};
use crate::tile::WorkItem;

/// Runs may be this many blocks longer than need be, if each sequence can then start one.
const SLACK_BLOCKS: u32 = 2;
/// Runs of at most this many blocks make a [short decode](Schedule::slots_of_short_decode).
const SHORT_RUN_BLOCKS: u32 = 6;
/// A sequence with fewer blocks ends sooner whole than its splits could be combined.
const LEAST_BLOCKS_TO_SPLIT: u32 = 3;

/// The pieces of sequences that fall to this thread block. The whole warp must call each function.
pub struct Run<'a> {
    params: &'a Forward,
    /// The blocks of every run; 0 before the first round.
    length: u32,
    /// The first sequence of the next round.
    sequence: u32,
    /// The place where that starts.
    place: u32,
    /// This lane's sequence, with the keys of its piece if it has one.
    own: Work,
    /// The first run and the splits of that sequence, if this run starts in the middle of it.
    cut: u32,
    /// The lanes whose pieces are not over. The lowest has the current one.
    pending: u32,
    is_noted: bool,
}

impl<'a> Run<'a> {
    /// Starts before the first piece.
    pub fn new(params: &'a Forward) -> Self {
        Self {
            params,
            length: 0,
            sequence: 0,
            place: 0,
            own: Work::default(),
            cut: 0,
            pending: 0,
            is_noted: false,
        }
    }

    /// Goes on to the next piece, and says whether there is one. A block has `block_n` keys.
    pub fn advance(&mut self, block_n: u32) -> bool {
        // A sequence has a second tile only if it has more queries than the host was told.
        let has_next_tile = self.is_own_turn() && self.own.go_to_next_tile(self.params);
        if !warp_vote_any(has_next_tile) {
            self.pending &= self.pending.wrapping_sub(1);
        }
        while self.pending == 0
            && self.sequence < self.params.problem.batch
            && self.place <= (self.index() + 1) * self.length
        {
            self.take_round(block_n);
        }
        self.pending != 0
    }

    /// The current piece.
    pub fn work(&self) -> Work {
        self.own.of_lane(self.pending.trailing_zeros())
    }

    /// Whether lengths may have changed since it was made.
    pub fn is_stale(&self) -> bool {
        let (problem, sequence) = (&self.params.problem, lane_id());
        let is_stale = sequence < problem.batch && {
            let (queries, keys) = (problem.queries.span(sequence), problem.keys.span(sequence));
            let Work { queries: old_queries, keys: old_keys, .. } = self.own;
            (queries.len | old_queries.len != 0) & ((queries != old_queries) | (keys != old_keys))
        };
        warp_vote_any(is_stale) | (problem.batch > 32)
    }

    /// The first call tells the combine kernel of the sequence that the run starts in. It must follow the
    /// first [`advance`](Self::advance), and the end of earlier kernels.
    pub fn note_cut(&mut self) {
        if replace(&mut self.is_noted, true) {
            return;
        }
        let Forward { partial, schedule, .. } = self.params;
        let is_cut = self.pending != 0 && self.cut != 0;
        let cut = Cut {
            entry: self.own.queries.entry,
            first_query: self.own.queries.start,
            queries: if is_cut { self.own.queries.len } else { 0 },
            first_run: self.cut as u16,
            splits: (self.cut >> 16) as u16,
        };
        if self.column() == 0 && lane_id() == self.pending.trailing_zeros() % 32 {
            let address = schedule.runs.cut_at(partial, schedule.splits.get(), self.index());
            // SAFETY: a cut is plain words, and one lane of the run's first column writes it.
            unsafe { transmute::<Cut, [u32; 4]>(cut).store(address) }
        }
    }

    /// Lays 32 more sequences on the line, and finds their pieces.
    fn take_round(&mut self, block_n: u32) {
        let runs = &self.params.schedule.runs;
        let (own, blocks) = self.measure(self.sequence, block_n);
        let places = match self.sequence {
            0 => self.choose_length(blocks, block_n),
            _ => with_gap(blocks),
        };
        let end = self.place + sum_up_to_own_lane(places);
        let (start, index, length) = (end - places, self.index(), self.length.max(1));
        (self.sequence, self.place) = (self.sequence + 32, warp_shuffle_idx(end, 31));

        let may_split = own.queries.len <= runs.queries && blocks >= LEAST_BLOCKS_TO_SPLIT;
        let (first, last) = if may_split { (0, blocks - 1) } else { (blocks / 2, blocks / 2) };
        let (first_run, last_run) = ((start + first) / length, (start + last) / length);
        self.pending = warp_vote_bits((blocks > 0) & (first_run <= index) & (index <= last_run));
        (self.own, self.cut) = (own, 0);
        if first_run < last_run {
            let before = |run: u32| (run * length).saturating_sub(start).min(blocks);
            self.own.keep_blocks(before(index)..before(index + 1), block_n);
            self.own.partial_row = runs.partial_rows(index) + runs.row_in_run(index == first_run);
            if index > first_run {
                self.cut = first_run | (last_run - first_run + 1) << 16;
            }
        }
    }

    /// Sets the length of the runs, given the `blocks` of the first round. Returns the places that
    /// this lane's sequence takes.
    fn choose_length(&mut self, blocks: u32, block_n: u32) -> u32 {
        let Forward { problem, schedule, .. } = self.params;
        let runs = schedule.splits.get();
        let even = |own: u32| schedule.splits.quotient(warp_sum(own) + runs - 1).max(1);
        // A second piece costs a short run much, so a few sequences try to start a run each.
        let shortest = even(blocks);
        let room = match shortest {
            ..=SHORT_RUN_BLOCKS => {
                Schedule::slots_of_short_decode(runs).max(problem.batch).min(runs)
            }
            _ => runs,
        };
        self.length = shortest;
        while problem.batch <= 32 && self.length <= opaque(shortest + SLACK_BLOCKS) {
            let own_runs = blocks.div_ceil(self.length.max(1));
            if warp_sum(own_runs) <= room {
                return own_runs * self.length;
            }
            self.length += 1;
        }
        let mut places = with_gap(blocks);
        let mut first = 32;
        while first < problem.batch {
            places += with_gap(self.measure(first, block_n).1);
            first = opaque(first + 32);
        }
        self.length = even(places);
        with_gap(blocks)
    }

    /// This lane's sequence among those from the `first` on, and its blocks. It has none only if it has
    /// no queries.
    fn measure(&self, first: u32, block_n: u32) -> (Work, u32) {
        let item = Item::unsplit(first + lane_id(), self.column(), 0);
        let exists = first + lane_id() < self.params.problem.batch;
        match exists.then(|| Work::unsplit(self.params, &item)).flatten() {
            Some(work) => (work, work.blocks(block_n).max(1)),
            None => (Work::default(), 0),
        }
    }

    fn is_own_turn(&self) -> bool {
        lane_id() == self.pending.trailing_zeros()
    }

    fn index(&self) -> u32 {
        self.params.schedule.columns_per_entry.quotient(thread::block_idx_x())
    }

    fn column(&self) -> u32 {
        self.params.schedule.columns_per_entry.div_rem(thread::block_idx_x()).1
    }
}

/// A gap of one block after a sequence stands for the time that it takes to start and finish.
fn with_gap(blocks: u32) -> u32 {
    blocks + (blocks > 0) as u32
}

/// The sum of `own` over this lane and those before it.
fn sum_up_to_own_lane(own: u32) -> u32 {
    (0..5).fold(own, |sum, bit| {
        let below = warp_shuffle_idx(sum, lane_id().saturating_sub(1 << bit));
        sum + if lane_id() >> bit == 0 { 0 } else { below }
    })
}
