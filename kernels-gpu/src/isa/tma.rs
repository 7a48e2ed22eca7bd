//! The tensor copy engine. One thread starts each copy, and coordinates come innermost first.

use core::arch::asm;

use super::barrier::MBarrier;

/// The address of an encoded [`TensorMap`](crate::abi::TensorMap).
#[derive(Clone, Copy)]
pub struct Map(u64);

impl Map {
    /// # Safety
    /// `address` must hold a map, for as long as the kernel runs, whose tensor is readable.
    pub unsafe fn at(address: u64) -> Self {
        Self(address)
    }

    /// Starts fetching the map itself, so that the first copy need not wait for it.
    pub fn prefetch(self) {
        // SAFETY: the address is that of a map.
        unsafe { asm!("prefetch.tensormap [{}];", in(reg64) self.0, options(nostack)) }
    }

    /// Starts bringing a box of a four-dimensional tensor into L2.
    pub fn prefetch_4d(self, [a, b, c, d]: [u32; 4]) {
        // SAFETY: the copy engine keeps to the map's bounds.
        unsafe {
            asm!("cp.async.bulk.prefetch.tensor.4d.L2.global [{}, {{{}, {}, {}, {}}}];",
                in(reg64) self.0, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(nostack));
        }
    }

    /// Starts copying a box of a four-dimensional tensor to shared memory; `done` counts its bytes.
    ///
    /// # Safety
    /// Nothing else may use the box's bytes at `to` until `done` says that they have come.
    pub unsafe fn load_4d(self, to: u32, [a, b, c, d]: [u32; 4], done: MBarrier) {
        // SAFETY: the caller vouches for `to`, and the copy engine keeps to the map's bounds.
        unsafe {
            asm!("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes \
                  [{}], [{}, {{{}, {}, {}, {}}}], [{}];",
                in(reg32) to, in(reg64) self.0, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                in(reg32) done.address(), options(nostack));
        }
    }

    /// [`load_4d`](Self::load_4d) for five dimensions.
    ///
    /// # Safety
    /// As for `load_4d`.
    pub unsafe fn load_5d(self, to: u32, [a, b, c, d, e]: [u32; 5], done: MBarrier) {
        // SAFETY: the caller vouches for `to`, and the copy engine keeps to the map's bounds.
        unsafe {
            asm!("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes \
                  [{}], [{}, {{{}, {}, {}, {}, {}}}], [{}];",
                in(reg32) to, in(reg64) self.0, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, in(reg32) e,
                in(reg32) done.address(), options(nostack));
        }
    }
}
