//! What the warps of a block share.

use super::barriers::{Barrier, NAMED_BARRIERS};
use super::clock::Clock;
use super::mbarriers::Mbarriers;
use super::shared::SharedMemory;
use super::warp::WARPS_PER_GROUP;
use crate::Counters;
use crate::grid::Grid;
use crate::instructions::Warpgroup;

pub struct Block<'g> {
    pub grid: &'g Grid<'g>,
    pub shared: SharedMemory,
    pub barriers: [Barrier; NAMED_BARRIERS],
    pub mbarriers: Mbarriers,
    pub warpgroups: Vec<Warpgroup>,
    pub live_warps: u32,
    /// What the warps that have exited knew.
    pub exited: Clock,
    /// What the warps that made atomic or volatile accesses to shared memory knew.
    pub flags: Clock,
    /// Registers for each lane of one warp that `setmaxnreg` has freed.
    pub spare_registers: u32,
    /// Counts everything that might end another warp's wait.
    pub events: u64,
    pub counters: Counters,
}

impl<'g> Block<'g> {
    pub fn new(grid: &'g Grid<'g>, shared: SharedMemory, warps: usize) -> Self {
        Self {
            grid,
            shared,
            barriers: Default::default(),
            mbarriers: Mbarriers::default(),
            warpgroups: (0..warps.div_ceil(WARPS_PER_GROUP))
                .map(|_| Warpgroup::default())
                .collect(),
            live_warps: warps as u32,
            exited: Clock::default(),
            flags: Clock::default(),
            spare_registers: 0,
            events: 0,
            counters: Counters { blocks: 1, ..Counters::default() },
        }
    }
}
