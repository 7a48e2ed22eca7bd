//! The types that instructions name.

use crate::float16::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Predicate,
    /// Also the untyped `.b8` to `.b64`.
    Unsigned(u32),
    Signed(u32),
    F32,
    Half(Format),
    HalfPair(Format),
    E4m3Pair,
}

impl Type {
    pub fn parse(modifier: &str) -> Option<Self> {
        Some(match modifier {
            "pred" => Self::Predicate,
            "b8" | "b16" | "b32" | "b64" | "u8" | "u16" | "u32" | "u64" => {
                Self::Unsigned(modifier[1..].parse().ok()?)
            }
            "s8" | "s16" | "s32" | "s64" => Self::Signed(modifier[1..].parse().ok()?),
            "f32" => Self::F32,
            "f16" => Self::Half(Format::F16),
            "bf16" => Self::Half(Format::Bf16),
            "f16x2" => Self::HalfPair(Format::F16),
            "bf16x2" => Self::HalfPair(Format::Bf16),
            "e4m3x2" => Self::E4m3Pair,
            _ => return None,
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Half(_) | Self::E4m3Pair => 16,
            Self::Predicate | Self::F32 | Self::HalfPair(_) => 32,
        }
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::Half(_) | Self::HalfPair(_))
    }

    /// Cuts a value to this type and extends it to 64 bits. Bits of a register above the type's
    /// width mean nothing, so every instruction does this to what it reads.
    pub fn extender(self) -> impl Fn(u64) -> u64 + Copy + use<> {
        let mask = u64::MAX >> (64 - self.bits());
        let sign = u64::from(self.is_signed()) << (self.bits() - 1);
        move |value| (value & mask ^ sign).wrapping_sub(sign)
    }

    /// Maps values of this integer type to `i64`s in the same order.
    pub fn sort_key(self) -> impl Fn(u64) -> i64 + Copy + use<> {
        let (extend, flip) = (self.extender(), u64::from(!self.is_signed()) << 63);
        move |value| (extend(value) ^ flip) as i64
    }
}
