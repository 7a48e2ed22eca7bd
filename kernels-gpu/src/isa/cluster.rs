//! Clusters: blocks that run at the same time on neighbouring SMs, and reach each other's shared
//! memory. A block's *rank* is its index in its cluster.

use core::arch::asm;

use super::barrier::MBarrier;
use super::{ordering, pure};

pure! {
    /// This block's rank.
    pub fn rank() -> u32 = "mov.u32 {}, %cluster_ctarank;";
    /// The address by which any block of the cluster reaches `address` in the block of this `rank`.
    fn map(address: u32, rank: u32) -> u32 = "mapa.shared::cluster.u32 {}, {}, {};";
}

ordering! {
    /// Says that this thread has come this far, and passes on what it has written.
    pub fn arrive() = "barrier.cluster.arrive;";
    /// [`arrive`] with no wait for memory: it passes on only what [`fence_barrier_init`] covers.
    pub fn arrive_relaxed() = "barrier.cluster.arrive.relaxed;";
    /// Makes the mbarriers that this thread has initialised known to those who wait for its arrival.
    pub fn fence_barrier_init() = "fence.mbarrier_init.release.cluster;";
    /// Waits until all threads of the cluster that are still running have [`arrive`]d.
    pub fn wait() = "barrier.cluster.wait;";
}

/// Arrives at `barrier` in the block of this `rank` if `condition` holds, without a branch. Its scope
/// is this block, so it can report reads that have finished, but passes on no writes.
pub fn arrive_at_if(barrier: MBarrier, rank: u32, condition: bool) {
    // SAFETY: every block has the same barriers at the same addresses.
    unsafe {
        asm!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p mbarrier.arrive.shared::cluster.b64 _, [{}]; }}",
            in(reg32) condition as u32, in(reg32) map(barrier.address(), rank), options(nostack));
    }
}

/// Starts storing `value` at `address` in the block of this `rank`, whose `done` counts the bytes.
///
/// # Safety
/// Nothing else may use those bytes until that barrier says that they have come.
pub unsafe fn send(address: u32, rank: u32, value: u32, done: MBarrier) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [{}], {}, [{}];",
            in(reg32) map(address, rank), in(reg32) value, in(reg32) map(done.address(), rank), options(nostack));
    }
}

/// [`send`] for 16 bytes.
///
/// # Safety
/// As for that function, and `address` must be aligned.
pub unsafe fn send_four(address: u32, rank: u32, [a, b, c, d]: [f32; 4], done: MBarrier) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [{}], {{{}, {}, {}, {}}}, [{}];",
            in(reg32) map(address, rank), in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            in(reg32) map(done.address(), rank), options(nostack));
    }
}
