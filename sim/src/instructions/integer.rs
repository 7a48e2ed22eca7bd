//! Integer arithmetic of every width, done in 64 bits.

use super::lanewise::wide;
use super::unsupported;
use crate::decode::{Decoded, Decoder, Type};

pub fn arithmetic(d: &mut Decoder) -> Decoded {
    let ty = d.ty()?;
    let (extend, key) = (ty.extender(), ty.sort_key());
    match d.opcode {
        "add" => wide(d, |[a, b]| a.wrapping_add(b)),
        "sub" => wide(d, |[a, b]| a.wrapping_sub(b)),
        "neg" => wide(d, |[a]| a.wrapping_neg()),
        "abs" => wide(d, move |[a]| (extend(a) as i64).unsigned_abs()),
        "min" | "max" => {
            let (is_min, relu) = (d.opcode == "min", d.flag("relu"));
            wide(d, move |[a, b]| {
                let chosen = if (key(a) < key(b)) == is_min { a } else { b };
                if relu && key(chosen) < key(0) { 0 } else { chosen }
            })
        }
        "div" => wide(d, move |[a, b]| divide(ty, extend(a), extend(b))),
        "rem" => {
            wide(d, move |[a, b]| a.wrapping_sub(divide(ty, extend(a), extend(b)).wrapping_mul(b)))
        }
        _ => unsupported(),
    }
}

/// PTX leaves a division by zero unspecified; here it gives all ones.
#[inline(never)]
fn divide(ty: Type, a: u64, b: u64) -> u64 {
    match b {
        0 => u64::MAX,
        _ if ty.is_signed() => (a as i64).wrapping_div(b as i64) as u64,
        _ => a / b,
    }
}

/// `mul` and `mad`.
pub fn multiply(d: &mut Decoder) -> Decoded {
    let (part, ty) = (d.require(&["lo", "hi", "wide"])?, d.ty()?);
    let (extend, shift) = (ty.extender(), if part == "hi" { ty.bits() } else { 0 });
    let product = move |a, b| extend(a).wrapping_mul(extend(b)) >> shift;
    match (d.opcode, shift) {
        ("mul", 64) => wide(d, move |[a, b]| high_half(ty, a, b)),
        ("mad", 64) => wide(d, move |[a, b, c]| high_half(ty, a, b).wrapping_add(c)),
        ("mul", _) => wide(d, move |[a, b]| product(a, b)),
        _ => wide(d, move |[a, b, c]| product(a, b).wrapping_add(c)),
    }
}

#[inline(never)]
fn high_half(ty: Type, a: u64, b: u64) -> u64 {
    let extend = |value| if ty.is_signed() { value as i64 as u128 } else { u128::from(value) };
    (extend(a).wrapping_mul(extend(b)) >> 64) as u64
}
