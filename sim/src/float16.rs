//! The two 16-bit float formats, converted without branches so that loops over lanes vectorise.

/// What a GPU gives for every NaN that it rounds to 16 bits.
const CANONICAL_NAN: u32 = 0x7fff;
/// The difference of the exponent biases of f32 and f16, in the place of an f32's exponent.
const REBIAS: u32 = (127 - 15) << 23;
const SMALLEST_NORMAL_F16: f32 = 1.0 / 16384.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F16,
    Bf16,
}

impl Format {
    /// The value of the low 16 bits.
    #[inline(always)]
    pub fn widen(self, bits: u32) -> f32 {
        if self == Self::Bf16 {
            return f32::from_bits(bits << 16);
        }
        let normal = ((bits & 0x7fff) << 13) + REBIAS;
        let subnormal = f32::from_bits(normal + (1 << 23)) - SMALLEST_NORMAL_F16;
        let exponent = bits & 0x7c00;
        let magnitude = if exponent == 0 { subnormal.to_bits() } else { normal };
        let magnitude = if exponent == 0x7c00 { normal + REBIAS } else { magnitude };
        f32::from_bits(magnitude | (bits & 0x8000) << 16)
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    pub fn narrow(self, value: f32) -> u32 {
        let magnitude = value.abs();
        let rounded = if self == Self::Bf16 {
            round_off(magnitude.to_bits(), 16)
        } else if magnitude < SMALLEST_NORMAL_F16 {
            // The last place of 0.5 is that of a subnormal f16, so the addition does the rounding.
            (magnitude + 0.5).to_bits() - 0.5f32.to_bits()
        } else {
            round_off(magnitude.to_bits() - REBIAS, 13).min(0x7c00)
        };
        if value.is_nan() { CANONICAL_NAN } else { rounded | value.to_bits() >> 16 & 0x8000 }
    }
}

#[inline(always)]
pub fn round_off(bits: u32, places: u32) -> u32 {
    (bits + (1 << (places - 1)) - 1 + (bits >> places & 1)) >> places
}

#[cfg(test)]
mod tests {
    use super::Format;
    use half::{bf16, f16};

    #[test]
    fn every_value_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (Format::F16.widen(bits.into()), f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan());
        }
    }

    #[test]
    fn ties_and_their_neighbours_round_to_nearest_even() {
        let ties = (0..=u32::MAX).step_by(1 << 12);
        let values = ties.flat_map(|tie| [tie.wrapping_sub(1), tie, tie + 1]).map(f32::from_bits);
        for value in values.filter(|value| !value.is_nan()) {
            assert_eq!(Format::F16.narrow(value), f16::from_f32(value).to_bits().into());
            assert_eq!(Format::Bf16.narrow(value), bf16::from_f32(value).to_bits().into());
        }
    }
}
