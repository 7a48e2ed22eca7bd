//! The places where whole warps wait for each other: named barriers, and a warpgroup's `wgmma`.

use super::clock::Clock;
use crate::fault::{Checked, violation};
use crate::lanes::{Mask, WARP_SIZE, contains};

pub const NAMED_BARRIERS: usize = 16;

/// Opens each time that enough warps have arrived.
#[derive(Default)]
pub struct Gate {
    /// The warps that have arrived since it last opened, one bit each.
    pub arrived: Mask,
    pub openings: u32,
}

impl Gate {
    pub fn open_at(&mut self, warps: u32) -> bool {
        let opens = self.arrived != 0 && self.arrived.count_ones() >= warps;
        if opens {
            *self = Self { arrived: 0, openings: self.openings + 1 };
        }
        opens
    }
}

#[derive(Default)]
pub struct Barrier {
    pub gate: Gate,
    /// `None` waits for every warp that has not exited.
    pub threads: Option<u32>,
    /// What the warps that have arrived know.
    pub gathered: Clock,
    /// What they knew when the barrier last opened.
    pub released: Clock,
}

impl Barrier {
    pub fn arrive(&mut self, warp: usize, threads: Option<u32>) -> Checked {
        if let Some(threads) = threads.filter(|&n| n == 0 || !n.is_multiple_of(WARP_SIZE as u32)) {
            violation!(
                InvalidOperand,
                "a barrier cannot wait for {threads} threads, only for whole warps"
            );
        }
        if let (1.., Some(ours), Some(theirs)) = (self.gate.arrived, threads, self.threads)
            && ours != theirs
        {
            violation!(
                InvalidOperand,
                "this warp counts {ours} threads at the barrier, and others {theirs}"
            );
        }
        if contains(self.gate.arrived, warp) {
            violation!(InvalidOperand, "warp {warp} arrives twice before the barrier opens");
        }
        self.gate.arrived |= 1 << warp;
        self.threads = threads;
        Ok(())
    }

    /// Opens if no warp is missing. `exited` is what the warps that are gone knew.
    pub fn try_open(&mut self, live_warps: u32, exited: &Clock) {
        if self.gate.open_at(self.threads.map_or(live_warps, |threads| threads / WARP_SIZE as u32))
        {
            self.released = std::mem::take(&mut self.gathered);
            if self.threads.is_none() {
                self.released.join(exited);
            }
        }
    }
}
