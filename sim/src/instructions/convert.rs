//! `cvt`.

use super::float::{canonical_bits, flusher};
use super::lanewise::{narrow, wide};
use super::unsupported;
use crate::decode::Type::{E4m3Pair, F32, Half, HalfPair, Signed, Unsigned};
use crate::decode::{Decoded, Decoder, Type};
use crate::float8;
use crate::float16::Format::F16;

pub fn convert(d: &mut Decoder) -> Decoded {
    let (to, from) = (d.ty()?, d.ty()?);
    let (flush, to_integer) = (flusher(d, F32), d.modifier(integer_rounding));
    let single = move |bits| flush(f32::from_bits(bits));
    d.ignore(&["rn"]);
    match (to, from, to_integer) {
        (Signed(_) | Unsigned(_), Signed(_) | Unsigned(_), None) if d.flag("sat") => {
            wide(d, move |[a]| saturate(to, integer_value(from, a)))
        }
        (Signed(_) | Unsigned(_), Signed(_) | Unsigned(_), None) => {
            let (read, write) = (from.extender(), to.extender());
            wide(d, move |[a]| write(read(a)))
        }
        (Signed(_) | Unsigned(_), F32 | Half(_), Some(round)) => {
            d.ignore(&["sat"]);
            wide(d, move |[a]| saturate(to, round(flush(float_value(from, a as u32))) as i128))
        }
        (F32, Signed(..64) | Unsigned(..64), None) => {
            let read = from.extender();
            wide(d, move |[a]| (read(a) as i64 as f32).to_bits().into())
        }
        (F32 | Half(_), Signed(_) | Unsigned(_), None) => {
            wide(d, move |[a]| float_bits(to, integer_value(from, a) as f32).into())
        }
        (HalfPair(format), F32, None) => narrow(
            d,
            #[inline(always)]
            move |[high, low]| format.narrow(single(high)) << 16 | format.narrow(single(low)),
        ),
        (E4m3Pair, F32, None) if d.flag("satfinite") => narrow(
            d,
            #[inline(always)]
            move |[high, low]| float8::narrow(single(high)) << 8 | float8::narrow(single(low)),
        ),
        (E4m3Pair, HalfPair(F16), None) if d.flag("satfinite") => narrow(
            d,
            #[inline(always)]
            |[pair]| float8::narrow(F16.widen(pair >> 16)) << 8 | float8::narrow(F16.widen(pair)),
        ),
        (HalfPair(F16), E4m3Pair, None) => narrow(
            d,
            #[inline(always)]
            |[pair]| F16.narrow(float8::widen(pair >> 8)) << 16 | F16.narrow(float8::widen(pair)),
        ),
        (F32 | Half(_), F32 | Half(_), None) => narrow(
            d,
            #[inline(always)]
            move |[a]| float_bits(to, flush(float_value(from, a))),
        ),
        (F32 | Half(_), F32 | Half(_), Some(round)) => {
            narrow(d, move |[a]| float_bits(to, round(flush(float_value(from, a)))))
        }
        _ => unsupported(),
    }
}

fn integer_rounding(modifier: &str) -> Option<fn(f32) -> f32> {
    Some(match modifier {
        "rni" => f32::round_ties_even,
        "rzi" => f32::trunc,
        "rmi" => f32::floor,
        "rpi" => f32::ceil,
        _ => return None,
    })
}

fn integer_value(ty: Type, bits: u64) -> i128 {
    let extended = ty.extender()(bits);
    if ty.is_signed() { (extended as i64).into() } else { extended.into() }
}

fn saturate(ty: Type, value: i128) -> u64 {
    let lowest = if ty.is_signed() { -1 << (ty.bits() - 1) } else { 0 };
    value.clamp(lowest, lowest + (1 << ty.bits()) - 1) as u64
}

#[inline(always)]
fn float_value(ty: Type, bits: u32) -> f32 {
    if let Half(format) = ty { format.widen(bits) } else { f32::from_bits(bits) }
}

#[inline(always)]
fn float_bits(ty: Type, value: f32) -> u32 {
    if let Half(format) = ty { format.narrow(value) } else { canonical_bits(value) }
}
