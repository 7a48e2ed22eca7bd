//! `cp.async`: each lane copies a few bytes from global to shared memory.

use super::{effect, ignore_cache_hints};
use crate::decode::{Decoded, Decoder};
use crate::fault::{check_alignment, violation};
use crate::lanes::{WARP_SIZE, array_of, contains, mask_where};
use crate::machine::{Access, Value, count_sectors, count_wavefronts};

pub fn copy(d: &mut Decoder) -> Decoded {
    for choices in [&["async"][..], &["ca", "cg"], &["shared", "shared::cta"], &["global"]] {
        d.require(choices)?;
    }
    let (target, source, bytes) = (d.address()?, d.address()?, d.immediate()? as u32);
    if ![4, 8, 16].contains(&bytes) {
        return Err(format!("it cannot copy {bytes} bytes"));
    }
    let is_limited = d.operands_left() > usize::from(d.has("L2::cache_hint"));
    let skip = (is_limited && d.is_predicate()).then(|| d.predicate()).transpose()?;
    let size = (is_limited && skip.is_none()).then(|| d.source()).transpose()?;
    ignore_cache_hints(d)?;
    effect(move |step| {
        let (targets, sources) = (step.addresses(target)?, step.addresses(source)?);
        let mut sizes = size.map_or(Ok([bytes; WARP_SIZE]), |size| step.control(size))?;
        if let Some(skip) = skip {
            step.check_defined(step.warp.registers.undefined(skip.slot), "the condition")?;
            let skipped = step.warp.registers.holds(skip);
            sizes = array_of(|lane| if contains(skipped, lane) { 0 } else { bytes });
        }
        let stamp = step.warp.copies.issue(step.line);
        step.for_each_lane(|step, lane| {
            check_alignment("the shared address", targets[lane], bytes)?;
            let bits = match sizes[lane] {
                0 => 0,
                size if size > bytes => {
                    violation!(InvalidOperand, "{size} bytes do not fit a copy of {bytes}")
                }
                size => {
                    check_alignment("the global address", sources[lane], bytes)?;
                    step.block.grid.memory.load(sources[lane], size)?
                }
            };
            let access = Access { stamp, clock: &step.warp.clock };
            step.block.shared.write(targets[lane] as u32, bytes, Value::defined(bits), &access)
        })?;
        let counters = &mut step.block.counters;
        counters.sectors_read +=
            count_sectors(&sources, step.lanes & mask_where(|lane| sizes[lane] > 0));
        count_wavefronts(counters, &targets, step.lanes, bytes);
        Ok(())
    })
}

/// `commit_group`, `wait_group`, and `wait_all`, which is both.
pub fn group(d: &mut Decoder) -> Decoded {
    d.require(&["async"])?;
    let (commits, pending) = match d.require(&["commit_group", "wait_group", "wait_all"])? {
        "commit_group" => (true, None),
        "wait_group" => (false, Some(d.immediate()? as usize)),
        _ => (true, Some(0)),
    };
    effect(move |step| {
        if commits {
            step.warp.copies.commit();
        }
        if let Some(pending) = pending {
            step.warp.copies.wait(pending, &mut step.warp.clock);
        }
        Ok(())
    })
}
