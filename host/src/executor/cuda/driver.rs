//! Calling the driver: cust's bindings, and the newer functions that they lack.

use std::ffi::{CStr, c_char, c_void};

use cust::sys::{CUfunction, CUresult, CUstream};

use crate::{Error, Result};

/// The `CUresult`s that get an error of their own.
pub(super) mod code {
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const STUB_LIBRARY: u32 = 34;
    pub const NO_DEVICE: u32 = 100;
    pub const UNSUPPORTED_PTX_VERSION: u32 = 222;
    pub const SYSTEM_DRIVER_MISMATCH: u32 = 803;
}

/// cust's bindings, which stop at CUDA 11.4, and what we need of 12.0.
pub(crate) mod sys {
    pub use cust::sys::*;

    pub use super::{cuLaunchKernelEx, cuTensorMapEncodeTiled};
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: CUstream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// `CUlaunchAttribute`: an identifier, and a union of 64 bytes.
#[repr(C)]
pub struct LaunchAttribute {
    id: u32,
    value: [u64; 8],
}

impl LaunchAttribute {
    /// Lets a kernel start before the one ahead of it in the stream has finished.
    pub const PROGRAMMATIC_STREAM_SERIALIZATION: Self =
        Self { id: 6, value: [1, 0, 0, 0, 0, 0, 0, 0] };
}

/// `CUtensorMap`.
#[repr(C, align(128))]
pub struct EncodedTensorMap(pub [u8; 128]);

unsafe extern "C" {
    pub fn cuLaunchKernelEx(
        config: *const LaunchConfig,
        function: CUfunction,
        parameters: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> CUresult;

    pub fn cuTensorMapEncodeTiled(
        map: *mut EncodedTensorMap,
        element: u32,
        rank: u32,
        base: u64,
        dims: *const u64,
        strides_bytes: *const u64,
        box_dims: *const u32,
        element_strides: *const u32,
        interleave: u32,
        swizzle: u32,
        l2_promotion: u32,
        out_of_bounds_fill: u32,
    ) -> CUresult;

    /// Declared here to take a number, which need not be one of cust's codes.
    #[allow(clashing_extern_declarations)]
    fn cuGetErrorString(code: u32, text: *mut *const c_char) -> u32;
}

/// A driver function whose result can be read as a number. Read as cust's `CUresult`, a code
/// newer than that enum would be undefined behaviour.
pub(crate) trait Numbered {
    type Function;
    fn numbered(self) -> Self::Function;
}

macro_rules! numbered {
    ($(($($argument:ident)*))*) => {$(
        impl<$($argument),*> Numbered for unsafe extern "C" fn($($argument),*) -> CUresult {
            type Function = unsafe extern "C" fn($($argument),*) -> u32;

            fn numbered(self) -> Self::Function {
                // SAFETY: the function is C, where a `CUresult` is a 32-bit integer.
                unsafe { std::mem::transmute::<Self, Self::Function>(self) }
            }
        }
    )*};
}
numbered! { (A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F G H I J K L) }

/// Calls a function of [`sys`], and turns its status into a [`Result`].
macro_rules! call {
    (@inferred $argument:expr) => { _ };
    ($name:ident($($argument:expr),* $(,)?)) => {{
        use $crate::executor::cuda::driver::{Numbered, check, sys};
        let function: unsafe extern "C" fn($(call!(@inferred $argument)),*) -> _ = sys::$name;
        check(stringify!($name), function.numbered()($($argument),*))
    }};
}
pub(crate) use call;

#[inline]
pub(crate) fn check(call: &'static str, code: u32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::Driver { call, code, message: describe(code) }) }
}

#[cold]
fn describe(code: u32) -> String {
    if code == code::SYSTEM_DRIVER_MISMATCH {
        return "libcuda and the kernel module differ in version; reboot, or reinstall the driver"
            .into();
    }
    let mut text = std::ptr::null();
    // SAFETY: on success the driver points `text` at a static C string.
    unsafe {
        match cuGetErrorString(code, &mut text) {
            0 => CStr::from_ptr(text).to_string_lossy().into_owned(),
            _ => "unknown error".into(),
        }
    }
}
