//! The 16-bit types, and rounding to them.

use half::{bf16, f16};

/// The type of Q, K, V and the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
}

impl Element {
    /// The nearest value of this type, by way of `f32` as on a GPU.
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::F16 => f16::from_f32(value as f32).to_f32().into(),
            Self::Bf16 => bf16::from_f32(value as f32).to_f32().into(),
        }
    }

    /// One rounding step: the distance between neighbouring values of this type at `value`.
    pub fn step(self, value: f64) -> f64 {
        let (epsilon, least_normal) = match self {
            Self::F16 => (f16::EPSILON.to_f64(), f16::MIN_POSITIVE.to_f64()),
            Self::Bf16 => (bf16::EPSILON.to_f64(), bf16::MIN_POSITIVE.to_f64()),
        };
        epsilon * value.abs().max(least_normal).log2().floor().exp2()
    }

    /// The values in this type, as little-endian bytes.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let encode_one = |&value: &f32| match self {
            Self::F16 => f16::from_f32(value).to_le_bytes(),
            Self::Bf16 => bf16::from_f32(value).to_le_bytes(),
        };
        values.iter().flat_map(encode_one).collect()
    }

    /// The values that little-endian bytes of this type hold.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let decode_one = |&pair: &[u8; 2]| match self {
            Self::F16 => f16::from_le_bytes(pair).to_f32(),
            Self::Bf16 => bf16::from_le_bytes(pair).to_f32(),
        };
        bytes.as_chunks().0.iter().map(decode_one).collect()
    }
}
