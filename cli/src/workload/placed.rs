//! A tensor in device memory, amid poison that shows any stray access.

use anyhow::{Result, ensure};
use flashcore::{DType, Device, Tensor, unstable};

use super::layout::Geometry;

/// Repeated, this is a NaN in every floating-point type, and one that no arithmetic produces.
pub const POISON: u8 = 0xff;

/// The elements before and after a tensor that is written.
const GUARD_ELEMENTS: usize = 256;

/// A repeating run is uploaded in pieces of about this size.
const PIECE_BYTES: usize = 4 << 20;

/// Storage beyond this size, if it is mostly gaps, is not mirrored on the host.
const SPARSE_ELEMENTS: usize = 1 << 30;

/// A four-dimensional view, and the storage around it.
pub struct Placed {
    storage: Tensor,
    geometry: Geometry,
}

impl Placed {
    /// Storage that ends where the tensor does, so that a memory checker sees reads beyond it.
    pub fn exact(device: &Device, dtype: DType, geometry: Geometry) -> Result<Self> {
        Ok(Self { storage: unstable::unwritten(device, dtype, &[geometry.end()])?, geometry })
    }

    /// Poisoned storage with room before and after the tensor.
    pub fn guarded(device: &Device, dtype: DType, mut geometry: Geometry) -> Result<Self> {
        geometry.offset += GUARD_ELEMENTS;
        let storage = unstable::unwritten(device, dtype, &[geometry.end() + GUARD_ELEMENTS])?;
        let placed = Self { storage, geometry };
        placed.poison()?;
        Ok(placed)
    }

    pub fn shape(&self) -> [usize; 4] {
        self.geometry.shape
    }

    /// Some of its columns, in the same storage.
    pub fn columns(&self, columns: std::ops::Range<usize>) -> Self {
        let mut geometry = self.geometry;
        (geometry.offset, geometry.shape[3]) = (geometry.offset + columns.start, columns.len());
        Self { storage: self.storage.clone(), geometry }
    }

    /// The view along these of its axes, at index 0 of the others.
    pub fn view(&self, axes: &[usize]) -> Result<Tensor> {
        let Geometry { shape, strides, offset } = self.geometry;
        let along = |sizes: [usize; 4]| axes.iter().map(|&axis| sizes[axis]).collect::<Vec<_>>();
        Ok(self.storage.as_strided(offset, &along(shape), &along(strides))?)
    }

    pub fn poison(&self) -> Result<()> {
        if self.is_sparse() { Ok(()) } else { fill(&self.storage, &vec![POISON; self.width()]) }
    }

    /// Fills the tensor in row-major order with the bytes of `period`, repeated as needed.
    pub fn write(&self, period: &[u8]) -> Result<()> {
        let elements: usize = self.shape().iter().product();
        if elements == 0 {
            return Ok(());
        }
        if self.geometry.is_contiguous() {
            return fill(&self.storage.narrow(0, self.geometry.offset, elements)?, period);
        }
        if self.geometry.strides == [0; 4] {
            return fill(&self.storage, &period[..self.width()]);
        }
        let bytes = elements * self.width();
        let dense = &period.repeat(bytes.div_ceil(period.len()))[..bytes];
        if self.is_sparse() {
            return Ok(self.view(&[0, 1, 2, 3])?.write_bytes(dense)?);
        }
        let mut image = vec![POISON; self.storage.shape()[0] * self.width()];
        for (index, row) in self.geometry.rows().zip(dense.chunks(self.row_bytes())) {
            image[self.row_range(index)].copy_from_slice(row);
        }
        Ok(self.storage.write_bytes(&image)?)
    }

    /// The tensor's bytes in row-major order. Fails if anything around it was overwritten.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        if self.is_sparse() {
            return Ok(self.view(&[0, 1, 2, 3])?.to_bytes()?);
        }
        let mut image = self.storage.to_bytes()?;
        let mut dense = Vec::with_capacity(image.len());
        for index in self.geometry.rows().filter(|_| self.row_bytes() > 0) {
            let row = &mut image[self.row_range(index)];
            dense.extend_from_slice(row);
            row.fill(POISON);
        }
        ensure!(
            image == vec![POISON; image.len()],
            "a write outside `{name}`, at element {} from its start",
            (image.iter().take_while(|&&byte| byte == POISON).count() / self.width()) as i64
                - self.geometry.offset as i64
        );
        Ok(dense)
    }

    /// The bytes of one row.
    pub fn read_row(&self, index: [usize; 3]) -> Result<Vec<u8>> {
        Ok(self.storage.narrow(0, self.geometry.row_start(index), self.shape()[3])?.to_bytes()?)
    }

    fn is_sparse(&self) -> bool {
        self.geometry.strides[0] >= SPARSE_ELEMENTS && !self.geometry.is_contiguous()
    }

    fn width(&self) -> usize {
        self.storage.dtype().bytes()
    }

    fn row_bytes(&self) -> usize {
        self.shape()[3] * self.width()
    }

    fn row_range(&self, index: [usize; 3]) -> std::ops::Range<usize> {
        let start = self.geometry.row_start(index) * self.width();
        start..start + self.row_bytes()
    }
}

/// Fills a tensor of one dimension with the bytes of `period`, repeated as needed.
fn fill(tensor: &Tensor, period: &[u8]) -> Result<()> {
    let (elements, width) = (tensor.shape()[0], tensor.dtype().bytes());
    let piece = period.repeat((elements * width).clamp(1, PIECE_BYTES).div_ceil(period.len()));
    for start in (0..elements).step_by(piece.len() / width) {
        let length = (piece.len() / width).min(elements - start);
        tensor.narrow(0, start, length)?.write_bytes(&piece[..length * width])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use flashcore::{Arch, DType, Device};

    use super::Placed;
    use crate::workload::layout::{Layout, Role};

    #[test]
    fn a_write_before_between_or_after_the_rows_is_found() {
        let device = Device::simulator(Arch::Sm90a);
        let geometry = Layout::Padded.geometry(Role::Other, [1, 2, 1, 8]);
        let placed = Placed::guarded(&device, DType::F16, geometry).unwrap();
        let (start, end) = (placed.geometry.offset, placed.geometry.end());
        for stray in [start - 1, start + 8, end] {
            placed.write(&[1, 2]).unwrap();
            assert_eq!(placed.read("out").unwrap(), [1, 2].repeat(16));
            placed.storage.narrow(0, stray, 1).unwrap().write_bytes(&[0, 0]).unwrap();
            let place = format!("outside `out`, at element {} ", stray as i64 - start as i64);
            assert!(placed.read("out").unwrap_err().to_string().contains(&place));
        }
    }
}
