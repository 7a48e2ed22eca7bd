//! The `mbarrier` instructions.

use super::lanewise::Portable;
use super::{ORDERINGS, SCOPES, action, effect, space};
use crate::decode::{Decoded, Decoder};
use crate::fault::{Checked, check_alignment};
use crate::lanes::{WARP_SIZE, first};
use crate::machine::{Flow, Space, Step, Value, Wait};

pub fn mbarrier(d: &mut Decoder) -> Decoded {
    d.require(&["b64"])?;
    d.ignore(ORDERINGS);
    d.ignore(SCOPES);
    let (any_block, space) = (d.has("shared::cluster"), space(d));
    match d.require(&["init", "inval", "arrive", "expect_tx", "try_wait", "test_wait"])? {
        "init" => with_count(d, space, init),
        "expect_tx" => with_count(d, space, move |step, address, bytes| {
            step.mbarrier_at(step.place(address, any_block)?)?.0.expect_bytes(bytes)
        }),
        "inval" => invalidate(d, space),
        "arrive" => arrive(d, space, any_block),
        _ => test(d, space),
    }
}

/// An instruction of the form `[address], count`.
fn with_count(
    d: &mut Decoder,
    space: Space,
    apply: impl Fn(&mut Step, u32, u32) -> Checked + Portable,
) -> Decoded {
    let (address, count) = (d.address()?, d.source()?);
    effect(move |step| {
        let (addresses, counts) = (step.addresses(address)?, step.control(count)?);
        step.block.events += 1;
        step.for_each_lane(|step, lane| {
            apply(step, space.shared_address(addresses[lane])?, counts[lane])
        })
    })
}

fn init(step: &mut Step, address: u32, count: u32) -> Checked {
    check_alignment("the mbarrier's address", address.into(), 8)?;
    let (shared, access) = (&mut step.block.shared, step.warp.access(step.line));
    shared.reserve(address, false)?;
    shared.write(address, 8, Value::default(), &access)?;
    shared.reserve(address, true)?;
    step.block.mbarriers.init(address, count, &access)
}

fn invalidate(d: &mut Decoder, space: Space) -> Decoded {
    let address = d.address()?;
    effect(move |step| {
        let addresses = step.addresses(address)?;
        step.for_each_lane(|step, lane| {
            let address = space.shared_address(addresses[lane])?;
            let (mbarrier, warp) = step.mbarrier(address)?;
            mbarrier.invalidate(&warp.clock)?;
            step.block.shared.reserve(address, false)
        })
    })
}

/// The state that an arrival returns is the number of its phase.
fn arrive(d: &mut Decoder, space: Space, any_block: bool) -> Decoded {
    let expects_bytes = d.flag("expect_tx");
    let (state, address, count) = (d.destination()?, d.address()?, d.optional_source()?);
    effect(move |step| {
        let addresses = step.addresses(address)?;
        let counts = count.map_or(Ok([1; WARP_SIZE]), |count| step.control(count))?;
        let (mut phases, mut released) = ([0; WARP_SIZE], None);
        step.for_each_lane(|step, lane| {
            let place = step.place(space.shared_address(addresses[lane])?, any_block)?;
            // The warp passes on what it knows once for a run of lanes at the same mbarrier.
            let is_repeat = released.replace(place) == Some(place);
            let mbarrier = if is_repeat {
                step.peers.get(place.rank).unwrap_or(step.block).mbarriers.at(place.address)?
            } else {
                let (mbarrier, warp) = step.mbarrier_at(place)?;
                warp.release(&mut mbarrier.gathered);
                mbarrier
            };
            phases[lane] = mbarrier.phase.into();
            if expects_bytes {
                mbarrier.expect_bytes(counts[lane])?;
            }
            mbarrier.arrive(if expects_bytes { 1 } else { counts[lane] })
        })?;
        step.warp.registers.write_wide(state, step.lanes, &phases, 0);
        step.block.events += 1;
        Ok(())
    })
}

/// `try_wait` and `test_wait`. Like a GPU, they tell phases apart by parity alone.
fn test(d: &mut Decoder, space: Space) -> Decoded {
    d.ignore(&["parity"]);
    let (target, address, phase) = (d.destination()?, d.address()?, d.source()?);
    let _time_limit = d.optional_source()?;
    action(move |step| {
        let (addresses, phases) = (step.addresses(address)?, step.control(phase)?);
        let (mut complete, mut previous) = (0, None);
        step.for_each_lane(|step, lane| {
            let question = (addresses[lane], phases[lane]);
            let answer = match previous {
                Some((asked, answer)) if asked == question => answer,
                _ => acquire_phase(step, space.shared_address(addresses[lane])?, phases[lane])?,
            };
            previous = Some((question, answer));
            complete |= u32::from(answer) << lane;
            Ok(())
        })?;
        step.warp.registers.write_predicate(target.low, step.lanes, complete, 0);
        Ok(match step.lanes & !complete {
            0 => Flow::Next,
            waiting => Flow::Yield(Wait::Mbarrier {
                address: space.shared_address(addresses[first(waiting)])?,
            }),
        })
    })
}

fn acquire_phase(step: &mut Step, address: u32, phase: u32) -> Checked<bool> {
    let (mbarrier, warp) = step.mbarrier(address)?;
    let complete = mbarrier.has_completed(phase)?;
    if complete {
        warp.clock.join(&mbarrier.released);
    }
    Ok(complete)
}

/// `cp.async.mbarrier.arrive`: the phase also waits for the warp's copies so far.
///
/// `wgmma` may then read their bytes with no proxy fence, as it does in FlashAttention-3's paged loads.
pub fn arrive_after_copies(d: &mut Decoder) -> Decoded {
    for modifier in ["async", "mbarrier", "arrive", "b64"] {
        d.require(&[modifier])?;
    }
    // Without `.noinc` it first adds the arrival that it then makes.
    let (arrivals, space, address) = (d.flag("noinc").into(), space(d), d.address()?);
    effect(move |step| {
        let (addresses, epoch) = (step.addresses(address)?, step.warp.copies.close_epoch());
        step.block.events += 1;
        step.for_each_lane(|step, lane| {
            let (mbarrier, warp) = step.mbarrier(space.shared_address(addresses[lane])?)?;
            mbarrier.gathered.advance_fenced(warp.copies.timeline, epoch);
            mbarrier.arrive(arrivals)
        })
    })
}
