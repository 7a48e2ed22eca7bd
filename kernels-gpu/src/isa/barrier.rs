//! Named barriers, which live in the SM, and mbarriers, which live in shared memory.

use core::arch::asm;

use super::ordering;

ordering! {
    /// Arrives at barrier `id` (below 16), and waits until `threads` have. Whole warps must call it.
    pub fn sync(id, threads) = "bar.sync {}, {};";
    /// Arrives at barrier `id`, which expects `threads`, and goes on. Whole warps must call it.
    pub fn arrive(id, threads) = "bar.arrive {}, {};";
    /// Orders this thread's earlier writes to shared memory before what the copy engine and the
    /// tensor cores do after the next barrier.
    pub fn fence_async_proxy() = "fence.proxy.async.shared::cta;";
}

/// A barrier whose phase ends when a set number of arrivals, and all announced bytes, have come.
#[derive(Clone, Copy)]
pub struct MBarrier {
    address: u32,
}

impl MBarrier {
    /// Its size and alignment.
    pub const BYTES: u32 = 8;

    /// # Safety
    /// The bytes at `address` must serve nothing else, and [`init`](Self::init) must come first.
    pub unsafe fn at(address: u32) -> Self {
        Self { address }
    }

    pub(super) fn address(self) -> u32 {
        self.address
    }

    /// Starts phase 0, and sets the arrivals that each phase needs. One thread calls it.
    pub fn init(self, arrivals: u32) {
        // SAFETY: the address is this barrier's.
        unsafe {
            asm!("mbarrier.init.shared::cta.b64 [{}], {};", in(reg32) self.address, in(reg32) arrivals, options(nostack));
        }
    }

    /// Arrives if `condition` holds, without a branch.
    pub fn arrive_if(self, condition: bool) {
        // SAFETY: the address is this barrier's.
        unsafe {
            asm!("{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p mbarrier.arrive.shared::cta.b64 _, [{}]; }}",
                in(reg32) condition as u32, in(reg32) self.address, options(nostack));
        }
    }

    /// Arrives, and announces that copies will bring `bytes` in this phase.
    pub fn arrive_expecting(self, bytes: u32) {
        // SAFETY: the address is this barrier's.
        unsafe {
            asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};",
                in(reg32) self.address, in(reg32) bytes, options(nostack));
        }
    }

    /// Keeps this phase from ending before the `cp.async` that this thread has started have arrived.
    pub fn wait_for_own_copies(self) {
        // SAFETY: the address is this barrier's.
        unsafe {
            asm!("cp.async.mbarrier.arrive.shared::cta.b64 [{}];", in(reg32) self.address, options(nostack));
        }
    }

    /// Whether the latest phase of this `parity` has ended; it may sleep a while first. A fresh
    /// barrier counts an odd phase as ended.
    pub fn try_wait(self, parity: u32) -> bool {
        let ended: u32;
        // SAFETY: the address is this barrier's.
        unsafe {
            asm!("{{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [{1}], {2}; selp.u32 {0}, 1, 0, p; }}",
                lateout(reg32) ended, in(reg32) self.address, in(reg32) parity, options(nostack));
        }
        ended != 0
    }
}
