//! The e4m3 format, and the scales that come with tensors of it.

use super::View;

/// What the stored Q, K and V are multiplied by: an `f32` for each sequence and KV head, or with
/// address 0, the number 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Descales {
    /// Of the queries.
    pub q: View,
    /// Of the keys.
    pub k: View,
    /// Of the values.
    pub v: View,
}

/// The largest e4m3 number.
pub const E4M3_MAX: f32 = 448.0;

const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;
/// The bits of precision that `f32` has beyond e4m3.
const DROPPED_BITS: u32 = 20;
/// The exponent bias of `f32`, less that of e4m3.
const REBIAS: u32 = 127 - 7;

/// The bits of the nearest e4m3 number, with ties to even. Saturates, as Hopper's own conversion does.
pub const fn round_to_e4m3(value: f32) -> u8 {
    /// The `f32` numbers from here on are as far apart as e4m3's subnormal ones.
    const COARSE: f32 = 16384.0;
    const LEAST_NORMAL: f32 = 1.0 / 64.0;
    let size = value.abs().min(E4M3_MAX);
    let bits = if size < LEAST_NORMAL {
        (size + COARSE).to_bits() - COARSE.to_bits()
    } else {
        let nearly_half = (1 << (DROPPED_BITS - 1)) - 1 + (size.to_bits() >> DROPPED_BITS & 1);
        ((size.to_bits() + nearly_half) >> DROPPED_BITS) - (REBIAS << 3)
    };
    if value.is_nan() { NAN } else { (value.to_bits() >> 24) as u8 & SIGN | bits as u8 }
}

/// The number that these bits of an e4m3 stand for.
pub const fn value_of_e4m3(bits: u8) -> f32 {
    let (sign, size) = (((bits & SIGN) as u32) << 24, ((bits & !SIGN) as u32) << DROPPED_BITS);
    let value = f32::from_bits(sign | size) * f32::from_bits((127 + REBIAS) << 23);
    if bits & !SIGN == NAN { f32::NAN } else { value }
}
