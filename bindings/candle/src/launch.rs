//! Lends candle's memory and stream to the library.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use candle_core::{CudaDevice, CudaStorage, Error, Layout, Result, Storage, bail};
use flashcore::{DType, Device, RawTensor, Workspace};

/// The buffers of one launch. When it is dropped, candle learns that its stream has used them.
pub struct Launch<'a> {
    device: &'a CudaDevice,
    stream: &'a CudaStream,
    uses: Vec<SyncOnDrop<'a>>,
}

impl<'a> Launch<'a> {
    pub fn new(device: &'a CudaDevice, stream: &'a CudaStream) -> Self {
        Self { device, stream, uses: Vec::new() }
    }

    /// The library's device, with the SMs that this stream can use.
    pub fn gpu(&self) -> Result<Device> {
        let whole = self.whole_gpu()?;
        // SAFETY: the stream is live while it is borrowed.
        Ok(unsafe { whole.for_stream(self.raw_stream()) }.map_err(Error::wrap)?.into_owned())
    }

    /// It is kept for good, and with it the compiled kernels.
    fn whole_gpu(&self) -> Result<Device> {
        static OPENED: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
        let ordinal = self.stream.context().ordinal();
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = opened.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let gpu = Device::gpu(ordinal as u32).map_err(Error::wrap)?;
        Ok(opened.entry(ordinal).or_insert(gpu).clone())
    }

    pub fn raw_stream(&self) -> *mut c_void {
        self.stream.cu_stream().cast()
    }

    /// Describes an input. `u32` is read as `i32`, as candle-flash-attn reads it.
    pub fn read(
        &mut self,
        name: &str,
        storage: &'a CudaStorage,
        layout: &Layout,
    ) -> Result<RawTensor> {
        if !storage.device.same_device(self.device) {
            bail!("`{name}` is on another device than `q`");
        }
        let (dtype, (address, usage)) = match &storage.slice {
            Slice::F16(slice) => (DType::F16, slice.device_ptr(self.stream)),
            Slice::BF16(slice) => (DType::Bf16, slice.device_ptr(self.stream)),
            Slice::F32(slice) => (DType::F32, slice.device_ptr(self.stream)),
            Slice::U32(slice) => (DType::I32, slice.device_ptr(self.stream)),
            Slice::I32(slice) => (DType::I32, slice.device_ptr(self.stream)),
            _ => bail!("`{name}` is {:?}, which FlashCore cannot read", storage.dtype()),
        };
        self.uses.push(usage);
        let first = address + (layout.start_offset() * dtype.bytes()) as u64;
        RawTensor::new(first, dtype, layout.dims(), layout.stride()).map_err(Error::wrap)
    }

    /// Describes a contiguous result.
    pub fn write(&mut self, storage: &'a mut CudaStorage, shape: &[usize]) -> Result<RawTensor> {
        let (dtype, (address, usage)) = match &mut storage.slice {
            Slice::F16(slice) => (DType::F16, slice.device_ptr_mut(self.stream)),
            Slice::BF16(slice) => (DType::Bf16, slice.device_ptr_mut(self.stream)),
            Slice::F32(slice) => (DType::F32, slice.device_ptr_mut(self.stream)),
            _ => unreachable!("a plan has results of no other type"),
        };
        self.uses.push(usage);
        RawTensor::contiguous(address, dtype, shape).map_err(Error::wrap)
    }

    /// Runs `launch` with a workspace, which is freed after the work that it queues.
    pub fn with_workspace(
        &self,
        bytes: usize,
        launch: impl FnOnce(Workspace) -> flashcore::Result<()>,
    ) -> Result<()> {
        if bytes == 0 {
            return launch(Workspace::default()).map_err(Error::wrap);
        }
        // SAFETY: the kernels write a workspace before they read it.
        let mut memory = unsafe { self.device.alloc::<u8>(bytes) }?;
        let (address, _usage) = memory.device_ptr_mut(self.stream);
        launch(Workspace::new(address, bytes)).map_err(Error::wrap)
    }
}

/// Storage for a result, which a launch is to fill.
pub fn unwritten(
    device: &CudaDevice,
    shape: &[usize],
    dtype: candle_core::DType,
) -> Result<CudaStorage> {
    // SAFETY: only the GPU reads it, and any bits are a floating-point number.
    unsafe { device.alloc_uninit(&shape.into(), dtype) }
}

pub fn on_gpu<'s>(name: &str, storage: &'s Storage) -> Result<&'s CudaStorage> {
    match storage {
        Storage::Cuda(storage) => Ok(storage),
        _ => bail!("`{name}` is not on a GPU; move it with `to_device`"),
    }
}
