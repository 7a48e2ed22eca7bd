//! The tensor copy engine. One thread starts each copy, and coordinates come innermost first.

use core::arch::asm;

use super::barrier::MBarrier;
use super::ordering;
use crate::abi::TensorMap;

ordering! {
    /// Closes a group of this thread's copies to global memory.
    pub fn commit() = "cp.async.bulk.commit_group;";
    /// Waits until this thread's groups have read their shared memory.
    pub fn wait_until_read() = "cp.async.bulk.wait_group.read 0;";
    /// Waits until this thread's groups have finished.
    pub fn wait_until_written() = "cp.async.bulk.wait_group 0;";
    /// Orders this thread's own accesses to global memory against those of the copy engine.
    pub fn fence_global() = "fence.proxy.async.global;";
}

/// Starts copying `bytes` to shared memory; `done` counts them.
///
/// # Safety
/// The size and both addresses must be multiples of 16, and `from` readable. Nothing else may use
/// the bytes at `to` until `done` says that they have come.
pub unsafe fn load(to: u32, from: u64, bytes: u32, done: MBarrier) {
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        asm!("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}], {}, [{}];",
            in(reg32) to, in(reg64) from, in(reg32) bytes, in(reg32) done.address(), options(nostack));
    }
}

/// Starts copying `bytes` to global memory.
///
/// # Safety
/// The size and both addresses must be multiples of 16. Nothing else may access the bytes at `to`
/// until they have been written, and those at `from` must stay as they are until they have been read.
pub unsafe fn store(to: u64, from: u32, bytes: u32) {
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        asm!("cp.async.bulk.global.shared::cta.bulk_group [{}], [{}], {};",
            in(reg64) to, in(reg32) from, in(reg32) bytes, options(nostack));
    }
}

/// Starts adding `bytes` of `f32` to global memory, each atomically.
///
/// # Safety
/// The size and both addresses must be multiples of 16. The bytes at `to` must only be accessed
/// atomically, and those at `from` must stay as they are until they have been read.
pub unsafe fn add(to: u64, from: u32, bytes: u32) {
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        asm!("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [{}], [{}], {};",
            in(reg64) to, in(reg32) from, in(reg32) bytes, options(nostack));
    }
}

/// The address of an encoded [`TensorMap`], and how L2 treats its loads.
#[derive(Clone, Copy)]
pub struct Map {
    address: u64,
    policy: u64,
    /// The column at which a box is that of the next map instead.
    narrow_column: Option<u32>,
}

impl Map {
    /// # Safety
    /// `address` must hold a map, for as long as the kernel runs, whose tensor is readable.
    pub unsafe fn at(address: u64) -> Self {
        let policy;
        // SAFETY: the instruction touches only registers.
        unsafe {
            asm!("createpolicy.fractional.L2::evict_normal.b64 {};", out(reg64) policy, options(pure, nomem, nostack));
        }
        Self { address, policy, narrow_column: None }
    }

    /// The same for a tensor of so many `columns`, and boxes of `box_columns`.
    ///
    /// # Safety
    /// As for [`at`](Self::at), and `address` must hold its [`PanelMaps`](crate::abi::PanelMaps).
    pub unsafe fn of_panels(address: u64, columns: u32, box_columns: u32) -> Self {
        let narrow = columns % box_columns;
        // SAFETY: the caller vouches for the maps.
        Self {
            narrow_column: (narrow != 0).then_some(columns - narrow),
            ..unsafe { Self::at(address) }
        }
    }

    fn address_for(self, column: u32) -> u64 {
        self.address + (self.narrow_column == Some(column)) as u64 * size_of::<TensorMap>() as u64
    }

    /// The same map, for data that is read once, and so should be the first to leave L2.
    pub fn streaming(self) -> Self {
        let policy;
        // SAFETY: the instruction touches only registers.
        unsafe {
            asm!("createpolicy.fractional.L2::evict_first.b64 {};", out(reg64) policy, options(pure, nomem, nostack));
        }
        Self { policy, ..self }
    }

    /// Starts fetching the map itself, so that the first copy need not wait for it.
    pub fn prefetch(self) {
        // SAFETY: each address is that of a map.
        let fetch =
            |map: u64| unsafe { asm!("prefetch.tensormap [{}];", in(reg64) map, options(nostack)) };
        fetch(self.address);
        if let Some(column) = self.narrow_column {
            fetch(self.address_for(column));
        }
    }

    /// Starts bringing a box of a four-dimensional tensor into L2.
    pub fn prefetch_4d(self, [a, b, c, d]: [u32; 4]) {
        // SAFETY: the copy engine keeps to the map's bounds.
        unsafe {
            asm!("cp.async.bulk.prefetch.tensor.4d.L2.global [{}, {{{}, {}, {}, {}}}];",
                in(reg64) self.address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(nostack));
        }
    }

    /// Starts copying a box of a four-dimensional tensor to shared memory; `done` counts its bytes.
    ///
    /// # Safety
    /// Nothing else may use the box's bytes at `to` until `done` says that they have come.
    pub unsafe fn load_4d(self, to: u32, [a, b, c, d]: [u32; 4], done: MBarrier) {
        // SAFETY: the caller vouches for `to`, and the copy engine keeps to the map's bounds.
        unsafe {
            asm!("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint \
                  [{}], [{}, {{{}, {}, {}, {}}}], [{}], {};",
                in(reg32) to, in(reg64) self.address_for(a), in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                in(reg32) done.address(), in(reg64) self.policy, options(nostack));
        }
    }

    /// [`load_4d`](Self::load_4d) into each block of the cluster whose rank's bit is set in `ranks`.
    /// L2 is read once.
    ///
    /// # Safety
    /// As for that function, in each of those blocks.
    pub unsafe fn multicast_4d(self, to: u32, [a, b, c, d]: [u32; 4], done: MBarrier, ranks: u16) {
        // SAFETY: the caller vouches for `to`, and the copy engine keeps to the map's bounds.
        unsafe {
            asm!("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint \
                  [{}], [{}, {{{}, {}, {}, {}}}], [{}], {}, {};",
                in(reg32) to, in(reg64) self.address_for(a), in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                in(reg32) done.address(), in(reg16) ranks, in(reg64) self.policy, options(nostack));
        }
    }
}
