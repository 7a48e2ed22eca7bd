//! A stand-in for `libcuda.so.1` that computes nothing. It prints each launch, refuses work outside
//! its context, and has the defect that `MOCK_DEFECT` names.
#![allow(non_snake_case)]

use std::cell::RefCell;
use std::ffi::{CStr, c_char};

const PRIMARY: usize = 0xc0;
/// A green context of 16 SMs, and a stream of it.
const GREEN: usize = 0xc1;
const GREEN_STREAM: usize = 0x51;
/// A green context of another GPU.
const FOREIGN: usize = 0xc2;

thread_local!(static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });

fn has(defect: &str) -> bool {
    std::env::var("MOCK_DEFECT").is_ok_and(|named| named == defect)
}

fn fails(defect: &str, code: u32) -> u32 {
    if has(defect) { code } else { 0 }
}

fn current() -> usize {
    CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

fn in_context(status: u32) -> u32 {
    if current() == PRIMARY { status } else { 201 }
}

/// Green contexts can launch what the primary context has loaded.
fn in_primary_or_green(status: u32) -> u32 {
    if current() == GREEN { status } else { in_context(status) }
}

fn context_of(stream: usize) -> usize {
    match stream {
        0..=2 => current(),
        GREEN_STREAM => GREEN,
        _ => PRIMARY,
    }
}

fn set<T>(to: &mut T, value: T) -> u32 {
    *to = value;
    0
}

#[repr(C)]
struct LaunchConfig {
    grid_and_block: [u32; 6],
    shared_bytes: u32,
    stream: usize,
    attribute: &'static [u32; 3],
    attributes: u32,
}

macro_rules! export {
    ($($name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 $body
    )*};
}

export! {
    cuInit() { fails("no_card", 100) + fails("mismatch", 803) }
    cuDriverGetVersion(version: &mut i32) {
        set(version, if has("old_driver") { 11_080 } else if has("no_green") { 12_030 } else { 12_040 })
    }
    cuGetProcAddress(name: *const c_char, address: &mut *const ()) {
        match unsafe { CStr::from_ptr(name) }.to_bytes() {
            _ if has("no_green") => 500,
            b"cuStreamGetGreenCtx" => set(address, cuStreamGetGreenCtx as _),
            b"cuGreenCtxGetDevResource" => set(address, cuGreenCtxGetDevResource as _),
            _ => 500,
        }
    }
    cuStreamGetGreenCtx(stream: usize, green: &mut usize) {
        match context_of(stream) {
            0 => 201,
            context @ (GREEN | FOREIGN) => set(green, context),
            _ => set(green, 0),
        }
    }
    cuGreenCtxGetDevResource(_: usize, resource: &mut [u32; 36]) { set(&mut resource[24], 16) }
    cuGetErrorString(_: u32, text: &mut *const c_char) { set(text, c"mocked".as_ptr()) }
    cuDeviceGetCount(count: &mut i32) { set(count, 1) }
    cuDeviceGet(device: &mut i32) { set(device, 0) }
    cuDeviceGetName(name: &mut [u8; 5]) { set(name, *b"Mock\0") }
    cuDeviceGetAttribute(value: &mut i32, attribute: u32) {
        set(value, match attribute {
            16 => 132,
            75 if has("old_card") => 7,
            75 => 9,
            _ => 0,
        })
    }
    cuDevicePrimaryCtxRetain(context: &mut usize) { set(context, PRIMARY) + fails("busy", 46) }
    cuDevicePrimaryCtxRelease_v2() {
        println!("released with {} contexts pushed", CONTEXTS.with_borrow(Vec::len));
        0
    }
    cuCtxGetCurrent(context: &mut usize) { set(context, current()) }
    cuCtxGetDevice(device: &mut i32) { if current() == 0 { 201 } else { set(device, (current() == FOREIGN).into()) } }
    cuCtxPushCurrent_v2(context: usize) { CONTEXTS.with_borrow_mut(|stack| stack.push(context)); 0 }
    cuCtxPopCurrent_v2() { CONTEXTS.with_borrow_mut(Vec::pop).map_or(201, |_| 0) }
    cuMemAlloc_v2(address: &mut u64) {
        static COUNT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        set(address, COUNT.fetch_add(1, std::sync::atomic::Ordering::Relaxed) << 40);
        in_context(fails("full", 2))
    }
    cuMemFree_v2() { in_context(0) }
    cuMemsetD8Async() { in_context(0) }
    cuStreamSynchronize() { in_context(0) }
    cuThreadExchangeStreamCaptureMode() { 0 }
    cuModuleLoadDataEx(_: usize, _: usize, _: u32, _: usize, log: &mut &mut [u8; 14]) {
        println!("compiled");
        if has("old_compiler") {
            **log = *b"too new\nfatal\0";
        }
        in_context(fails("old_compiler", 222))
    }
    cuModuleUnload() { in_context(0) }
    cuModuleGetFunction() { in_context(0) }
    cuFuncSetAttribute() { in_context(0) }
    cuTensorMapEncodeTiled(map: usize) { in_primary_or_green(u32::from(!map.is_multiple_of(64))) }
    cuLaunchKernelEx(config: &LaunchConfig) {
        let LaunchConfig { grid_and_block, attribute: [id, _, value], attributes, stream, .. } = config;
        let context = context_of(*stream);
        println!("launched {grid_and_block:?} in {context:x} with {attributes} attribute {id}={value}");
        in_primary_or_green(0)
    }
}
