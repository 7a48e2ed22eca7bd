//! Defines the `cu*` functions that FlashCore calls, as forwarders to a driver opened on first use.
//!
//! A program linked to `libcuda` cannot start without it. One linked to this crate can, and its
//! calls then return `CUDA_ERROR_STUB_LIBRARY`. A function that the driver is too old to have
//! returns `CUDA_ERROR_NOT_FOUND`.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

type Pointer = *mut c_void;
type Status = u32;

const STUB_LIBRARY: Status = 34;
const NOT_FOUND: Status = 500;

/// The address of `symbol` in `library`, which stays open for good.
fn find(library: &CStr, symbol: &CStr) -> Result<usize, Status> {
    // SAFETY: the name is NUL-terminated, and the driver's initialisers have no preconditions.
    let handle = unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_NOW) };
    if handle.is_null() {
        return Err(STUB_LIBRARY);
    }
    // SAFETY: the handle is open and the name is NUL-terminated.
    let address = unsafe { libc::dlsym(handle, symbol.as_ptr()) };
    if address.is_null() { Err(NOT_FOUND) } else { Ok(address as usize) }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            type Function = unsafe extern "C" fn($($type),*) -> Status;
            const NAME: &CStr =
                match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                };
            static ADDRESS: OnceLock<Result<usize, Status>> = OnceLock::new();
            match *ADDRESS.get_or_init(|| find(c"libcuda.so.1", NAME)) {
                // SAFETY: the driver's function has this signature, and our caller meets its terms.
                Ok(address) => unsafe {
                    std::mem::transmute::<usize, Function>(address)($($argument),*)
                },
                Err(status) => status,
            }
        }
        // Keeps the symbol out of a shared library's exports, where it would shadow the driver's.
        std::arch::global_asm!(concat!(".hidden ", stringify!($name)));
    )*};
}

forward! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: Pointer);
    cuGetProcAddress(symbol: Pointer, address: Pointer, version: i32, flags: u64);
    cuGetErrorString(status: Status, text: Pointer);

    cuDeviceGetCount(count: Pointer);
    cuDeviceGet(device: Pointer, ordinal: i32);
    cuDeviceGetName(name: Pointer, capacity: i32, device: i32);
    cuDeviceGetAttribute(value: Pointer, attribute: u32, device: i32);
    cuDevicePrimaryCtxRetain(context: Pointer, device: i32);
    cuDevicePrimaryCtxRelease_v2(device: i32);

    cuCtxGetCurrent(context: Pointer);
    cuCtxGetDevice(device: Pointer);
    cuCtxPushCurrent_v2(context: Pointer);
    cuCtxPopCurrent_v2(context: Pointer);

    cuMemAlloc_v2(address: Pointer, bytes: usize);
    cuMemFree_v2(address: u64);
    cuMemcpyHtoD_v2(to: u64, from: Pointer, bytes: usize);
    cuMemcpyDtoH_v2(to: Pointer, from: u64, bytes: usize);
    cuMemsetD8Async(address: u64, value: u8, count: usize, stream: Pointer);

    cuModuleLoadDataEx(module: Pointer, image: Pointer, count: u32, keys: Pointer, values: Pointer);
    cuModuleUnload(module: Pointer);
    cuModuleGetFunction(function: Pointer, module: Pointer, name: Pointer);
    cuFuncSetAttribute(function: Pointer, attribute: u32, value: i32);
    cuFuncGetAttribute(value: Pointer, attribute: u32, function: Pointer);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: Pointer, function: Pointer, threads: i32, shared_bytes: usize
    );
    cuLaunchKernelEx(config: Pointer, function: Pointer, parameters: Pointer, extra: Pointer);
    cuTensorMapEncodeTiled(
        map: Pointer, element: u32, rank: u32, base: u64, dims: Pointer, strides: Pointer,
        box_dims: Pointer, steps: Pointer, interleave: u32, swizzle: u32, l2_promotion: u32,
        fill: u32
    );

    cuStreamCreate(stream: Pointer, flags: u32);
    cuStreamDestroy_v2(stream: Pointer);
    cuStreamSynchronize(stream: Pointer);
    cuStreamBeginCapture_v2(stream: Pointer, mode: u32);
    cuStreamEndCapture(stream: Pointer, graph: Pointer);
    cuThreadExchangeStreamCaptureMode(mode: Pointer);

    cuGraphInstantiateWithFlags(executable: Pointer, graph: Pointer, flags: u64);
    cuGraphLaunch(executable: Pointer, stream: Pointer);
    cuGraphExecDestroy(executable: Pointer);
    cuGraphDestroy(graph: Pointer);

    cuEventCreate(event: Pointer, flags: u32);
    cuEventDestroy_v2(event: Pointer);
    cuEventRecord(event: Pointer, stream: Pointer);
    cuEventSynchronize(event: Pointer);
    cuEventElapsedTime(milliseconds: Pointer, start: Pointer, end: Pointer);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_a_missing_library_from_a_missing_function() {
        assert_eq!(find(c"libflashcore-absent.so", c"cuInit"), Err(STUB_LIBRARY));
        assert_eq!(find(c"libc.so.6", c"cuInit"), Err(NOT_FOUND));
        assert!(find(c"libc.so.6", c"getpid").is_ok());
    }
}
