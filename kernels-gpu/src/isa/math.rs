//! Floating-point arithmetic that `core` lacks, or would make slower.

use super::{Half, pure};
use crate::variants::Element;

pure! {
    /// `2^x`, within two units in the last place. Subnormal results become 0.
    pub fn exp2(x: f32) -> f32 = "ex2.approx.ftz.f32 {}, {};";
    /// The base-2 logarithm, approximately.
    pub fn log2(x: f32) -> f32 = "lg2.approx.ftz.f32 {}, {};";
    /// `1 / x`, within one unit in the last place.
    pub fn recip(x: f32) -> f32 = "rcp.approx.ftz.f32 {}, {};";
    /// The hyperbolic tangent, with a relative error of at most 2⁻¹¹.
    pub fn tanh(x: f32) -> f32 = "tanh.approx.f32 {}, {};";
    /// `a * b + c`, rounded once.
    pub fn fma(a: f32, b: f32, c: f32) -> f32 = "fma.rn.f32 {}, {}, {}, {};";
    /// `-x`, which ptxas folds into what uses it. Rust's own `-` costs an instruction before [`fma`].
    pub fn neg(x: f32) -> f32 = "neg.f32 {}, {};";
    /// The size of `x`, which ptxas folds likewise, and of which LLVM knows nothing.
    pub fn abs(x: f32) -> f32 = "abs.f32 {}, {};";
    /// The larger of the two; a NaN counts as missing.
    pub fn max(a: f32, b: f32) -> f32 = "max.f32 {}, {}, {};";
    /// Byte `i` of the result is the one of the eight in `low` and `high` that nibble `i` of `choice` names.
    pub fn permute_bytes(low: u32, high: u32, choice: u32) -> u32 = "prmt.b32 {}, {}, {}, {};";

    fn pack_f16(low: f32, high: f32) -> u32 = "cvt.rn.f16x2.f32 {0}, {2}, {1};";
    fn pack_bf16(low: f32, high: f32) -> u32 = "cvt.rn.bf16x2.f32 {0}, {2}, {1};";
}

/// The low and the high half of `a * b`. From Rust's own product, LLVM makes longer 64-bit arithmetic.
pub fn widening_mul(a: u32, b: u32) -> (u32, u32) {
    let product: u64;
    // SAFETY: the instruction touches only registers.
    unsafe {
        core::arch::asm!("mul.wide.u32 {}, {}, {};", lateout(reg64) product, in(reg32) a, in(reg32) b, options(pure, nomem, nostack));
    }
    (product as u32, (product >> 32) as u32)
}

/// `sum + amount`, or `sum` if `a < b`: a predicated addition, where Rust would also need a selection.
pub fn add_unless_below(mut sum: u32, amount: u32, [a, b]: [u32; 2]) -> u32 {
    // SAFETY: the instruction touches only registers.
    unsafe {
        core::arch::asm!("{{ .reg .pred p; setp.ge.u32 p, {2}, {3}; @p add.u32 {0}, {0}, {1}; }}",
            inout(reg32) sum, in(reg32) amount, in(reg32) a, in(reg32) b, options(pure, nomem, nostack));
    }
    sum
}

/// Rounds two numbers to a pair of `E`.
pub fn pack<E: Half>([low, high]: [f32; 2]) -> u32 {
    match E::ELEMENT {
        Element::F16 => pack_f16(low, high),
        Element::Bf16 => pack_bf16(low, high),
    }
}

/// The two numbers in a pair of `E`.
pub fn unpack<E: Half>(pair: u32) -> [f32; 2] {
    match E::ELEMENT {
        Element::F16 => [widen_f16(pair as u16), widen_f16((pair >> 16) as u16)],
        Element::Bf16 => [f32::from_bits(pair << 16), f32::from_bits(pair & 0xffff_0000)],
    }
}

fn widen_f16(bits: u16) -> f32 {
    let result;
    // SAFETY: the instruction touches only registers.
    unsafe {
        core::arch::asm!("cvt.f32.f16 {}, {};", lateout(reg32) result, in(reg16) bits, options(pure, nomem, nostack));
    }
    result
}

pure! {
    fn fma_f16_pairs(a: u32, b: u32, c: u32) -> u32 = "fma.rn.f16x2 {}, {}, {}, {};";
    fn fma_bf16_pairs(a: u32, b: u32, c: u32) -> u32 = "fma.rn.bf16x2 {}, {}, {}, {};";
}

/// [`fma`] on each side of pairs of `E`. It keeps subnormal numbers.
pub fn fma_pairs<E: Half>(a: u32, b: u32, c: u32) -> u32 {
    match E::ELEMENT {
        Element::F16 => fma_f16_pairs(a, b, c),
        Element::Bf16 => fma_bf16_pairs(a, b, c),
    }
}
