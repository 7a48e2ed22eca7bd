//! Tensor maps: what `cuTensorMapEncodeTiled` accepts, in 128 bytes of the simulator's own.

use std::array::from_fn;

pub(crate) const MAX_RANK: usize = 5;
/// Marks 128 bytes as a tensor map.
const MAGIC: u64 = u64::from_le_bytes(*b"tmap\x01sim");

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Element {
    /// Any 8-bit type.
    U8,
    /// A 32-bit integer.
    U32,
    /// IEEE half precision.
    F16,
    /// Brain floating point.
    Bf16,
    /// IEEE single precision.
    F32,
}

impl Element {
    pub(crate) fn bytes(self) -> u32 {
        match self {
            Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::F32 => 4,
        }
    }
}

/// How the 16-byte chunks of a box are permuted in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Swizzle {
    /// Rows lie as they are.
    None,
    /// Within spans of 32 bytes.
    Bytes32,
    /// Within spans of 64 bytes.
    Bytes64,
    /// Within spans of 128 bytes.
    Bytes128,
}

impl Swizzle {
    pub(crate) fn span_bytes(self) -> u32 {
        16 << self as u32
    }

    /// Where a shared address ends up: its chunk in the span is XORed with its 128-byte row.
    #[inline(always)]
    pub(crate) fn apply(self, address: u32) -> u32 {
        address ^ address >> 3 & (self.span_bytes() - 16)
    }
}

/// An argument that `cuTensorMapEncodeTiled` would refuse.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid tensor map: {0}")]
pub struct TensorMapError(String);

/// A tiled tensor map: not interleaved, with element strides of 1 and zeros out of bounds.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap<'a> {
    /// The type of the elements.
    pub element: Element,
    /// The address of the element at the origin. A copy that leaves the tensor also touches it.
    pub base: u64,
    /// Elements along each dimension, innermost first.
    pub dims: &'a [u64],
    /// The stride of each dimension but the innermost.
    pub strides_bytes: &'a [u64],
    /// Elements that one copy moves along each dimension.
    pub box_dims: &'a [u32],
    /// The layout of a box in shared memory.
    pub swizzle: Swizzle,
}

impl TensorMap<'_> {
    /// The bytes to hand to a kernel. They mean nothing to a GPU.
    pub fn encode(&self) -> Result<[u8; 128], TensorMapError> {
        self.validate().map_err(TensorMapError)?;
        let mut words = [0; 16];
        words[0] = MAGIC;
        words[1] = self.base;
        words[2] =
            self.dims.len() as u64 | (self.element as u64) << 8 | (self.swizzle as u64) << 16;
        for (word, (&dim, &box_dim)) in
            words[3..].iter_mut().zip(self.dims.iter().zip(self.box_dims))
        {
            *word = dim | u64::from(box_dim) << 48;
        }
        words[8..][..self.strides_bytes.len()].copy_from_slice(self.strides_bytes);
        Ok(from_fn(|at| words[at / 8].to_le_bytes()[at % 8]))
    }

    fn validate(&self) -> Result<(), String> {
        let Self { base, dims, strides_bytes, box_dims, .. } = *self;
        let rank = dims.len();
        if !(1..=MAX_RANK).contains(&rank) {
            return Err(format!("rank {rank} is not between 1 and {MAX_RANK}"));
        }
        if strides_bytes.len() != rank - 1 || box_dims.len() != rank {
            return Err(format!("rank {rank} needs {} strides and {rank} box dims", rank - 1));
        }
        if !base.is_multiple_of(16) {
            return Err(format!("base {base:#x} is not a multiple of 16"));
        }
        if dims.iter().any(|dim| !(1..=1 << 32).contains(dim)) {
            return Err(format!("dims {dims:?} are not all between 1 and 2^32"));
        }
        if strides_bytes.iter().any(|&stride| !stride.is_multiple_of(16) || stride >= 1 << 40) {
            return Err(format!(
                "strides {strides_bytes:?} are not all multiples of 16 below 2^40"
            ));
        }
        if box_dims.iter().any(|dim| !(1..=256).contains(dim)) {
            return Err(format!("box dims {box_dims:?} are not all between 1 and 256"));
        }
        let (row_bytes, span_bytes) =
            (box_dims[0] * self.element.bytes(), self.swizzle.span_bytes());
        if !row_bytes.is_multiple_of(16) {
            return Err(format!("a box row of {row_bytes} bytes is not a multiple of 16"));
        }
        if self.swizzle != Swizzle::None && row_bytes > span_bytes {
            return Err(format!(
                "a box row of {row_bytes} bytes exceeds the swizzle's {span_bytes}"
            ));
        }
        Ok(())
    }
}

/// A tensor map as a kernel finds it. Dimensions past the rank have one element.
pub(crate) struct EncodedMap {
    pub element: Element,
    pub swizzle: Swizzle,
    pub base: u64,
    pub rank: usize,
    pub dims: [u64; MAX_RANK],
    pub strides_bytes: [u64; MAX_RANK],
    pub box_dims: [u32; MAX_RANK],
}

impl EncodedMap {
    /// `None` unless [`TensorMap::encode`] wrote the words.
    pub fn decode(words: [u64; 16]) -> Option<Self> {
        use {Element::*, Swizzle::*};
        let [rank, element, swizzle, ..] = words[2].to_le_bytes().map(usize::from);
        let element = *[U8, U32, F16, Bf16, F32].get(element)?;
        let swizzle = *[None, Bytes32, Bytes64, Bytes128].get(swizzle)?;
        let extents: [u64; MAX_RANK] = from_fn(|axis| words[3 + axis]);
        let map = Self {
            element,
            swizzle,
            base: words[1],
            rank,
            dims: extents.map(|word| (word % (1 << 48)).max(1)),
            strides_bytes: from_fn(|axis| {
                if axis == 0 { element.bytes().into() } else { words[7 + axis] }
            }),
            box_dims: extents.map(|word| ((word >> 48) as u32).max(1)),
        };
        let (dims, box_dims) = (map.dims.get(..rank)?, map.box_dims.get(..rank)?);
        let strides_bytes = map.strides_bytes.get(1..rank)?;
        let again = TensorMap { element, base: map.base, dims, strides_bytes, box_dims, swizzle }
            .encode()
            .ok()?;
        again.into_iter().eq(words.into_iter().flat_map(u64::to_le_bytes)).then_some(map)
    }
}
