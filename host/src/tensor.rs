//! Tensors that own their device memory.

use std::fmt;
use std::sync::Arc;

use crate::error::require;
use crate::executor::Buffer;
use crate::{DType, Device, Element, Error, RawTensor, Result};

/// An array of up to four dimensions in the memory of a [`Device`].
///
/// Clones and views are cheap and share that memory, which is freed with the last of them.
#[derive(Clone)]
pub struct Tensor {
    device: Device,
    buffer: Arc<Buffer>,
    raw: RawTensor,
}

impl Tensor {
    /// A contiguous tensor of zeros.
    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let tensor = Self::unwritten(device, dtype, shape)?;
        tensor.buffer.zero()?;
        Ok(tensor)
    }

    /// Uploads elements in row-major order.
    pub fn from_slice<T: Element>(device: &Device, data: &[T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(device, T::DTYPE, bytemuck::cast_slice(data), shape)
    }

    /// Uploads little-endian elements in row-major order.
    pub fn from_bytes(device: &Device, dtype: DType, data: &[u8], shape: &[usize]) -> Result<Self> {
        check_length(&RawTensor::contiguous(0, dtype, shape)?, data)?;
        let tensor = Self::unwritten(device, dtype, shape)?;
        tensor.write_bytes(data)?;
        Ok(tensor)
    }

    pub(crate) fn unwritten(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = RawTensor::contiguous(0, dtype, shape)?.span_bytes();
        let buffer = Arc::new(Buffer::new(&device.executor, bytes)?);
        let raw = RawTensor::contiguous(buffer.address(), dtype, shape)?;
        Ok(Self { device: device.clone(), buffer, raw })
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.raw.dtype()
    }

    /// The size of each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.raw.shape()
    }

    /// The elements from one index to the next, for each dimension.
    pub fn strides(&self) -> &[usize] {
        self.raw.strides()
    }

    /// Its address and layout, which are valid while it or one of its views lives.
    pub fn as_raw(&self) -> &RawTensor {
        &self.raw
    }

    /// A view with two dimensions swapped.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        let (mut shape, mut strides) = (self.shape().to_vec(), self.strides().to_vec());
        let axis = first.max(second);
        require!(axis < shape.len(), "axis", "is {axis}, and the shape is {shape:?}");
        shape.swap(first, second);
        strides.swap(first, second);
        self.as_strided(0, &shape, &strides)
    }

    /// A view of the `length` indices from `start` on, along one dimension.
    pub fn narrow(&self, axis: usize, start: usize, length: usize) -> Result<Self> {
        let mut shape = self.shape().to_vec();
        require!(axis < shape.len(), "axis", "is {axis}, and the shape is {shape:?}");
        let size = std::mem::replace(&mut shape[axis], length);
        require!(
            start <= size && length <= size - start,
            "length",
            "{length} from {start} runs past the end of a dimension of size {size}"
        );
        let offset = if shape.contains(&0) { 0 } else { start * self.strides()[axis] };
        self.as_strided(offset, &shape, self.strides())
    }

    /// A view that repeats dimensions of size 1, and adds outer ones, as NumPy does.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        let own = self.shape();
        let fits = |(&from, &to): (&usize, &usize)| from == to || from == 1;
        require!(
            own.len() <= shape.len() && own.iter().rev().zip(shape.iter().rev()).all(fits),
            "shape",
            "{shape:?} is not a broadcast of {own:?}"
        );
        let mut strides = vec![0; shape.len() - own.len()];
        strides.extend(self.raw.axes().map(|(_, stride)| stride));
        self.as_strided(0, shape, &strides)
    }

    /// Any view within the same allocation, starting `offset` elements after this one.
    pub fn as_strided(&self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let offset_bytes = offset.saturating_mul(self.dtype().bytes());
        let address = self.raw.address().saturating_add(offset_bytes as u64);
        let raw = RawTensor::new(address, self.dtype(), shape, strides)?;
        require!(
            address + raw.span_bytes() as u64 <= self.buffer.address() + self.buffer.bytes() as u64,
            "shape",
            "{shape:?} with strides {strides:?} at offset {offset} reaches past the allocation"
        );
        Ok(Self { raw, ..self.clone() })
    }

    /// Waits for the device, and downloads the elements in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_type::<T>()?;
        Ok(self.to_bytes()?.chunks_exact(size_of::<T>()).map(T::from_bytes).collect())
    }

    /// As [`to_vec`](Self::to_vec), as little-endian bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        /// Gaps up to this many times the data cost less to copy than to skip.
        const SPARSE: usize = 8;
        let (executor, address) = (&self.device.executor, self.raw.address());
        let mut bytes = host_bytes(self.raw.copy_bytes())?;
        let (run_bytes, offsets) = runs(&self.raw);
        let is_one_run = run_bytes == bytes.len();
        let is_sparse = self.raw.span_bytes() / SPARSE > bytes.len();
        let runs = bytes.chunks_exact_mut(run_bytes).zip(offsets);
        if is_one_run || is_sparse {
            for (run, offset) in runs {
                executor.read(address + offset as u64, run)?;
            }
        } else if !self.raw.is_empty() {
            let mut span = host_bytes(self.raw.span_bytes())?;
            executor.read(address, &mut span)?;
            runs.for_each(|(run, offset)| run.copy_from_slice(&span[offset..][..run_bytes]));
        }
        Ok(bytes)
    }

    /// Overwrites the elements, in row-major order. Every view of them sees the change.
    pub fn write<T: Element>(&self, data: &[T]) -> Result<()> {
        self.check_type::<T>()?;
        self.write_bytes(bytemuck::cast_slice(data))
    }

    /// As [`write`](Self::write), from little-endian bytes.
    pub fn write_bytes(&self, data: &[u8]) -> Result<()> {
        check_length(&self.raw, data)?;
        let (run_bytes, offsets) = runs(&self.raw);
        data.chunks_exact(run_bytes).zip(offsets).try_for_each(|(run, offset)| {
            self.device.executor.write(self.raw.address() + offset as u64, run)
        })
    }

    fn check_type<T: Element>(&self) -> Result<()> {
        let dtype = self.dtype();
        require!(T::DTYPE == dtype, "T", "is {}, and the tensor holds {dtype}", T::DTYPE);
        Ok(())
    }
}

