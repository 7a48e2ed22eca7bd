//! The types of a tensor's elements.

use std::fmt;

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
}

impl DType {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bool => 1,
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
        })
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
}
