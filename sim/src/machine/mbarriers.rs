//! Barriers in shared memory that count arrivals and bytes, phase after phase.

use std::collections::VecDeque;
use std::fmt;

use super::clock::{Clock, Stamp, Timeline};
use crate::fault::{Checked, violation};

/// The largest count of arrivals, and of bytes.
const MAX_COUNT: u32 = (1 << 20) - 1;

#[derive(Default)]
pub struct Mbarrier {
    address: u32,
    /// Arrivals in each phase; 0 once invalidated.
    count: u32,
    pending_arrivals: u32,
    /// Negative when more bytes have come than were expected.
    pending_bytes: i64,
    /// Phases completed since it was initialised.
    pub phase: u32,
    /// What those that have arrived know.
    pub gathered: Clock,
    /// What they knew when the last phase completed.
    pub released: Clock,
    /// The copies in flight, with their bytes.
    loads: VecDeque<(Stamp, u32)>,
    latest_load: Stamp,
}

impl Mbarrier {
    pub fn arrive(&mut self, arrivals: u32) -> Checked {
        if arrivals > self.pending_arrivals {
            violation!(InvalidOperand, "{arrivals} more arrivals are too many for {self}");
        }
        self.pending_arrivals -= arrivals;
        self.try_complete();
        Ok(())
    }

    pub fn expect_bytes(&mut self, bytes: u32) -> Checked {
        self.pending_bytes += i64::from(bytes);
        if self.pending_bytes > MAX_COUNT.into() {
            violation!(InvalidOperand, "{self} cannot count more than {MAX_COUNT} bytes");
        }
        self.try_complete();
        Ok(())
    }

    /// Starts a copy that signals this barrier, and returns the stamp of its writes.
    pub fn issue_load(&mut self, bytes: u32, line: u32) -> Stamp {
        self.latest_load = Stamp { epoch: self.latest_load.epoch + 1, line, ..self.latest_load };
        self.loads.push_back((self.latest_load, bytes));
        self.latest_load
    }

    /// Whether the last phase of this one's parity is complete.
    ///
    /// Copies finish as late as they may: only when nothing else keeps someone waiting here.
    pub fn has_completed(&mut self, phase: u32) -> bool {
        while self.phase % 2 == phase % 2
            && self.pending_arrivals == 0
            && let Some((load, bytes)) = self.loads.pop_front()
        {
            self.gathered.advance(load.timeline, load.epoch);
            self.pending_bytes -= i64::from(bytes);
            self.try_complete();
        }
        self.phase % 2 != phase % 2
    }

    pub fn invalidate(&mut self) {
        self.count = 0;
    }

    fn try_complete(&mut self) {
        if self.pending_arrivals == 0 && self.pending_bytes == 0 {
            self.phase += 1;
            self.pending_arrivals = self.count;
            self.released.join(&self.gathered);
        }
    }
}

impl fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, phase, pending_arrivals, count, pending_bytes, .. } = self;
        let pending_bytes =
            self.loads.iter().fold(*pending_bytes, |rest, load| rest - i64::from(load.1));
        write!(f, "the mbarrier at {address:#x} (phase {phase} lacks ")?;
        write!(f, "{pending_arrivals} of {count} arrivals and {pending_bytes} bytes)")
    }
}

#[derive(Default)]
pub struct Mbarriers(Vec<Mbarrier>);

impl Mbarriers {
    pub fn init(&mut self, address: u32, count: u32) -> Checked {
        if !(1..=MAX_COUNT).contains(&count) {
            violation!(InvalidOperand, "an mbarrier cannot count {count} arrivals");
        }
        let index =
            self.0.iter().position(|known| known.address == address).unwrap_or(self.0.len());
        if index == self.0.len() {
            let Some(timeline) = Timeline::bulk_loads(index) else {
                violation!(
                    InvalidOperand,
                    "the simulator has room for {index} mbarriers in a block"
                );
            };
            self.0.push(Mbarrier {
                latest_load: Stamp { timeline, ..Stamp::default() },
                ..Mbarrier::default()
            });
        }
        let latest_load = self.0[index].latest_load;
        self.0[index] = Mbarrier {
            address,
            count,
            pending_arrivals: count,
            latest_load,
            ..Mbarrier::default()
        };
        Ok(())
    }

    pub fn at(&mut self, address: u32) -> Checked<&mut Mbarrier> {
        match self.0.iter_mut().find(|known| known.address == address && known.count > 0) {
            Some(mbarrier) => Ok(mbarrier),
            None => violation!(
                InvalidOperand,
                "no mbarrier is initialised at shared address {address:#x}"
            ),
        }
    }

    /// A copy that is still in flight as far as `clock` knows.
    pub fn unfinished_load(&self, clock: &Clock) -> Option<Stamp> {
        self.0.iter().map(|mbarrier| mbarrier.latest_load).find(|&load| !clock.has_seen(load))
    }
}
