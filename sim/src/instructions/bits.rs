//! Logic, shifts and bit fields.

use super::lanewise::{narrow, wide};
use super::{effect, unsupported};
use crate::decode::{Decoded, Decoder, Type};
use crate::lanes::{Mask, array_of};
use crate::machine::Predicate;

pub fn logic(d: &mut Decoder) -> Decoded {
    match (d.opcode, d.ty()?) {
        ("and", Type::Predicate) => short_circuit(d, false),
        ("or", Type::Predicate) => short_circuit(d, true),
        ("and", _) => wide(d, |[a, b]| a & b),
        ("or", _) => wide(d, |[a, b]| a | b),
        ("xor", _) => wide(d, |[a, b]| a ^ b),
        ("not", _) => wide(d, |[a]| !a),
        _ => narrow(d, |[a, b, c, table]| look_up_bits([a, b, c], table)),
    }
}

/// `and` or `or` of predicates. A defined operand that is `decisive` makes the other irrelevant.
fn short_circuit(d: &mut Decoder, decisive: bool) -> Decoded {
    let (target, operands) = (d.destination()?, [d.predicate()?, d.predicate()?]);
    let flip: Mask = if decisive { 0 } else { !0 };
    effect(move |step| {
        let registers = &mut step.warp.registers;
        let read = |it: Predicate| (registers.holds(it) ^ flip, registers.undefined(it.slot));
        let [(a, a_undefined), (b, b_undefined)] = operands.map(read);
        let decided = a & !a_undefined | b & !b_undefined;
        registers.write_predicate(
            target.low,
            step.lanes,
            (a | b) ^ flip,
            (a_undefined | b_undefined) & !decided,
        );
        Ok(())
    })
}

/// `lop3`: each bit of the result is the entry of a truth table that the three inputs' bits pick.
fn look_up_bits([a, b, c]: [u32; 3], table: u32) -> u32 {
    let literal = |input: u32, wanted: u32| if wanted != 0 { input } else { !input };
    let rows = (0..8).filter(|row| table >> row & 1 != 0);
    rows.fold(0, |result, row| {
        result | literal(a, row & 4) & literal(b, row & 2) & literal(c, row & 1)
    })
}

pub fn shift(d: &mut Decoder) -> Decoded {
    let ty = d.ty()?;
    let extend = ty.extender();
    match d.opcode {
        "shl" => wide(d, |[a, by]| a.unbounded_shl(by as u32)),
        "shr" if ty.is_signed() => {
            wide(d, move |[a, by]| (extend(a) as i64).unbounded_shr(by as u32) as u64)
        }
        "shr" => wide(d, move |[a, by]| extend(a).unbounded_shr(by as u32)),
        _ => {
            let (left, clamp) =
                (d.require(&["l", "r"])? == "l", d.require(&["clamp", "wrap"])? == "clamp");
            narrow(d, move |[low, high, by]| {
                let by = if clamp { by.min(32) } else { by % 32 };
                ((u64::from(high) << 32 | u64::from(low)) >> if left { 32 - by } else { by }) as u32
            })
        }
    }
}

pub fn field(d: &mut Decoder) -> Decoded {
    let ty = d.ty()?;
    let (extend, signed) = (ty.extender(), ty.is_signed());
    let byte = |operand: u64| operand as u32 & 0xff;
    match d.opcode {
        "bfe" => {
            wide(d, move |[a, start, length]| extract(extend(a), byte(start), byte(length), signed))
        }
        "bfi" => wide(d, move |[field, base, start, length]| {
            let place = low_bits(byte(length)).unbounded_shl(byte(start));
            base & !place | field.unbounded_shl(byte(start)) & place
        }),
        "szext" => {
            let clamp = d.require(&["clamp", "wrap"])? == "clamp";
            narrow(d, move |[a, bits]| {
                extract(a.into(), 0, if clamp { bits.min(32) } else { bits % 32 }, signed) as u32
            })
        }
        _ => narrow(d, |[a, b, selectors]| permute(u64::from(b) << 32 | u64::from(a), selectors)),
    }
}

#[inline(always)]
fn low_bits(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

#[inline(always)]
fn extract(value: u64, start: u32, length: u32, signed: bool) -> u64 {
    if !signed || length == 0 {
        return value.unbounded_shr(start) & low_bits(length);
    }
    let above = 64u32.saturating_sub(length);
    ((value as i64).unbounded_shr(start) << above >> above) as u64
}

/// `prmt`: each nibble picks one of eight bytes or, with its top bit, that byte's sign.
#[inline(always)]
fn permute(bytes: u64, selectors: u32) -> u32 {
    u32::from_le_bytes(array_of(|at| {
        let selector = selectors >> (4 * at);
        let byte = (bytes >> (selector % 8 * 8)) as i8;
        (if selector & 8 != 0 { byte >> 7 } else { byte }) as u8
    }))
}

pub fn scan(d: &mut Decoder) -> Decoded {
    let ty @ Type::Unsigned(bits) = d.ty()? else { return unsupported() };
    let (extend, unused) = (ty.extender(), 64 - bits);
    match d.opcode {
        "clz" => wide(d, move |[a]| (extend(a).leading_zeros() - unused).into()),
        "popc" => wide(d, move |[a]| extend(a).count_ones().into()),
        "brev" => wide(d, move |[a]| a.reverse_bits() >> unused),
        _ => {
            let flip = if d.flag("shiftamt") { bits - 1 } else { 0 };
            wide(d, move |[a]| extend(a).checked_ilog2().map_or(u32::MAX, |top| top ^ flip).into())
        }
    }
}