fn check_length(raw: &RawTensor, data: &[u8]) -> Result<()> {
    let (given, needed) = (data.len(), raw.copy_bytes());
    let (dtype, shape) = (raw.dtype(), raw.shape());
    require!(given == needed, "data", "has {given} bytes, and {dtype}{shape:?} takes {needed}");
    Ok(())
}

fn host_bytes(bytes: usize) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(bytes).map_err(|()| Error::OutOfMemory { bytes })
}

/// Cuts a tensor into contiguous runs: their size, and an endless cycle of their byte offsets in
/// row-major order.
fn runs(raw: &RawTensor) -> (usize, impl Iterator<Item = usize> + use<>) {
    let element_bytes = raw.dtype().bytes();
    let mut outer: Vec<_> = raw.axes().filter(|&(size, _)| size > 1).collect();
    let mut run = 1;
    while let Some((size, _)) = outer.pop_if(|&mut (_, stride)| stride == run) {
        run *= size;
    }
    let offset_of = move |index: usize| {
        let step = |(rest, offset), &(size, stride)| (rest / size, offset + rest % size * stride);
        let (_, offset): (usize, usize) = outer.iter().rev().fold((index, 0), step);
        offset * element_bytes
    };
    (run * element_bytes, (0..).map(offset_of))
}

impl AsRef<RawTensor> for Tensor {
    fn as_ref(&self) -> &RawTensor {
        &self.raw
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {}", self.raw, self.device.name())
    }
}
