//! Copies from global to shared memory that go on behind the thread that starts them.

use core::arch::asm;

use super::ordering;

ordering! {
    /// Closes a group of this thread's copies.
    pub fn commit() = "cp.async.commit_group;";
    /// Waits until all but this thread's latest `PENDING` groups have arrived. Other threads see
    /// their bytes after the next barrier.
    pub fn wait<const PENDING>() = "cp.async.wait_group {};";
}

/// Starts copying 4, 8 or 16 `BYTES`. Unless they `exist`, it reads nothing and writes zeros. Only
/// copies of 16 can bypass the L1 cache, and they do.
///
/// # Safety
/// Both addresses must be aligned, and `from` readable if the bytes exist. Nothing else may use
/// the bytes at `to` until the copy has been waited for.
pub unsafe fn start<const BYTES: u32>(to: u32, from: u64, exist: bool) {
    macro_rules! instruction {
        ($cache:literal) => {
            asm!(
                concat!("{{ .reg .pred p; setp.eq.u32 p, {}, 0; cp.async.", $cache, ".shared.global.L2::128B [{}], [{}], {}, p; }}"),
                in(reg32) exist as u32, in(reg32) to, in(reg64) from, const BYTES, options(nostack),
            )
        };
    }
    // SAFETY: the caller vouches for the addresses.
    unsafe { if const { BYTES == 16 } { instruction!("cg") } else { instruction!("ca") } }
}

/// [`start`] for 16 bytes, which brings no others into L2 with them.
///
/// # Safety
/// As for that function.
pub unsafe fn start_exactly(to: u32, from: u64, exist: bool) {
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        asm!("{{ .reg .pred p; setp.eq.u32 p, {}, 0; cp.async.cg.shared.global [{}], [{}], 16, p; }}",
            in(reg32) exist as u32, in(reg32) to, in(reg64) from, options(nostack));
    }
}

/// [`start`] for 16 bytes if `condition` holds, without a branch.
///
/// # Safety
/// As for that function, if it holds.
pub unsafe fn start_if(condition: bool, to: u32, from: u64, exist: bool) {
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        asm!("{{ .reg .pred p, q; setp.ne.u32 q, {}, 0; setp.eq.u32 p, {}, 0; @q cp.async.cg.shared.global.L2::128B [{}], [{}], 16, p; }}",
            in(reg32) condition as u32, in(reg32) exist as u32, in(reg32) to, in(reg64) from, options(nostack));
    }
}
