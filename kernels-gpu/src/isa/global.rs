//! Global memory.

use core::arch::asm;

pub use super::word::Word;

/// Adds to a `u32` atomically, and returns what it held before.
///
/// # Safety
/// `address` must be that of a `u32` which is only accessed atomically.
pub unsafe fn fetch_add(address: u64, amount: u32) -> u32 {
    let before;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("atom.global.add.u32 {}, [{}], {};",
            lateout(reg32) before, in(reg64) address, in(reg32) amount, options(nostack));
    }
    before
}

/// Loads a `u32` from L2, whatever L1 holds.
///
/// # Safety
/// `address` must be readable.
pub unsafe fn load_from_l2(address: u64) -> u32 {
    let value;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("ld.global.cg.u32 {}, [{}];", lateout(reg32) value, in(reg64) address, options(pure, readonly, nostack));
    }
    value
}

/// Starts bringing the cache line at `address` into L2.
///
/// # Safety
/// `address` must be readable.
pub unsafe fn prefetch(address: u64) {
    // SAFETY: the caller vouches for the address.
    unsafe { asm!("prefetch.global.L2 [{}];", in(reg64) address, options(nostack)) }
}

/// Adds to an `f32` atomically.
///
/// # Safety
/// `address` must be that of an `f32` which is only accessed atomically.
pub unsafe fn add(address: u64, amount: f32) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("red.global.add.f32 [{}], {};", in(reg64) address, in(reg32) amount, options(nostack))
    }
}

/// [`add`] for four adjacent numbers, on Hopper.
///
/// # Safety
/// As for that function, and `address` must be aligned to 16 bytes.
pub unsafe fn add_four(address: u64, [a, b, c, d]: [f32; 4]) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("red.global.add.v4.f32 [{}], {{{}, {}, {}, {}}};",
            in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(nostack));
    }
}

/// Loads a `u32` before all of this thread's later accesses.
///
/// # Safety
/// As for [`fetch_add`].
pub unsafe fn load_acquire(address: u64) -> u32 {
    let value;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("ld.acquire.gpu.global.u32 {}, [{}];", lateout(reg32) value, in(reg64) address, options(nostack));
    }
    value
}

/// If `condition` holds, adds 1 to a `u32`, after all of this thread's earlier accesses.
///
/// # Safety
/// As for [`fetch_add`].
pub unsafe fn count_releasing_if(condition: bool, address: u64) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p red.release.gpu.global.add.u32 [{}], 1; }}",
            in(reg32) condition as u32, in(reg64) address, options(nostack));
    }
}

/// If `condition` holds, raises a `u32` to at least `floor`, after all of this thread's earlier
/// accesses.
///
/// # Safety
/// As for [`fetch_add`].
pub unsafe fn raise_releasing_if(condition: bool, address: u64, floor: u32) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p red.release.gpu.global.max.u32 [{}], {}; }}",
            in(reg32) condition as u32, in(reg64) address, in(reg32) floor, options(nostack));
    }
}
