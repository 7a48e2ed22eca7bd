//! Moving, packing and unpacking registers, and moving addresses between state spaces.

use super::lanewise::wide;
use super::{effect, space, unsupported};
use crate::decode::{Decoded, Decoder};
use crate::fault::Checked;
use crate::lanes::{WARP_SIZE, array_of};
use crate::machine::{Role, SINK, Slot, Step};

pub fn mov(d: &mut Decoder) -> Decoded {
    let bits = d.ty()?.bits();
    if d.is_vector(0) {
        return unpack(d, bits);
    }
    if d.is_vector(1) {
        return pack(d, bits);
    }
    let (target, source) = (d.destination()?, d.source()?);
    d.skip_in_flight_check();
    effect(move |step| {
        copy(step, target.low, source.low)?;
        copy(step, target.high, source.high)
    })
}

/// Compilers copy accumulators in flight from one virtual register to another, and `ptxas` merges
/// the two again. So such a copy is no fault, but the copy is then in flight as well.
fn copy(step: &mut Step, target: Slot, source: Slot) -> Checked {
    if target == SINK {
        return Ok(());
    }
    let warp = &mut *step.warp;
    if warp.wgmmas.in_flight() {
        match warp.holder(source) {
            Some(holder @ (_, Role::Accumulator)) => warp.registers.holders[target] = holder,
            _ => warp.check_not_in_flight(&[], &[target], step.block.grid.program)?,
        }
    }
    let (words, undefined) = (*warp.registers.words(source), warp.registers.undefined(source));
    warp.registers.write(target, step.lanes, &words, undefined);
    Ok(())
}

/// The width of each part of a register of `bits`, given the vector that comes next.
fn part_bits(d: &Decoder, bits: u32) -> Decoded<u32> {
    match d.vector_length() as u32 {
        parts @ (2 | 4) if bits / parts >= 8 => Ok(bits / parts),
        _ => unsupported(),
    }
}

/// `mov d, {a, b}`
fn pack(d: &mut Decoder, bits: u32) -> Decoded {
    let (target, part_bits) = (d.destination()?, part_bits(d, bits)?);
    let parts = d.source_vector(d.vector_length())?;
    effect(move |step| {
        let registers = &mut step.warp.registers;
        let mut halves = [([0; WARP_SIZE], 0); 2];
        for (start, part) in (0..).step_by(part_bits as usize).zip(&parts) {
            let ((words, undefined), source) = (&mut halves[start / 32], registers.words(part.low));
            *words = array_of(|lane| {
                words[lane] | (source[lane] & u32::MAX >> (32 - part_bits)) << (start % 32)
            });
            *undefined |= registers.undefined(part.low);
        }
        for (slot, (words, undefined)) in [target.low, target.high].into_iter().zip(&halves) {
            registers.write(slot, step.lanes, words, *undefined);
        }
        Ok(())
    })
}

/// `mov {a, b}, s`
fn unpack(d: &mut Decoder, bits: u32) -> Decoded {
    let part_bits = part_bits(d, bits)?;
    let (parts, source) = (d.destination_vector(d.vector_length())?, d.source()?);
    effect(move |step| {
        let registers = &mut step.warp.registers;
        for (start, part) in (0..).step_by(part_bits as usize).zip(&parts) {
            let half = [source.low, source.high][start / 32];
            let (words, undefined) = (registers.words(half), registers.undefined(half));
            registers.write(
                part.low,
                step.lanes,
                &array_of(|lane| words[lane] >> (start % 32)),
                undefined,
            );
        }
        Ok(())
    })
}

/// `cvta`
pub fn convert_address(d: &mut Decoder) -> Decoded {
    d.require(&["u64"])?;
    let window = space(d).window();
    let offset = if d.flag("to") { window.wrapping_neg() } else { window };
    wide(d, move |[address]| address.wrapping_add(offset))
}
