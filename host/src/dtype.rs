//! The types of a tensor's elements.

use std::fmt;

use flashcore_kernels::abi::{round_to_e4m3, value_of_e4m3};
use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
    /// A signed 32-bit integer.
    I32,
    /// A signed 64-bit integer.
    I64,
    /// One byte: 0 is false, and anything else true.
    Bool,
    /// FP8 with four bits of exponent and no infinity: PyTorch's `float8_e4m3fn`.
    E4m3,
}

impl DType {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::E4m3 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::Bool => "bool",
            Self::E4m3 => "e4m3",
        })
    }
}

/// An element of a [`DType::E4m3`] tensor.
#[derive(Clone, Copy, Default, bytemuck::NoUninit)]
#[repr(transparent)]
#[expect(non_camel_case_types, reason = "it stands beside `f16` and `bf16`")]
pub struct e4m3(u8);

impl e4m3 {
    /// The nearest one, with ties to even. Anything beyond ±448 becomes that, and NaN stays NaN.
    pub const fn from_f32(value: f32) -> Self {
        Self(round_to_e4m3(value))
    }

    /// Its exact value.
    pub const fn to_f32(self) -> f32 {
        value_of_e4m3(self.0)
    }
}

impl PartialEq for e4m3 {
    fn eq(&self, other: &Self) -> bool {
        self.to_f32() == other.to_f32()
    }
}

impl fmt::Debug for e4m3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_f32().fmt(f)
    }
}

/// A Rust type that a [`Tensor`](crate::Tensor) can hold.
pub trait Element: sealed::Bytes {
    /// The tensor's type.
    const DTYPE: DType;
}

pub(crate) mod sealed {
    pub trait Bytes: bytemuck::NoUninit {
        fn from_bytes(bytes: &[u8]) -> Self;
    }
}

macro_rules! elements {
    ($($type:ty: $dtype:ident, $from_bytes:expr;)*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Bytes for $type {
            #[inline]
            fn from_bytes(bytes: &[u8]) -> Self {
                $from_bytes(bytes)
            }
        }
    )*};
}

elements! {
    f16: F16, bytemuck::pod_read_unaligned;
    bf16: Bf16, bytemuck::pod_read_unaligned;
    f32: F32, bytemuck::pod_read_unaligned;
    i32: I32, bytemuck::pod_read_unaligned;
    i64: I64, bytemuck::pod_read_unaligned;
    bool: Bool, |bytes| bytes != [0];
    e4m3: E4m3, |bytes: &[u8]| e4m3(bytes[0]);
}
