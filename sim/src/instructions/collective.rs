//! Instructions in which the lanes of a warp exchange values.

use super::{effect, no_effect};
use crate::decode::{Convergence, Decoded, Decoder};
use crate::lanes::{Lanes, Mask, WARP_SIZE, array_of, contains, each, first, mask_where};
use crate::machine::{Register, Step};

/// Takes `.sync` and the member mask, which is the last operand.
fn members(d: &mut Decoder) -> Decoded<Register> {
    d.require(&["sync"])?;
    let members = d.source()?;
    d.convergence = Convergence::Members(members);
    Ok(members)
}

/// For each lane, the lanes that it works with.
fn partners(step: &Step, members: Register) -> Lanes<Mask> {
    step.warp.registers.words(members.low).map(|members| members & step.lanes)
}

/// `bar.warp.sync`
pub fn synchronize(d: &mut Decoder) -> Decoded {
    d.require(&["warp"])?;
    members(d)?;
    no_effect()
}

pub fn shuffle(d: &mut Decoder) -> Decoded {
    d.require(&["b32"])?;
    let mode = match d.require(&["up", "down", "bfly", "idx"])? {
        "up" => Mode::Up,
        "down" => Mode::Down,
        "bfly" => Mode::Butterfly,
        _ => Mode::Index,
    };
    let ([target, in_range], [value, selector, bounds]) = (d.destination_pair()?, d.sources()?);
    let members = members(d)?;
    effect(move |step| {
        let (partners, registers) = (partners(step, members), &mut step.warp.registers);
        let (selectors, limits) = (registers.words(selector.low), registers.words(bounds.low));
        let sources: Lanes<_> =
            array_of(|lane| shuffle_source(mode, lane as i32, selectors[lane], limits[lane]));
        let source = |lane: usize| sources[lane].map_or(lane, usize::from) % WARP_SIZE;
        let (values, defined) = (registers.words(value.low), !registers.undefined(value.low));
        let steering = registers.any_undefined(&[selector, bounds]);
        let undefined =
            steering | mask_where(|lane| !contains(defined & partners[lane], source(lane)));
        registers.write(target.low, step.lanes, &array_of(|lane| values[source(lane)]), undefined);
        registers.write_predicate(
            in_range.low,
            step.lanes,
            mask_where(|lane| sources[lane].is_some()),
            steering,
        );
        Ok(())
    })
}

/// The lane that `lane` reads, if that lies within its segment of the warp.
#[inline(always)]
fn shuffle_source(mode: Mode, lane: i32, selector: u32, bounds: u32) -> Option<u8> {
    let [selector, clamp, segment] = [selector, bounds, bounds >> 8].map(|field| field as i32 & 31);
    let limit = lane & segment | clamp & !segment;
    let source = match mode {
        Mode::Up => lane - selector,
        Mode::Down => lane + selector,
        Mode::Butterfly => lane ^ selector,
        Mode::Index => lane & segment | selector & !segment,
    };
    let in_range = if mode == Mode::Up { source >= limit } else { source <= limit };
    in_range.then_some(source as u8)
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Up,
    Down,
    Butterfly,
    Index,
}

pub fn vote(d: &mut Decoder) -> Decoded {
    d.ty()?;
    let tally: fn(Mask, Mask) -> u32 = match d.require(&["all", "any", "uni", "ballot"])? {
        "all" => |ayes, voters| (ayes == voters).into(),
        "any" => |ayes, _| (ayes != 0).into(),
        "uni" => |ayes, voters| (ayes == 0 || ayes == voters).into(),
        _ => |ayes, _| ayes,
    };
    let (target, predicate, members) = (d.destination()?, d.predicate()?, members(d)?);
    effect(move |step| {
        let (voters, registers) = (partners(step, members), &mut step.warp.registers);
        let (ayes, unknown) = (registers.holds(predicate), registers.undefined(predicate.slot));
        let result = |ayes: Mask, lane: usize| tally(ayes & voters[lane], voters[lane]);
        // Undefined votes matter only if they can change the result.
        let undefined =
            mask_where(|lane| result(ayes | unknown, lane) != result(ayes & !unknown, lane));
        registers.write(target.low, step.lanes, &array_of(|lane| result(ayes, lane)), undefined);
        Ok(())
    })
}

/// `redux`
pub fn reduce(d: &mut Decoder) -> Decoded {
    let combine = super::atomic::integer_operation(d)?;
    let (target, value, members) = (d.destination()?, d.source()?, members(d)?);
    effect(move |step| {
        let (partners, registers) = (partners(step, members), &mut step.warp.registers);
        let (values, undefined) = (registers.words(value.low), registers.undefined(value.low));
        let total = |lane: usize| {
            each(partners[lane]).map(|other| values[other]).reduce(combine).unwrap_or(0)
        };
        let undefined = mask_where(|lane| partners[lane] & undefined != 0);
        registers.write(target.low, step.lanes, &array_of(total), undefined);
        Ok(())
    })
}

pub fn elect(d: &mut Decoder) -> Decoded {
    let ([leader, elected], members) = (d.destination_pair()?, members(d)?);
    effect(move |step| {
        let leaders = partners(step, members).map(|partners| first(partners) as u32);
        let registers = &mut step.warp.registers;
        registers.write(leader.low, step.lanes, &leaders, 0);
        registers.write_predicate(
            elected.low,
            step.lanes,
            mask_where(|lane| leaders[lane] == lane as u32),
            0,
        );
        Ok(())
    })
}

pub fn active_mask(d: &mut Decoder) -> Decoded {
    d.require(&["b32"])?;
    let target = d.destination()?;
    effect(move |step| {
        step.warp.registers.write(target.low, step.lanes, &[step.lanes; WARP_SIZE], 0);
        Ok(())
    })
}
