//! A GPU's primary context, made current only while we need it.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::driver::{call, sys};
use super::green::GreenContexts;
use crate::Result;

/// The handles up to this one (null, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`) mean a default
/// stream of whichever context is current.
const LAST_DEFAULT_STREAM: usize = 2;

/// A reference to the primary context of one GPU.
pub(crate) struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
    green: Option<GreenContexts>,
}

// SAFETY: the driver lets any number of threads use a context at once.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    /// Unlike cust's `Context::new`, this leaves the thread's current context alone.
    pub(super) fn retain(device: cust::device::Device, driver_version: (u32, u32)) -> Result<Self> {
        let green = GreenContexts::find(driver_version)?;
        let (device, mut handle) = (device.as_raw(), null_mut());
        // SAFETY: the device came from the driver.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        Ok(Self { device, handle, green })
    }

    pub(super) fn id(&self) -> usize {
        self.handle.addr()
    }

    /// Runs `work` in this context, and then restores the thread's own.
    pub fn with<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if current()? == self.handle { work() } else { self.pushed(work) }
    }

    /// Runs `work` where `stream` means what it does to the caller. That is in this context, unless
    /// it is a default stream and one of this GPU's green contexts is current.
    pub fn with_stream<T>(
        &self,
        stream: *mut c_void,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let current = current()?;
        let is_implicit = stream.addr() <= LAST_DEFAULT_STREAM && !current.is_null();
        if current == self.handle || (is_implicit && self.green_is_current()?) {
            work()
        } else {
            self.pushed(work)
        }
    }

    /// The SMs that work on `stream` is confined to, if it is a green context's.
    ///
    /// # Safety
    /// `stream` is live, or is a default stream.
    pub unsafe fn green_sm_count(&self, stream: *mut c_void) -> Result<Option<u32>> {
        let Some(green) = &self.green else { return Ok(None) };
        // SAFETY: the caller vouches for the stream, and a context is current.
        self.with_stream(stream, || unsafe { green.sm_count(stream) })
    }

    /// Needs some context to be current.
    fn green_is_current(&self) -> Result<bool> {
        let Some(green) = &self.green else { return Ok(false) };
        let mut device = 0;
        // SAFETY: the pointer is valid for the write, and null is a default stream.
        unsafe {
            call!(cuCtxGetDevice(&mut device))?;
            Ok(device == self.device && green.sm_count(null_mut())?.is_some())
        }
    }

    fn pushed<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: we hold a reference to the context.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle)) }?;
        let _pushed = Pushed;
        work()
    }
}

/// The thread's current context, or null.
fn current() -> Result<sys::CUcontext> {
    let mut current = null_mut();
    // SAFETY: the pointer is valid for the write.
    unsafe { call!(cuCtxGetCurrent(&mut current)) }.map(|()| current)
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
