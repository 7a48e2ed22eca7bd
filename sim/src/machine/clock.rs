//! Vector clocks: which accesses to shared memory a warp knows to be over.
//!
//! Every access lies on a timeline: that of a warp, or that of an asynchronous unit. Barriers and
//! waits pass on knowledge of how far each timeline has come. Asynchronous work moves its data at
//! once, but counts as in flight until a wait says otherwise. So a missing wait or barrier is found
//! whichever way the race would have gone.

use super::timeline::{BULK_STORES, Rank, Stamp, Timeline};
use crate::lanes::vectorized;

/// An access about to happen, with what the warp that issues it knows.
pub struct Access<'a> {
    pub stamp: Stamp,
    pub clock: &'a Clock,
}

/// By rank, as far as the last block of which anything is known.
#[derive(Default)]
pub struct Clock(Vec<BlockClock>);

#[derive(Clone)]
struct BlockClock {
    /// The last epoch of each unit that is known to be over.
    seen: [u32; 256],
    /// The same, as of the last proxy fence.
    fenced: [u32; BULK_STORES as usize],
}

impl Clock {
    pub fn epoch(&self, Timeline { block, unit }: Timeline) -> u32 {
        self.0.get(usize::from(block)).map_or(0, |block| block.seen[usize::from(unit)])
    }

    pub fn has_seen(&self, stamp: Stamp) -> bool {
        stamp.epoch <= self.epoch(stamp.timeline)
    }

    /// Whether the async proxy sees a write that is known to be over.
    pub fn has_fenced(&self, Stamp { timeline, epoch, .. }: Stamp) -> bool {
        let fenced = |block: &BlockClock| epoch <= block.fenced[usize::from(timeline.unit)];
        timeline.in_async_proxy() || self.0.get(usize::from(timeline.block)).is_some_and(fenced)
    }

    pub fn advance(&mut self, Timeline { block, unit }: Timeline, epoch: u32) {
        let seen = &mut self.block(block.into()).seen[usize::from(unit)];
        *seen = epoch.max(*seen);
    }

    /// [`advance`](Self::advance), for the async proxy too.
    pub fn advance_fenced(&mut self, timeline: Timeline, epoch: u32) {
        self.advance(timeline, epoch);
        let fenced = &mut self.block(timeline.block.into()).fenced[usize::from(timeline.unit)];
        *fenced = epoch.max(*fenced);
    }

    pub fn join(&mut self, other: &Self) {
        for (index, theirs) in other.0.iter().enumerate() {
            let ours = self.block(index);
            raise(&mut ours.seen, &theirs.seen);
            raise(&mut ours.fenced, &theirs.fenced);
        }
    }

    /// A fence covers the shared memory of its own block.
    pub fn fence_proxy(&mut self, rank: Rank) {
        let BlockClock { seen, fenced } = self.block(rank.index());
        raise(fenced, seen);
    }

    fn block(&mut self, index: usize) -> &mut BlockClock {
        if index >= self.0.len() {
            self.0.resize(index + 1, BlockClock { seen: [0; _], fenced: [0; _] });
        }
        &mut self.0[index]
    }
}

fn raise<const N: usize>(ours: &mut [u32; N], theirs: &[u32]) {
    let theirs = &theirs[..N];
    vectorized(
        #[inline(always)]
        move || ours.iter_mut().zip(theirs).for_each(|(ours, &theirs)| *ours = theirs.max(*ours)),
    );
}

/// Asynchronous work that a warp commits in groups, and waits for in order.
#[derive(Default)]
pub struct Groups {
    pub timeline: Timeline,
    /// The last epoch that this warp has waited for.
    pub finished: u32,
    /// The latest work issued.
    pub latest: Stamp,
    closed: u32,
    /// The last epoch of each group.
    committed: Vec<u32>,
}

impl Groups {
    pub fn new(rank: Rank, timeline: Timeline) -> Self {
        Self { timeline, latest: Stamp { timeline, rank, ..Stamp::default() }, ..Self::default() }
    }

    pub fn issue(&mut self, line: u32) -> Stamp {
        self.latest = Stamp { epoch: self.closed + 1, line, ..self.latest };
        self.latest
    }

    pub fn in_flight(&self) -> bool {
        self.latest.epoch > self.finished
    }

    /// Ends the epoch of all work issued so far, and returns it.
    pub fn close_epoch(&mut self) -> u32 {
        self.closed += 1;
        self.closed
    }

    pub fn commit(&mut self) {
        let epoch = self.close_epoch();
        self.committed.push(epoch);
    }

    /// Waits for all but the last `pending` groups, and returns the last epoch of those.
    pub fn wait(&mut self, pending: usize, clock: &mut Clock) -> u32 {
        let epoch = self.committed.iter().nth_back(pending).copied().unwrap_or(0);
        self.finished = self.finished.max(epoch);
        clock.advance(self.timeline, epoch);
        epoch
    }
}
