//! Floating-point arithmetic in f32, f16 and bf16. All of it is done in f32 and rounds to nearest.

use super::lanewise::{Portable, narrow};
use super::unsupported;
use crate::decode::{Decoded, Decoder, Type};
use crate::float16::Format;
use crate::lanes::array_of;

/// What a GPU gives for every NaN that it computes.
const CANONICAL_NAN: u32 = 0x7fff_ffff;

pub fn arithmetic(d: &mut Decoder) -> Decoded {
    d.ignore(&["rn"]);
    match d.opcode {
        "add" => float(d, |[a, b]| a + b),
        "sub" => float(d, |[a, b]| a - b),
        "mul" => float(d, |[a, b]| a * b),
        "fma" | "mad" => float(d, |[a, b, c]| a.mul_add(b, c)),
        "abs" => float(d, |[a]| a.abs()),
        "neg" => float(d, |[a]| -a),
        "copysign" => float(d, |[sign, magnitude]| magnitude.copysign(sign)),
        _ => {
            let (sign, keeps_nan) = (if d.opcode == "max" { 1.0 } else { -1.0 }, d.flag("NaN"));
            float(d, move |[a, b]| sign * maximum(sign * a, sign * b, keeps_nan))
        }
    }
}

/// Zero is greater than minus zero. A NaN loses to any number, unless `keeps_nan`.
#[inline(always)]
fn maximum(a: f32, b: f32, keeps_nan: bool) -> f32 {
    let larger = if a > b || b.is_nan() { a } else { b };
    let larger = if a == b { f32::from_bits(a.to_bits() & b.to_bits()) } else { larger };
    if keeps_nan & (a.is_nan() | b.is_nan()) { f32::NAN } else { larger }
}

/// The approximate instructions are at least as exact here as on a GPU.
pub fn special(d: &mut Decoder) -> Decoded {
    d.require(&["approx", "rn", "full"])?;
    match d.opcode {
        "div" => float(d, |[a, b]| a / b),
        "rcp" => float(d, |[a]| a.recip()),
        "sqrt" => float(d, |[a]| a.sqrt()),
        "rsqrt" => float(d, |[a]| a.sqrt().recip()),
        "ex2" => float(
            d,
            #[inline(always)]
            |[a]| exp2(a),
        ),
        "lg2" => float(d, |[a]| a.log2()),
        _ => float(d, |[a]| a.tanh()),
    }
}

/// Within one unit in the last place, and unlike the C library's, it vectorises.
#[inline(always)]
fn exp2(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// `ln(2)^n / n!`, from n = 7 down.
    const SERIES: [f32; 8] = [
        1.525_273_4e-5,
        1.540_353e-4,
        1.333_355_8e-3,
        9.618_129e-3,
        5.550_411e-2,
        0.240_226_5,
        std::f32::consts::LN_2,
        1.0,
    ];
    // Masked scores are common, and an underflow in the products below is slow.
    let vanishes = x < -150.0;
    let x = if vanishes { 0.0 } else { x.clamp(-150.0, 128.0) };
    let shifted = x + ROUNDER;
    let (whole, fraction) =
        (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, x - (shifted - ROUNDER));
    let mut power = 0f32;
    for term in SERIES {
        power = power.mul_add(fraction, term);
    }
    let two_to = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    if vanishes { 0.0 } else { power * two_to(whole >> 1) * two_to(whole - (whole >> 1)) }
}

/// The `.ftz` of an instruction on `ty`: flushes subnormal values to zero, or does nothing.
pub fn flusher(d: &mut Decoder, ty: Type) -> impl Fn(f32) -> f32 + Copy + use<> {
    let smallest = match ty {
        _ if !d.flag("ftz") => 0.0,
        Type::Half(Format::F16) | Type::HalfPair(Format::F16) => Format::F16.widen(0x0400),
        _ => f32::MIN_POSITIVE,
    };
    move |value| if value.abs() < smallest { 0f32.copysign(value) } else { value }
}

#[inline(always)]
pub fn canonical_bits(value: f32) -> u32 {
    if value.is_nan() { CANONICAL_NAN } else { value.to_bits() }
}

/// An instruction that applies `function` to values of the type that it names.
fn float<const N: usize>(
    d: &mut Decoder,
    function: impl Fn([f32; N]) -> f32 + Portable,
) -> Decoded {
    let ty = d.ty()?;
    let flush = flusher(d, ty);
    match ty {
        Type::F32 => narrow(
            d,
            #[inline(always)]
            move |words: [u32; N]| {
                canonical_bits(flush(function(array_of(|at| flush(f32::from_bits(words[at]))))))
            },
        ),
        // The high half of a single value is never read.
        Type::Half(format) | Type::HalfPair(format) => narrow(
            d,
            #[inline(always)]
            move |words: [u32; N]| {
                let mut result = 0;
                for shift in [0, 16] {
                    let inputs = array_of(
                        #[inline(always)]
                        |at| flush(format.widen(words[at] >> shift)),
                    );
                    result |= format.narrow(flush(function(inputs))) << shift;
                }
                result
            },
        ),
        _ => unsupported(),
    }
}

#[cfg(test)]
mod tests {
    use super::exp2;

    #[test]
    fn exp2_is_within_one_unit_in_the_last_place() {
        for x in (-160_000..130_000).map(|step| step as f32 / 997.0) {
            let exact = f64::from(x).exp2() as f32;
            assert!(exp2(x).to_bits().abs_diff(exact.to_bits()) <= 1, "2^{x}");
        }
        assert_eq!(
            [f32::NEG_INFINITY, 0.0, 5.0, f32::INFINITY].map(exp2),
            [0.0, 1.0, 32.0, f32::INFINITY]
        );
        assert!(exp2(f32::NAN).is_nan());
    }
}
