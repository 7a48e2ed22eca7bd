//! What FlashCore's own tools need. **Not stable**: any release may change or remove any of it.

mod block_mask;
#[cfg(feature = "cuda")]
mod stream;

use std::sync::Arc;

pub use self::block_mask::{MaskBuild, MaskSource, block_mask_in};
#[cfg(feature = "cuda")]
pub use self::stream::{Graph, Stream};
pub use crate::catalog::{Catalog, CatalogError, CompiledKernel};
#[cfg(feature = "sim")]
pub use crate::executor::sim::Simulator;
use crate::kernels::Kernel;
pub use crate::tuning::{TunedShape, TuningEntry, TuningTable, family_and_parameters};
use crate::{DType, Device, Result, Tensor};

/// The seed, progress and counters of a simulated device.
///
/// A kernel's fault is an [`Error::Simulator`](crate::Error::Simulator) that downcasts to
/// [`flashcore_sim::LaunchError`].
#[cfg(feature = "sim")]
pub fn simulator(device: &Device) -> Option<&Simulator> {
    (&*device.executor as &dyn std::any::Any).downcast_ref()
}

/// The size of the device's L2 cache.
pub fn l2_bytes(device: &Device) -> usize {
    device.executor.description().l2_bytes
}

/// The same device, planned for as if it had this many SMs. With few, small problems make each
/// block work through many tiles.
pub fn with_sm_count(device: &Device, sm_count: u32) -> Device {
    let mut device = device.clone();
    device.machine.sm_count = sm_count.max(1);
    device
}

/// As [`Device::with_tuning`], but the caller shows the warnings.
pub fn with_tuning(device: &Device, table: &std::path::Path) -> Result<(Device, Vec<String>)> {
    device.with_tuning_and_warnings(table)
}

/// A contiguous tensor whose memory has not been touched.
pub fn unwritten(device: &Device, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    Tensor::unwritten(device, dtype, shape)
}

/// Every kernel that the device knows, whether or not it can run it.
pub fn kernels(device: &Device) -> impl Iterator<Item = &CompiledKernel> {
    device.kernels.iter().map(|kernel| &**kernel)
}

/// The kernels that the device can run, with those of the steps before and after attention.
pub fn runnable_names(device: &Device) -> impl Iterator<Item = &str> {
    device.names_of(|_| true)
}

/// Has a GPU's driver compile a kernel now, not at its first launch. Threads can each load one.
#[cfg(feature = "cuda")]
pub fn load(device: &Device, name: &str) -> Result<()> {
    let gpu = (&*device.executor as &dyn std::any::Any).downcast_ref();
    gpu.map_or(Ok(()), |gpu| crate::executor::cuda::Gpu::load(gpu, device.kernels.named(name)?))
}

/// What each thread of a kernel uses.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Usage {
    /// Its registers.
    pub registers: u32,
    /// Its local memory, which is where spilled registers go.
    pub local_bytes: u32,
}

/// A kernel's usage as a GPU's driver compiled it; in the simulator, as assembled for its target.
/// The two differ when sm_80 PTX runs on a later card.
#[cfg(feature = "cuda")]
pub fn usage(device: &Device, name: &str) -> Result<Usage> {
    let kernel = device.kernels.named(name)?;
    let built = Usage { registers: kernel.registers, local_bytes: kernel.stack_bytes };
    let gpu = (&*device.executor as &dyn std::any::Any).downcast_ref();
    gpu.map_or(Ok(built), |gpu| crate::executor::cuda::Gpu::usage(gpu, kernel))
}

/// The PTX of a kernel.
pub fn ptx(device: &Device, name: &str) -> Result<String> {
    let kernel = device.kernels.named(name)?;
    kernel.ptx().map_err(|error| kernel.load_error(error))
}

/// The same device and memory, with other PTX for one kernel.
///
/// # Safety
/// On a GPU, as for [`Device::with_kernels`]. The simulator can be given anything.
pub unsafe fn with_ptx(device: &Device, name: &str, ptx: &str) -> Result<Device> {
    let edited = device.kernels.named(name)?.with_ptx(ptx);
    let mut device = device.clone();
    Arc::make_mut(&mut device.kernels).insert(Kernel::new(edited));
    Ok(device)
}
