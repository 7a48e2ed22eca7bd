//! A GPU's primary context, made current only while we need it.

use std::ptr::null_mut;

use super::driver::{call, sys};
use crate::Result;

/// A reference to the primary context of one GPU.
pub(crate) struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
}

// SAFETY: the driver lets any number of threads use a context at once.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    /// Unlike cust's `Context::new`, this leaves the thread's current context alone.
    pub(super) fn retain(device: cust::device::Device) -> Result<Self> {
        let (device, mut handle) = (device.as_raw(), null_mut());
        // SAFETY: the device came from the driver.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        Ok(Self { device, handle })
    }

    pub(super) fn id(&self) -> usize {
        self.handle.addr()
    }

    /// Runs `work` in this context, and then restores the thread's own.
    pub fn with<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut current = null_mut();
        // SAFETY: the pointer is valid for the write.
        unsafe { call!(cuCtxGetCurrent(&mut current)) }?;
        if current == self.handle {
            return work();
        }
        // SAFETY: we hold a reference to the context.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle)) }?;
        let _pushed = Pushed;
        work()
    }
}

/// Pops the context that was last pushed, even during a panic.
struct Pushed;

impl Drop for Pushed {
    fn drop(&mut self) {
        // SAFETY: the pointer is valid for the write.
        let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut null_mut())) };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this gives up the reference that `retain` took.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}
