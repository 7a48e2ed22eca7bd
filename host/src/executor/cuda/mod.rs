//! Runs plans on a GPU.

pub(crate) mod context;
pub(crate) mod driver;
mod function;
mod green;

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cust::device::{Device, DeviceAttribute};
use cust::error::CudaError;
use flashcore_kernels::variants::{self, Target};

use self::context::Context;
use self::driver::{call, check, code};
use self::function::Function;
use super::{Description, Enqueue, Executor};
use crate::kernels::Kernel;
use crate::plan::{Launch, Machine};
use crate::unstable::Usage;
use crate::{Arch, Error, Result};

/// The first driver that compiles PTX 8.3, and whose graphs can capture a launch that starts early.
const OLDEST_DRIVER: (u32, u32) = (12, 3);

pub(crate) struct Gpu {
    description: Description,
    pub context: Arc<Context>,
}

impl Gpu {
    pub fn open(ordinal: u32) -> Result<Self> {
        let driver_version = start_driver(ordinal)?;
        let count = Device::num_devices().map_err(failure_of("cuDeviceGetCount"))?;
        if ordinal >= count {
            return Err(Error::NoDevice { ordinal, count });
        }
        let device = Device::get_device(ordinal).map_err(failure_of("cuDeviceGet"))?;
        let description = describe(device, driver_version)?;
        Ok(Self { description, context: Arc::new(Context::retain(device, driver_version)?) })
    }

    /// Compiles a kernel now, unless that has been done.
    pub fn load(&self, kernel: &Kernel) -> Result<()> {
        self.function(kernel).map(drop)
    }

    pub fn usage(&self, kernel: &Kernel) -> Result<Usage> {
        self.context.with(|| self.function(kernel)?.usage())
    }

    /// Loads it into the primary context, which green contexts share and which outlives them.
    fn function<'k>(&self, kernel: &'k Kernel) -> Result<&'k Function> {
        kernel.loaded(|ptx| self.context.with(|| Function::load(&self.context, kernel, ptx)))
    }

    /// # Safety
    /// As for [`Executor::run`], within [`Context::with_stream`].
    unsafe fn launch(&self, launch: &Launch, stream: *mut c_void) -> Result<()> {
        let kernel = launch.kernel;
        let function = self.function(kernel)?;
        // Every kernel for this target executes `griddepcontrol.wait` before it relies on memory.
        // Started early, the backward pass's first would crowd onto the SMs that come free first.
        let may_start_early = kernel.variant.target == Target::Sm90a
            && kernel.variant.kernel != variants::Kernel::BackwardPrepare;
        // SAFETY: passed on from the caller.
        unsafe { function.launch(launch, may_start_early, stream) }
    }
}

/// Initialises the driver, and returns its version.
fn start_driver(ordinal: u32) -> Result<(u32, u32)> {
    let mut number = 0;
    // SAFETY: the flags must be 0, and the pointer is valid for the write.
    match unsafe { call!(cuInit(0)).and_then(|()| call!(cuDriverGetVersion(&mut number))) } {
        Err(Error::Driver { code: code::STUB_LIBRARY, .. }) => Err(Error::NoDriver),
        Err(Error::Driver { code: code::NO_DEVICE, .. }) => {
            Err(Error::NoDevice { ordinal, count: 0 })
        }
        other => other,
    }?;
    let version = (number as u32 / 1000, number as u32 % 1000 / 10);
    if version < OLDEST_DRIVER { Err(Error::OldDriver { version }) } else { Ok(version) }
}

fn describe(device: Device, driver_version: (u32, u32)) -> Result<Description> {
    let attribute = |which| {
        let value = device.get_attribute(which).map_err(failure_of("cuDeviceGetAttribute"));
        value.map(|value| value as u32)
    };
    let name = device.name().map_err(failure_of("cuDeviceGetName"))?;
    let capability = (
        attribute(DeviceAttribute::ComputeCapabilityMajor)?,
        attribute(DeviceAttribute::ComputeCapabilityMinor)?,
    );
    let Some(arch) = arch_of(capability) else { return Err(Error::OldGpu { name, capability }) };
    Ok(Description {
        name,
        machine: Machine { arch, sm_count: attribute(DeviceAttribute::MultiprocessorCount)? },
        l2_bytes: attribute(DeviceAttribute::L2CacheSize)? as usize,
        driver_version: Some(driver_version),
    })
}

/// Cards after Hopper lack its instructions, and differ in their shared memory.
fn arch_of(capability: (u32, u32)) -> Option<Arch> {
    match capability {
        (..8, _) => None,
        (9, 0) => Some(Arch::Sm90a),
        (8, 0 | 7) | (10, _) => Some(Arch::Sm80),
        (8, 6) => Some(Arch::Sm86),
        _ => Some(Arch::Sm89),
    }
}

fn failure_of(call: &'static str) -> impl Fn(CudaError) -> Error {
    move |error| check(call, error as u32).expect_err("cust has no error with code 0")
}

impl Executor for Gpu {
    fn description(&self) -> &Description {
        &self.description
    }

    fn address_space(&self) -> usize {
        self.context.id()
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the pointer is valid for the write.
        match self.context.with(|| unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) }) {
            Err(Error::Driver { code: code::OUT_OF_MEMORY, .. }) => {
                Err(Error::OutOfMemory { bytes })
            }
            other => other.map(|()| address),
        }
    }

    fn free(&self, address: u64) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the allocation is ours, and the work that used it has finished.
        self.context.with(|| unsafe { call!(cuMemFree_v2(address)) })
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let to = bytes.as_mut_ptr().cast();
        // SAFETY: the slice has this length, and the copy has finished when the call returns.
        self.context.with(|| unsafe { call!(cuMemcpyDtoH_v2(to, address, bytes.len())) })
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let from = bytes.as_ptr().cast();
        // SAFETY: the slice has this length, and has been read when the call returns.
        self.context.with(|| unsafe { call!(cuMemcpyHtoD_v2(address, from, bytes.len())) })?;
        self.synchronize()
    }

    fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the range is within one of our allocations.
        self.context.with(|| unsafe { call!(cuMemsetD8Async(address, 0, bytes, null_mut())) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the default stream always exists.
        self.context.with(|| unsafe { call!(cuStreamSynchronize(null_mut())) })
    }

    fn on_default_stream(&self, enqueue: Enqueue) -> Result<()> {
        self.context.with(|| enqueue(null_mut()))
    }

    unsafe fn sm_limit(&self, stream: *mut c_void) -> Result<Option<u32>> {
        // SAFETY: passed on from the caller.
        unsafe { self.context.green_sm_count(stream) }
    }

    unsafe fn run(&self, launches: &[Launch], stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller vouches for the memory and the stream, and the context is current.
        let queue = |launch| unsafe { self.launch(launch, stream) };
        self.context.with_stream(stream, || launches.iter().try_for_each(queue))
    }
}
