//! Blocks that run together, and the barrier that they share. A lone block is a cluster of one.

use std::mem::take;

use super::block::Block;
use super::clock::Clock;
use super::timeline::Rank;
use super::warp::Warp;
use crate::fault::{Checked, violation};
use crate::grid::Grid;

pub struct Cluster<'g> {
    pub grid: &'g Grid<'g>,
    /// By rank.
    pub blocks: Vec<Block<'g>>,
    pub barrier: ClusterBarrier,
}

/// What a block sees of the rest of its cluster.
pub struct Peers<'s, 'g> {
    below: &'s mut [Block<'g>],
    above: &'s mut [Block<'g>],
    pub barrier: &'s mut ClusterBarrier,
}

impl<'g> Cluster<'g> {
    pub fn split(&mut self, rank: Rank) -> (&mut Block<'g>, Peers<'_, 'g>) {
        let (below, rest) = self.blocks.split_at_mut(rank.index());
        let (block, above) = rest.split_first_mut().expect("every rank has a block");
        (block, Peers { below, above, barrier: &mut self.barrier })
    }
}

impl<'g> Peers<'_, 'g> {
    /// The blocks of the whole cluster.
    pub fn blocks(&self) -> usize {
        self.below.len() + 1 + self.above.len()
    }

    /// The block of a rank, unless that is the one which asks.
    pub fn get(&mut self, rank: usize) -> Option<&mut Block<'g>> {
        match rank.checked_sub(self.below.len() + 1) {
            Some(index) => Some(&mut self.above[index]),
            None => self.below.get_mut(rank),
        }
    }
}

/// Opens each time that all warps which have not exited have arrived.
#[derive(Default)]
pub struct ClusterBarrier {
    live_warps: usize,
    arrived: usize,
    openings: u32,
    /// What the warps that have arrived know.
    gathered: Clock,
    /// What they knew when the barrier last opened.
    released: Clock,
    /// The same two for their [`inits`](Warp::inits), which is all that a relaxed arrival passes on.
    gathered_inits: Clock,
    released_inits: Clock,
}

impl ClusterBarrier {
    pub fn new(live_warps: usize) -> Self {
        Self { live_warps, ..Self::default() }
    }

    pub fn has_arrived(&self, warp: &Warp) -> bool {
        warp.cluster_arrival == Some(self.openings)
    }

    pub fn arrive(&mut self, warp: &mut Warp, is_relaxed: bool) -> Checked {
        if warp.cluster_arrival.replace(self.openings).is_some() {
            violation!(
                InvalidOperand,
                "the warp arrives twice with no barrier.cluster.wait between"
            );
        }
        self.gathered_inits.join(&warp.inits);
        if !is_relaxed {
            warp.release(&mut self.gathered);
        }
        self.arrived += 1;
        self.try_open();
        Ok(())
    }

    /// Ends the warp's wait if the barrier has opened since its arrival.
    pub fn try_pass(&self, warp: &mut Warp) -> Checked<bool> {
        if warp.cluster_arrival.is_none() {
            violation!(InvalidOperand, "the warp waits with no barrier.cluster.arrive before");
        }
        let passes = !self.has_arrived(warp);
        if passes {
            warp.cluster_arrival = None;
            warp.clock.join(&self.released);
            warp.inits.join(&self.released_inits);
        }
        Ok(passes)
    }

    /// Stops waiting for a warp that exits. Only an arrival passes on what it knew.
    pub fn retire(&mut self, warp: &Warp) {
        self.arrived -= usize::from(self.has_arrived(warp));
        self.live_warps -= 1;
        self.try_open();
    }

    fn try_open(&mut self) {
        if self.arrived == self.live_warps {
            (self.arrived, self.openings) = (0, self.openings + 1);
            self.released = take(&mut self.gathered);
            self.released_inits = take(&mut self.gathered_inits);
        }
    }
}
