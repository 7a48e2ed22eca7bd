//! Exchanges within a warp. All 32 lanes must call each of them together.

use core::arch::asm;

use super::{ordering, thread};

/// This thread's index in its warp.
pub fn lane_id() -> u32 {
    thread::thread_idx_x() % 32
}

ordering! {
    /// Waits for every lane, and orders their memory accesses.
    pub fn sync_warp() = "bar.warp.sync -1;";
}

/// The `value` of the lane whose index differs from this one's in `lane_bits`.
pub fn warp_shuffle_xor(value: u32, lane_bits: u32) -> u32 {
    let result;
    // SAFETY: the instruction touches only registers.
    unsafe {
        asm!("shfl.sync.bfly.b32 {}, {}, {}, 31, -1;",
            lateout(reg32) result, in(reg32) value, in(reg32) lane_bits, options(nostack));
    }
    result
}

/// The `value` of `lane`.
pub fn warp_shuffle_idx(value: u32, lane: u32) -> u32 {
    let result;
    // SAFETY: the instruction touches only registers.
    unsafe {
        asm!("shfl.sync.idx.b32 {}, {}, {}, 31, -1;",
            lateout(reg32) result, in(reg32) value, in(reg32) lane, options(nostack));
    }
    result
}

/// The `value` of the `nth` of the eight adjacent lanes that this one is among.
pub fn warp_shuffle_in_eights(value: u32, nth: u32) -> u32 {
    let result;
    // SAFETY: the instruction touches only registers.
    unsafe {
        asm!("shfl.sync.idx.b32 {}, {}, {}, 0x181f, -1;",
            lateout(reg32) result, in(reg32) value, in(reg32) nth, options(nostack));
    }
    result
}

/// Whether `condition` holds in any lane.
pub fn warp_vote_any(condition: bool) -> bool {
    let result: u32;
    // SAFETY: the instruction touches only registers.
    unsafe {
        asm!("{{ .reg .pred p; setp.ne.u32 p, {1}, 0; vote.sync.any.pred p, p, -1; selp.u32 {0}, 1, 0, p; }}",
            lateout(reg32) result, in(reg32) condition as u32, options(nostack));
    }
    result != 0
}

/// The number of lanes in which `condition` holds.
pub fn warp_vote_count(condition: bool) -> u32 {
    warp_vote_bits(condition).count_ones()
}

/// A bit for each lane, which is set if `condition` holds there.
pub fn warp_vote_bits(condition: bool) -> u32 {
    let lanes: u32;
    // SAFETY: the instruction touches only registers.
    unsafe {
        asm!("{{ .reg .pred p; setp.ne.u32 p, {1}, 0; vote.sync.ballot.b32 {0}, p, -1; }}",
            lateout(reg32) lanes, in(reg32) condition as u32, options(nostack));
    }
    lanes
}

/// The sum of all lanes' `value`.
pub fn warp_sum(value: u32) -> u32 {
    let sum;
    // SAFETY: the instruction touches only registers.
    unsafe {
        asm!("redux.sync.add.u32 {}, {}, -1;", lateout(reg32) sum, in(reg32) value, options(nostack));
    }
    sum
}
