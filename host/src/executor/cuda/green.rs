//! Green contexts: parts of a primary context, each with some of its SMs and streams of its own.
//!
//! They came with CUDA 12.4. Their functions are looked up at run time, so that a program that is
//! linked to an older driver still starts.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use super::driver::{call, check};
use crate::Result;

const FIRST_DRIVER: (u32, u32) = (12, 4);

/// `CUdevResource`, when it describes SMs.
#[repr(C, align(8))]
struct SmResource {
    head: [u32; 24],
    sm_count: u32,
    rest: [u32; 11],
}

type StreamGetGreenCtx = unsafe extern "C" fn(*mut c_void, *mut *mut c_void) -> u32;
type GreenCtxGetDevResource = unsafe extern "C" fn(*mut c_void, *mut SmResource, u32) -> u32;

/// The driver's functions for green contexts.
pub(super) struct GreenContexts {
    of_stream: StreamGetGreenCtx,
    resource: GreenCtxGetDevResource,
}

impl GreenContexts {
    /// None if the driver predates them.
    pub fn find(driver_version: (u32, u32)) -> Result<Option<Self>> {
        if driver_version < FIRST_DRIVER {
            return Ok(None);
        }
        let (of_stream, resource) =
            (address_of(c"cuStreamGetGreenCtx")?, address_of(c"cuGreenCtxGetDevResource")?);
        // SAFETY: these are the signatures of the version that was asked for.
        let (of_stream, resource) = unsafe {
            (
                std::mem::transmute::<*mut c_void, Option<StreamGetGreenCtx>>(of_stream),
                std::mem::transmute::<*mut c_void, Option<GreenCtxGetDevResource>>(resource),
            )
        };
        Ok(of_stream.zip(resource).map(|(of_stream, resource)| Self { of_stream, resource }))
    }

    /// The SMs of the green context that `stream` belongs to, if it belongs to one.
    ///
    /// # Safety
    /// `stream` is live, or is a default stream. Some context is current.
    pub unsafe fn sm_count(&self, stream: *mut c_void) -> Result<Option<u32>> {
        const SMS: u32 = 1;
        let mut green = null_mut();
        // SAFETY: the caller vouches for the stream, and the pointer is valid for the write.
        check("cuStreamGetGreenCtx", unsafe { (self.of_stream)(stream, &mut green) })?;
        if green.is_null() {
            return Ok(None);
        }
        let mut resource = SmResource { head: [0; 24], sm_count: 0, rest: [0; 11] };
        // SAFETY: the context outlives its stream, and the pointer is valid for the write.
        check("cuGreenCtxGetDevResource", unsafe { (self.resource)(green, &mut resource, SMS) })?;
        Ok(Some(resource.sm_count))
    }
}

fn address_of(name: &CStr) -> Result<*mut c_void> {
    let version = (FIRST_DRIVER.0 * 1000 + FIRST_DRIVER.1 * 10) as i32;
    let mut address = null_mut();
    // SAFETY: the name is NUL-terminated, and the pointer is valid for the write.
    unsafe { call!(cuGetProcAddress(name.as_ptr(), &mut address, version, 0)) }?;
    Ok(address)
}
