//! `ld`, `st` and prefetches.

use std::sync::atomic::{Ordering, fence};

use super::{ORDERINGS, SCOPES, action, effect, ignore_cache_hints, no_effect, space};
use crate::decode::{Decoded, Decoder, Type};
use crate::fault::{Checked, InLane, check_alignment};
use crate::lanes::{Lanes, Mask, WARP_SIZE, array_of, each, first, mask_where};
use crate::machine::{
    Block, CHUNK_BYTES, Flow, Register, Space, Step, Value, Wait, count_sectors, count_wavefronts,
};

/// What one lane moves.
#[derive(Clone, Copy)]
pub struct Shape {
    pub ty: Type,
    pub length: usize,
}

impl Shape {
    pub fn decode(d: &mut Decoder, ty: Type) -> Decoded<Self> {
        let length = if d.flag("v2") {
            2
        } else if d.flag("v4") {
            4
        } else {
            1
        };
        let shape = Self { ty, length };
        if shape.bytes() > CHUNK_BYTES {
            return Err(format!("a lane can move at most {CHUNK_BYTES} bytes"));
        }
        Ok(shape)
    }

    pub fn element_bytes(self) -> u32 {
        self.ty.bits() / 8
    }

    pub fn bytes(self) -> u32 {
        self.element_bytes() * self.length as u32
    }
}

/// Takes the modifiers that `ld` and `st` share, and says whether the access is strong:
/// one that is meant to communicate with other threads.
fn qualifiers(d: &mut Decoder) -> Decoded<(Space, Shape, bool)> {
    let strong = d.flag("volatile") || d.one_of(ORDERINGS).is_some();
    d.ignore(SCOPES);
    d.ignore(&["weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"]);
    let ty = d.ty()?;
    Ok((space(d), Shape::decode(d, ty)?, strong))
}

pub fn load(d: &mut Decoder) -> Decoded {
    let (space, shape, strong) = qualifiers(d)?;
    let (targets, address) = (d.destination_vector(shape.length)?, d.address()?);
    ignore_cache_hints(d)?;
    action(move |step| {
        let addresses = step.addresses(address)?;
        let mut values = [Value::default(); WARP_SIZE];
        let spaces = Spaces::of(step, space, &addresses);
        spaces.ordered(step, strong, |step| {
            let (bytes, access) = (shape.bytes(), step.warp.access(step.line));
            let Block { shared, grid, .. } = step.block;
            gather(
                &mut values,
                spaces.shared,
                &addresses,
                bytes,
                #[inline(always)]
                |at| shared.read(at as u32, bytes, &access),
            )?;
            gather(
                &mut values,
                spaces.global,
                &addresses,
                bytes,
                #[inline(always)]
                |at| grid.memory.load(at, bytes).map(Value::defined),
            )?;
            gather(&mut values, spaces.parameter, &addresses, bytes, |at| {
                step.load(space, at, bytes, 0)
            })?;
            for lane in each(spaces.local) {
                values[lane] = step.load(space, addresses[lane], bytes, lane).in_lane(lane)?;
            }
            Ok(())
        })?;
        unpack(step, &targets, shape, &values);
        step.block.counters.sectors_read += spaces.count(step, &addresses, shape.bytes());
        Ok(if strong { spaces.poll(step, &addresses) } else { Flow::Next })
    })
}

/// Loads a value for each of `lanes`, once for each run of equal addresses.
#[inline(always)]
fn gather(
    values: &mut Lanes<Value>,
    lanes: Mask,
    addresses: &Lanes<u64>,
    bytes: u32,
    mut load: impl FnMut(u64) -> Checked<Value>,
) -> Checked {
    let (mut loaded, mut value) = (None, Value::default());
    for lane in each(lanes) {
        let address = addresses[lane];
        if loaded.replace(address) != Some(address) {
            check_alignment("the address", address, bytes).in_lane(lane)?;
            value = load(address).in_lane(lane)?;
        }
        values[lane] = value;
    }
    Ok(())
}

