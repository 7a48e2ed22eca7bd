//! What carries out a plan: the driver, or the simulator.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(feature = "sim")]
pub(crate) mod sim;

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use crate::Result;
use crate::plan::{Launch, Machine};

/// Queues work on the stream that it is given.
pub(crate) type Enqueue<'a> = Box<dyn FnOnce(*mut c_void) -> Result<()> + 'a>;

/// What never changes about a device.
pub(crate) struct Description {
    pub name: String,
    pub machine: Machine,
    pub l2_bytes: usize,
    pub driver_version: Option<(u32, u32)>,
}

/// A device's memory and its means of running kernels. Methods that take no stream are ordered on
/// the primary context's default stream, and take only ranges within what
/// [`allocate`](Self::allocate) gave.
pub(crate) trait Executor: Any + Send + Sync {
    fn description(&self) -> &Description;

    /// Equal for two executors if they share their memory and their default stream.
    fn address_space(&self) -> usize;

    fn allocate(&self, bytes: usize) -> Result<u64>;

    /// Frees an allocation once the work queued so far has finished.
    fn free(&self, address: u64) -> Result<()>;

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;

    /// Has finished when it returns, so that other streams see the bytes too.
    fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;

    fn zero(&self, address: u64, bytes: usize) -> Result<()>;

    fn synchronize(&self) -> Result<()>;

    /// Gives `enqueue` the stream that the methods above are ordered on, whatever context is current.
    fn on_default_stream(&self, enqueue: Enqueue) -> Result<()> {
        enqueue(std::ptr::null_mut())
    }

    /// The SMs that work on `stream` can use, if the stream is confined to some.
    ///
    /// # Safety
    /// `stream` is as for [`Plan::launch`](crate::Plan::launch).
    unsafe fn sm_limit(&self, _stream: *mut c_void) -> Result<Option<u32>> {
        Ok(None)
    }

    /// Queues the launches in order.
    ///
    /// # Safety
    /// As for [`Plan::launch`](crate::Plan::launch), for every address in the launches.
    unsafe fn run(&self, launches: &[Launch], stream: *mut c_void) -> Result<()>;
}

/// One allocation. An empty one has address 0.
pub(crate) struct Buffer {
    executor: Arc<dyn Executor>,
    address: u64,
    bytes: usize,
}

impl Buffer {
    pub fn new(executor: &Arc<dyn Executor>, bytes: usize) -> Result<Self> {
        let address = if bytes == 0 { 0 } else { executor.allocate(bytes)? };
        Ok(Self { executor: Arc::clone(executor), address, bytes })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Has finished when it returns, as a write has.
    pub fn zero(&self) -> Result<()> {
        let Self { address, bytes, .. } = *self;
        if bytes > 0 {
            self.executor.zero(address, bytes)?;
        }
        self.executor.synchronize()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // Fails only once the context is lost, which the next call reports.
            let _ = self.executor.free(self.address);
        }
    }
}
