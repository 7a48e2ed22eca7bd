//! The 8-bit float format e4m3. It has no infinity, and one NaN of each sign.

use crate::float16::round_off;

const NAN: u32 = 0x7f;
const LARGEST: f32 = 448.0;
pub const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
/// The difference of the exponent biases of f32 and e4m3, in the place of an f32's exponent.
const REBIAS: u32 = (127 - 7) << 23;
/// The last place of this number is that of a subnormal e4m3.
const SUBNORMAL_ROUNDER: f32 = 16384.0;

/// The value of the low 8 bits.
#[inline(always)]
pub fn widen(bits: u32) -> f32 {
    let magnitude = match bits & 0x7f {
        NAN => f32::NAN,
        subnormal @ ..8 => subnormal as f32 * SMALLEST_NORMAL / 8.0,
        normal => f32::from_bits((normal << 20) + REBIAS),
    };
    f32::from_bits(magnitude.to_bits() | (bits & 0x80) << 24)
}

/// Rounds to nearest, ties to even, and saturates.
#[inline(always)]
pub fn narrow(value: f32) -> u32 {
    let magnitude = value.abs().min(LARGEST);
    let rounded = if magnitude < SMALLEST_NORMAL {
        (magnitude + SUBNORMAL_ROUNDER).to_bits() - SUBNORMAL_ROUNDER.to_bits()
    } else {
        round_off(magnitude.to_bits() - REBIAS, 20)
    };
    if value.is_nan() { NAN } else { rounded | value.to_bits() >> 24 & 0x80 }
}

#[cfg(test)]
mod tests {
    use super::{NAN, narrow, widen};

    #[test]
    fn values_round_to_the_nearer_neighbour_or_the_even_one() {
        for bits in 0..NAN - 1 {
            let (below, above) = (widen(bits), widen(bits + 1));
            let tie = (below + above) / 2.0;
            let rounded = [below, tie.next_down(), tie, tie.next_up(), -above].map(narrow);
            assert_eq!(rounded, [bits, bits, bits + bits % 2, bits + 1, (bits + 1) | 0x80]);
        }
    }
}
