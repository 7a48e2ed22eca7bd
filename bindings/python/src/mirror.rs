//! Lends CPU tensors to the simulator, whose memory is its own.

use flashcore::{Device, RawTensor, Result, Tensor};

/// Copies of CPU tensors on a device.
pub struct Mirror {
    device: Device,
    copies: Vec<Copied>,
}

struct Copied {
    original: *mut u8,
    before: Vec<u8>,
    on_device: Tensor,
}

impl Mirror {
    pub fn new(device: Device) -> Self {
        Self { device, copies: Vec::new() }
    }

    /// Copies all from a tensor's first element to its last, and describes the copy.
    ///
    /// # Safety
    /// `tensor` describes host memory that stays allocated for as long as the mirror exists.
    pub unsafe fn upload(&mut self, tensor: &RawTensor) -> Result<RawTensor> {
        let (dtype, shape, strides) = (tensor.dtype(), tensor.shape(), tensor.strides());
        if shape.contains(&0) {
            return Ok(*tensor);
        }
        let reaches = shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride);
        let elements = reaches.sum::<usize>() + 1;
        let original = tensor.address() as *mut u8;
        let bytes = elements * dtype.bytes();
        // An aligned part of an earlier tensor stays that, as latent attention's values need.
        let within = |copy: &Copied| {
            let offset = original.addr().checked_sub(copy.original.addr())?;
            let is_part = offset.is_multiple_of(16) && offset + bytes <= copy.before.len();
            is_part.then(|| copy.on_device.as_raw().address() + offset as u64)
        };
        if let Some(address) = self.copies.iter().find_map(within) {
            return RawTensor::new(address, dtype, shape, strides);
        }
        // SAFETY: these bytes are within the tensor's storage.
        let before = unsafe { std::slice::from_raw_parts(original, bytes) }.to_vec();
        let on_device = Tensor::from_bytes(&self.device, dtype, &before, &[elements])?;
        let address = on_device.as_raw().address();
        self.copies.push(Copied { original, before, on_device });
        RawTensor::new(address, dtype, shape, strides)
    }

    /// Copies back only the bytes that changed, since tensors may interleave in one storage.
    pub fn write_back(self) -> Result<()> {
        for Copied { original, before, on_device } in self.copies {
            for (offset, (old, new)) in before.into_iter().zip(on_device.to_bytes()?).enumerate() {
                if old != new {
                    // SAFETY: `upload` read this byte, and was promised that it stays allocated.
                    unsafe { original.add(offset).write(new) };
                }
            }
        }
        Ok(())
    }
}