pub fn store(d: &mut Decoder) -> Decoded {
    let (space, shape, strong) = qualifiers(d)?;
    let (address, sources) = (d.address()?, d.source_vector(shape.length)?);
    ignore_cache_hints(d)?;
    effect(move |step| {
        let addresses = step.addresses(address)?;
        let spaces = Spaces::of(step, space, &addresses);
        let values = step.warp.registers.pack(&sources, shape.element_bytes());
        spaces.ordered(step, strong, |step| {
            step.for_each_lane(|step, lane| {
                step.store(space, addresses[lane], shape.bytes(), values[lane], lane)
            })
        })?;
        step.block.counters.sectors_written += spaces.count(step, &addresses, shape.bytes());
        Ok(())
    })
}

/// Spreads each lane's value over the registers of a vector.
pub fn unpack(step: &mut Step, targets: &[Register], shape: Shape, values: &Lanes<Value>) {
    let (extend, bytes) = (shape.ty.extender(), shape.element_bytes());
    let all_defined = values.iter().all(|value| value.undefined == 0);
    for (start, &target) in (0..).step_by(bytes as usize).zip(targets) {
        // An element never straddles the two halves of a value.
        let half = |lane: usize| {
            if start < 8 { values[lane].bits as u64 } else { (values[lane].bits >> 64) as u64 }
        };
        let elements = array_of(|lane| extend(half(lane) >> (start % 8 * 8)));
        let undefined = if all_defined {
            0
        } else {
            mask_where(|lane| values[lane].slice(start, bytes).undefined != 0)
        };
        step.warp.registers.write_wide(target, step.lanes, &elements, undefined);
    }
}

/// Where the lanes of one access go. With generic addresses, they may differ.
#[derive(Clone, Copy)]
pub struct Spaces {
    shared: Mask,
    global: Mask,
    local: Mask,
    parameter: Mask,
}

impl Spaces {
    pub fn of(step: &Step, space: Space, addresses: &Lanes<u64>) -> Self {
        let lanes_in = |wanted| match space {
            Space::Generic => {
                step.lanes & mask_where(|lane| space.resolve(addresses[lane]).0 == wanted)
            }
            _ if space == wanted => step.lanes,
            _ => 0,
        };
        Self {
            shared: lanes_in(Space::Shared),
            global: lanes_in(Space::Global),
            local: lanes_in(Space::Local),
            parameter: lanes_in(Space::Parameter),
        }
    }

    /// Runs an access. A strong one comes after all earlier strong accesses and what led to them.
    #[inline(always)]
    pub fn ordered(
        self,
        step: &mut Step,
        strong: bool,
        access: impl FnOnce(&mut Step) -> Checked,
    ) -> Checked {
        if strong {
            fence(Ordering::SeqCst);
            if self.shared != 0 {
                step.warp.clock.join(&step.block.flags);
            }
        }
        access(step)?;
        if strong {
            fence(Ordering::SeqCst);
            if self.shared != 0 {
                step.warp.release(&mut step.block.flags);
            }
        }
        Ok(())
    }

    /// Counts the wavefronts, and returns the sectors.
    pub fn count(self, step: &mut Step, addresses: &Lanes<u64>, bytes: u32) -> u64 {
        if self.shared != 0 {
            count_wavefronts(&mut step.block.counters, addresses, self.shared, bytes);
        }
        count_sectors(addresses, self.global)
    }

    /// After a strong read the warp may be spinning, so others get to run.
    pub fn poll(self, step: &Step, addresses: &Lanes<u64>) -> Flow {
        Flow::Yield(Wait::Flag { address: addresses[first(step.lanes)], global: self.global != 0 })
    }
}

/// A prefetch never faults, whatever its address.
pub fn prefetch(d: &mut Decoder) -> Decoded {
    space(d);
    d.ignore(&["const", "L1", "L2", "tensormap"]);
    d.address()?;
    ignore_cache_hints(d)?;
    no_effect()
}

/// Cache policies are only ever hints, so their value does not matter.
pub fn create_policy(d: &mut Decoder) -> Decoded {
    d.require(&["fractional"])?;
    d.require(&["b64"])?;
    d.destination()?;
    d.optional_source()?;
    ignore_cache_hints(d)?;
    no_effect()
}
