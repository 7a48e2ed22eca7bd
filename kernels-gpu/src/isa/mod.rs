//! One wrapper for each PTX instruction: the only assembly in the project.
//!
//! Shared-memory addresses are `u32`, and global ones `u64`. Rust has no predicate registers, so a
//! wrapper may also convert its instruction's predicate from or to an integer.

pub mod barrier;
pub mod cluster;
pub mod cp_async;
pub mod fp8;
pub mod global;
pub mod loops;
pub mod math;
pub mod mma;
pub mod shared;
pub mod thread;
pub mod tma;
pub mod warp;
pub mod wgmma;
mod word;

use crate::variants::Element;

/// A type that tensors and tiles hold.
pub trait Stored: Copy {
    /// Which it is.
    const FORMAT: Format;
    /// The size of one element.
    const BYTES: u32 = if matches!(Self::FORMAT, Format::E4m3) { 1 } else { 2 };
    /// The terms of each sum in one matrix instruction.
    const DEPTH: usize = 32 / Self::BYTES as usize;
    /// The width of its panels in shared memory, and of their swizzle.
    const PANEL_ROW_BYTES: u32 = crate::abi::PANEL_ROW_BYTES;
}

/// A [`Stored`] type, as a value.
pub enum Format {
    /// [`F16`].
    F16,
    /// [`Bf16`].
    Bf16,
    /// [`E4m3`].
    E4m3,
}

/// A 16-bit floating-point type. Values travel in pairs, the first in the low half of a `u32`.
pub trait Half: Stored {
    /// Which of the two it is.
    const ELEMENT: Element;
}

/// IEEE half precision.
#[derive(Clone, Copy)]
pub struct F16;

/// bfloat16.
#[derive(Clone, Copy)]
pub struct Bf16;

/// 8-bit floating point, with four bits of exponent and three of mantissa. Its panels may be 64
/// bytes wide, in tiles that only the widening reads.
#[derive(Clone, Copy)]
pub struct E4m3<const PANEL_ROW_BYTES: u32 = { crate::abi::PANEL_ROW_BYTES }>;

impl Stored for F16 {
    const FORMAT: Format = Format::F16;
}

impl Stored for Bf16 {
    const FORMAT: Format = Format::Bf16;
}

impl<const PANEL_ROW_BYTES: u32> Stored for E4m3<PANEL_ROW_BYTES> {
    const FORMAT: Format = Format::E4m3;
    const PANEL_ROW_BYTES: u32 = PANEL_ROW_BYTES;
}

impl Half for F16 {
    const ELEMENT: Element = Element::F16;
}

impl Half for Bf16 {
    const ELEMENT: Element = Element::Bf16;
}

/// Wraps instructions that compute one 32-bit value from others.
macro_rules! pure {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty = $text:literal;)*) => {$(
        $(#[$doc])*
        $visibility fn $name($($arg: $type),*) -> $result {
            let result;
            // SAFETY: the instruction touches only its register operands.
            unsafe {
                core::arch::asm!($text, lateout(reg32) result, $(in(reg32) $arg,)* options(pure, nomem, nostack));
            }
            result
        }
    )*};
}
use pure;

/// Wraps instructions that order or wait, and take no address. One that names a target does nothing
/// on earlier ones.
macro_rules! ordering {
    ($($(#[$doc:meta])* pub fn $name:ident$(<const $constant:ident>)?($($arg:ident),*) = $text:literal $(if $feature:literal)?;)*) => {$(
        $(#[$doc])*
        pub fn $name$(<const $constant: u32>)?($($arg: u32),*) {
            $(#[cfg(target_feature = $feature)])?
            // SAFETY: the instruction accesses no memory of its own.
            unsafe { core::arch::asm!($text, $(const $constant,)? $(in(reg32) $arg,)* options(nostack)) }
        }
    )*};
}
use ordering;
