//! Vector clocks: which accesses to shared memory a warp knows to be over.
//!
//! Every access lies on a timeline: that of a warp, or that of an asynchronous unit. Barriers and
//! waits pass on knowledge of how far each timeline has come. Asynchronous work moves its data at
//! once, but counts as in flight until a wait says otherwise. So a missing wait or barrier is found
//! whichever way the race would have gone.

use std::fmt;

const WARPS: u8 = 0;
const COPIES: u8 = 32;
const BULK_STORES: u8 = 64;
const WGMMAS: u8 = 96;
const BULK_LOADS: u8 = 104;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Timeline(pub u8);

impl Timeline {
    /// Only timelines below this one read shared memory.
    pub const READERS: usize = BULK_LOADS as usize;

    pub fn warp(warp: usize) -> Self {
        Self(WARPS + warp as u8)
    }

    /// A warp's `cp.async`.
    pub fn copies(warp: usize) -> Self {
        Self(COPIES + warp as u8)
    }

    pub fn bulk_stores(warp: usize) -> Self {
        Self(BULK_STORES + warp as u8)
    }

    pub fn wgmmas(warpgroup: usize) -> Self {
        Self(WGMMAS + warpgroup as u8)
    }

    /// The copies that signal one mbarrier, unless there are too many of those.
    pub fn bulk_loads(mbarrier: usize) -> Option<Self> {
        u8::try_from(usize::from(BULK_LOADS) + mbarrier).ok().map(Self)
    }

    pub fn is_asynchronous(self) -> bool {
        self.0 >= COPIES
    }

    /// Whether it sees ordinary writes only after a `fence.proxy.async`.
    pub fn in_async_proxy(self) -> bool {
        self.0 >= BULK_STORES
    }
}

/// When an access happened. Epochs start at 1, so everyone has seen the default.
#[derive(Clone, Copy, Default)]
pub struct Stamp {
    pub timeline: Timeline,
    pub epoch: u32,
    pub line: u32,
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.timeline.0 {
            warp @ WARPS..COPIES => write!(f, "warp {warp}"),
            unit @ COPIES..BULK_STORES => write!(f, "the cp.async of warp {}", unit - COPIES),
            unit @ BULK_STORES..WGMMAS => {
                write!(f, "the bulk store of warp {}", unit - BULK_STORES)
            }
            unit @ WGMMAS..BULK_LOADS => write!(f, "the wgmma of warpgroup {}", unit - WGMMAS),
            BULK_LOADS.. => write!(f, "the bulk load"),
        }?;
        write!(f, " on line {}", self.line)
    }
}

/// An access about to happen, with what the warp that issues it knows.
pub struct Access<'a> {
    pub stamp: Stamp,
    pub clock: &'a Clock,
}

#[derive(Clone)]
pub struct Clock {
    /// The last epoch of each timeline that is known to be over.
    seen: [u32; 256],
    /// The same, as of the last proxy fence.
    fenced: [u32; BULK_STORES as usize],
}

impl Default for Clock {
    fn default() -> Self {
        Self { seen: [0; _], fenced: [0; _] }
    }
}

impl Clock {
    pub fn epoch(&self, timeline: Timeline) -> u32 {
        self.seen[usize::from(timeline.0)]
    }

    pub fn has_seen(&self, stamp: Stamp) -> bool {
        stamp.epoch <= self.epoch(stamp.timeline)
    }

    /// Whether the async proxy sees a write.
    pub fn has_fenced(&self, stamp: Stamp) -> bool {
        self.fenced.get(usize::from(stamp.timeline.0)).is_none_or(|&epoch| stamp.epoch <= epoch)
    }

    pub fn advance(&mut self, timeline: Timeline, epoch: u32) {
        self.seen[usize::from(timeline.0)] = self.epoch(timeline).max(epoch);
    }

    pub fn join(&mut self, other: &Self) {
        raise(&mut self.seen, &other.seen);
        raise(&mut self.fenced, &other.fenced);
    }

    pub fn fence_proxy(&mut self) {
        raise(&mut self.fenced, &self.seen);
    }
}

fn raise(ours: &mut [u32], theirs: &[u32]) {
    for (ours, &theirs) in ours.iter_mut().zip(theirs) {
        *ours = theirs.max(*ours);
    }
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
    pub fn new(timeline: Timeline) -> Self {
        Self { timeline, ..Self::default() }
    }

    pub fn issue(&mut self, line: u32) -> Stamp {
        self.latest = Stamp { timeline: self.timeline, epoch: self.closed + 1, line };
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
