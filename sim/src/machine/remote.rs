//! How a warp reaches the shared memory of any block in its cluster.

use super::block::Block;
use super::clock::Access;
use super::mbarriers::Mbarrier;
use super::shared::Value;
use super::step::Step;
use super::timeline::Stamp;
use super::warp::Warp;
use crate::fault::{Checked, check_alignment, violation};

/// An address in another block has that block's rank, plus one, from this bit on.
const RANK_SHIFT: u32 = 24;
const OFFSET_MASK: u32 = (1 << RANK_SHIFT) - 1;

/// The rank in an address that `mapa` made for another block.
pub fn mapped_rank(address: u32) -> Option<usize> {
    (address as usize >> RANK_SHIFT).checked_sub(1)
}

/// A shared address, and the block that it lies in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub rank: usize,
    pub address: u32,
}

/// Part of what a copy brings.
pub struct Write {
    pub address: u32,
    pub bytes: u32,
    pub value: Value,
}

impl Step<'_, '_> {
    /// `mapa`. A rank that does not exist is a fault only once the address is used.
    pub fn map(&self, address: u32, rank: u32) -> u32 {
        let is_own = rank as usize == self.warp.rank.index();
        let tag = if is_own { 0 } else { rank.saturating_add(1).min(u8::MAX.into()) };
        tag << RANK_SHIFT | address & OFFSET_MASK
    }

    /// Where an address points. Only one of `.shared::cluster` may point to `any_block`.
    pub fn place(&self, address: u32, any_block: bool) -> Checked<Place> {
        let blocks = self.peers.blocks();
        match mapped_rank(address).filter(|_| any_block && blocks > 1) {
            None => Ok(Place { rank: self.warp.rank.index(), address }),
            Some(rank) if rank < blocks => Ok(Place { rank, address: address & OFFSET_MASK }),
            Some(rank) => violation!(
                OutOfBounds,
                "{address:#x} is an address of rank {rank}, in a cluster of {blocks} blocks"
            ),
        }
    }

    /// [`Self::mbarrier`], in any block. Another block must learn of this before it exits.
    pub fn mbarrier_at(&mut self, place: Place) -> Checked<(&mut Mbarrier, &mut Warp)> {
        if place.rank == self.warp.rank.index() {
            return self.mbarrier(place.address);
        }
        let block = self.peers.get(place.rank).expect("the rank is another block's");
        if block.live_warps == 0 {
            violation!(Race, "the block of rank {} has exited", place.rank);
        }
        let mbarrier = in_rank(place.rank, remote_mbarrier(block, place.address, self.warp))?;
        mbarrier.visit(self.warp.stamp(self.line));
        Ok((mbarrier, self.warp))
    }

    /// Starts a copy into the block of the mbarrier that counts its bytes.
    pub fn deliver(&mut self, Place { rank, address }: Place, writes: &[Write]) -> Checked {
        let bytes = writes.iter().map(|write| write.bytes).sum();
        let issuer = self.warp.stamp(self.line);
        let Some(block) = self.peers.get(rank) else {
            let stamp = self.mbarrier(address)?.0.issue_load(bytes, issuer);
            return write_all(self.block, writes, stamp, self.warp);
        };
        if block.live_warps == 0 {
            violation!(BufferInFlight, "the block of rank {rank} has exited before this copy");
        }
        let mut copy = || {
            let stamp = remote_mbarrier(block, address, self.warp)?.issue_load(bytes, issuer);
            write_all(block, writes, stamp, self.warp)?;
            let mbarrier = block.mbarriers.at(address)?;
            mbarrier.visit(stamp);
            mbarrier.check_phase_is_known(&self.warp.clock)
        };
        in_rank(rank, copy())
    }
}

fn remote_mbarrier<'b>(
    block: &'b mut Block,
    address: u32,
    warp: &Warp,
) -> Checked<&'b mut Mbarrier> {
    check_alignment("the mbarrier's address", address.into(), 8)?;
    let mbarrier = block.mbarriers.at(address)?;
    if !warp.clock.has_seen(mbarrier.init) && !warp.inits.has_seen(mbarrier.init) {
        violation!(
            Race,
            "the mbarrier at {address:#x} is used here and initialised by {}, with no barrier between the two",
            mbarrier.init
        );
    }
    Ok(mbarrier)
}

fn write_all(block: &mut Block, writes: &[Write], stamp: Stamp, warp: &Warp) -> Checked {
    let access = Access { stamp, clock: &warp.clock };
    for &Write { address, bytes, value } in writes {
        block.shared.write(address, bytes, value, &access)?;
    }
    Ok(())
}

/// Names the block whose memory a violation is about.
fn in_rank<T>(rank: usize, result: Checked<T>) -> Checked<T> {
    result.map_err(|mut violation| {
        violation.detail = format!("in the block of rank {rank}, {}", violation.detail);
        violation
    })
}
