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

/// Starts bringing the cache line at `address` into L2.
///
/// # Safety
/// `address` must be readable.
pub unsafe fn prefetch(address: u64) {
    // SAFETY: the caller vouches for the address.
    unsafe { asm!("prefetch.global.L2 [{}];", in(reg64) address, options(nostack)) }
}
