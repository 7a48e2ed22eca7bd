//! Descriptions of device memory that somebody else owns.

use std::fmt;

use crate::error::require;
use crate::{DType, Result};

pub(crate) const MAX_RANK: usize = 4;

/// The address, type, shape and strides of a tensor. It owns nothing and promises nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RawTensor {
    address: u64,
    dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl RawTensor {
    /// Describes a tensor of up to four dimensions. Strides count elements, and 0 broadcasts.
    pub fn new(address: u64, dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let rank = checked_rank(shape)?;
        require!(strides.len() == rank, "strides", "{strides:?} do not match the shape {shape:?}");
        let mut raw = Self { address, dtype, rank, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        raw.shape[..rank].copy_from_slice(shape);
        raw.strides[..rank].copy_from_slice(strides);
        require!(
            address.checked_add(raw.span_bytes() as u64).is_some_and(|end| end < u64::MAX),
            "shape",
            "{shape:?} with strides {strides:?} reaches past the end of memory"
        );
        Ok(raw)
    }

    /// Describes a tensor in row-major order with no gaps.
    pub fn contiguous(address: u64, dtype: DType, shape: &[usize]) -> Result<Self> {
        let rank = checked_rank(shape)?;
        let mut strides = [1usize; MAX_RANK];
        for axis in (1..rank).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
        }
        Self::new(address, dtype, shape, &strides[..rank])
    }

    /// The device address of the first element.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The elements from one index to the next, for each dimension.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The size of a contiguous copy. Saturates.
    pub(crate) fn copy_bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.bytes(), |bytes, &size| bytes.saturating_mul(size))
    }

    /// From the first byte to just past the last. Saturates.
    pub(crate) fn span_bytes(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let reaches = self.axes().map(|(size, stride)| (size - 1).saturating_mul(stride));
        reaches.fold(1, usize::saturating_add).saturating_mul(self.dtype.bytes())
    }

    /// Sizes and strides. The stride of an axis that nothing steps along is given as 0.
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        let is_empty = self.is_empty();
        let axes = self.shape().iter().zip(self.strides());
        axes.map(move |(&size, &stride)| (size, if size == 1 || is_empty { 0 } else { stride }))
    }

    /// Whether two indices may name the same element: false only if each stride steps over all
    /// that the smaller ones reach.
    pub(crate) fn may_overlap_itself(&self) -> bool {
        if self.is_empty() {
            return false;
        }
        let mut axes: [_; MAX_RANK] = std::array::from_fn(|at| (self.strides[at], self.shape[at]));
        axes.sort_unstable();
        let mut reach = 0;
        axes.into_iter().filter(|&(_, size)| size > 1).any(|(stride, size)| {
            let overlaps = stride <= reach;
            reach += (size - 1) * stride;
            overlaps
        })
    }
}

fn checked_rank(shape: &[usize]) -> Result<usize> {
    require!(shape.len() <= MAX_RANK, "shape", "{shape:?} has more than {MAX_RANK} dimensions");
    Ok(shape.len())
}

impl AsRef<RawTensor> for RawTensor {
    fn as_ref(&self) -> &RawTensor {
        self
    }
}

impl fmt::Debug for RawTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, address, .. } = self;
        write!(f, "{dtype}{:?} with strides {:?} at {address:#x}", self.shape(), self.strides())
    }
}

/// Device memory that a launch may use as it likes. Its contents matter neither before nor after.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Workspace {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
}

impl Workspace {
    /// The `bytes` bytes at `address`, which must be a multiple of 16. The default is none at all.
    pub fn new(address: u64, bytes: usize) -> Self {
        Self { address, bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_self_overlap() {
        let overlaps = |shape: &[usize], strides: &[usize]| {
            RawTensor::new(16, DType::F16, shape, strides).unwrap().may_overlap_itself()
        };
        assert!(!overlaps(&[2, 3, 8], &[8, 16, 1]));
        assert!(!overlaps(&[1, 3, 8], &[0, 24, 1]));
        assert!(!overlaps(&[0, 3, 8], &[0, 0, 1]));
        assert!(overlaps(&[2, 3, 8], &[0, 8, 1]));
        assert!(overlaps(&[2, 3, 8], &[16, 8, 1]));
    }

    #[test]
    fn refuses_a_tensor_larger_than_memory() {
        assert!(RawTensor::contiguous(0, DType::F16, &[1 << 40, 1 << 40, 8]).is_err());
        assert!(RawTensor::contiguous(0, DType::F16, &[0, 1 << 40, 1 << 40]).is_ok());
    }
}
