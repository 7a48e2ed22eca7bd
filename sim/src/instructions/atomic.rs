//! `atom` and `red` on 32-bit words.

use super::load_store::{Shape, Spaces, unpack};
use super::{ORDERINGS, SCOPES, action, ignore_cache_hints, space, unsupported};
use crate::decode::{Decoded, Decoder, Type};
use crate::fault::{Checked, check_alignment};
use crate::lanes::WARP_SIZE;
use crate::machine::{Flow, Space, Step, Value};

/// Combines the word in memory with an operand.
type Operation = fn(u32, u32) -> u32;

/// The operation and type of an `atom`, `red` or `redux` on integers.
pub fn integer_operation(d: &mut Decoder) -> Decoded<Operation> {
    let name =
        d.require(&["add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"])?;
    let signed = d.require(&["b32", "u32", "s32"])? == "s32";
    Ok(match name {
        "add" => u32::wrapping_add,
        "min" if signed => |a, b| (a as i32).min(b as i32) as u32,
        "max" if signed => |a, b| (a as i32).max(b as i32) as u32,
        "min" => u32::min,
        "max" => u32::max,
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        "xor" => |a, b| a ^ b,
        "inc" => |old, limit| if old >= limit { 0 } else { old + 1 },
        "dec" => |old, limit| if old == 0 || old > limit { limit } else { old - 1 },
        _ => |_, new| new,
    })
}

pub fn add_f32(a: u32, b: u32) -> u32 {
    (f32::from_bits(a) + f32::from_bits(b)).to_bits()
}

pub fn atomic(d: &mut Decoder) -> Decoded {
    d.ignore(ORDERINGS);
    d.ignore(SCOPES);
    let (space, shape) = (space(d), Shape::decode(d, Type::Unsigned(32))?);
    let (returns, compares) = (d.opcode == "atom", d.has("cas"));
    let operation = match d.flag("f32") {
        true if d.flag("add") => add_f32,
        true => return unsupported(),
        false => integer_operation(d)?,
    };
    let targets = if returns { d.destination_vector(shape.length)? } else { Vec::new() };
    let address = d.address()?;
    let expected = compares.then(|| d.source()).transpose()?;
    let operands = d.source_vector(shape.length)?;
    ignore_cache_hints(d)?;
    action(move |step| {
        let addresses = step.addresses(address)?;
        let expected = expected.map(|register| step.control(register)).transpose()?;
        step.check_defined(
            step.warp.registers.any_undefined(&operands),
            "the operand of an atomic",
        )?;
        let mut olds = [Value::default(); WARP_SIZE];
        let spaces = Spaces::of(step, space, &addresses);
        spaces.ordered(step, true, |step| {
            step.for_each_lane(|step, lane| {
                check_alignment("the address", addresses[lane], shape.bytes())?;
                for (start, operand) in (0..).step_by(4).zip(&operands) {
                    let operand = step.warp.registers.words(operand.low)[lane];
                    let applies =
                        |old| expected.as_ref().is_none_or(|expected| expected[lane] == old);
                    let change = |old| if applies(old) { operation(old, operand) } else { old };
                    let old =
                        update(step, space, addresses[lane] + u64::from(start), lane, change)?;
                    olds[lane].splice(start, 4, old);
                }
                Ok(())
            })
        })?;
        unpack(step, &targets, shape, &olds);
        step.block.counters.sectors_written += spaces.count(step, &addresses, shape.bytes());
        Ok(if returns { spaces.poll(step, &addresses) } else { Flow::Next })
    })
}

/// Changes one word and returns what it held. Leaving it as it was is no event: that is a spin.
fn update(
    step: &mut Step,
    space: Space,
    address: u64,
    lane: usize,
    change: impl Fn(u32) -> u32,
) -> Checked<Value> {
    if let (Space::Global, address) = space.resolve(address) {
        let old = step.block.grid.memory.update(address, &change)?;
        step.block.events += u64::from(change(old) != old);
        return Ok(Value::defined(old.into()));
    }
    let old = step.load(space, address, 4, lane)?;
    let bits = change(old.bits as u32).into();
    if bits != old.bits {
        step.store(space, address, 4, Value { bits, ..old }, lane)?;
    }
    Ok(old)
}
