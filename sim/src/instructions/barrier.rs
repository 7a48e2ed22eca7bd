//! Named barriers, fences, and the other instructions that order warps.

use std::sync::atomic::{self, Ordering};

use super::{ORDERINGS, SCOPES, action, effect, no_effect, space};
use crate::decode::{Convergence, Decoded, Decoder};
use crate::fault::violation;
use crate::machine::{Block, Flow, Space, Wait};
use crate::parse::Bounds;

const REGISTERS_PER_MULTIPROCESSOR: u32 = 65_536;

/// `bar.sync` and `bar.arrive`.
pub fn named(d: &mut Decoder) -> Decoded {
    d.ignore(&["cta", "aligned"]);
    d.convergence = Convergence::Live;
    let waits = d.require(&["sync", "arrive"])? == "sync";
    let (id, threads) = (d.source()?, d.optional_source()?);
    action(move |step| {
        let id = step.uniform(id, "the barrier's number")? as usize;
        let threads =
            threads.map(|threads| step.uniform(threads, "the thread count")).transpose()?;
        let Block { barriers, live_warps, exited, events, .. } = step.block;
        let Some(barrier) = barriers.get_mut(id) else {
            violation!(InvalidOperand, "there is no barrier {id}");
        };
        let openings = barrier.gate.openings;
        barrier.arrive(step.warp.index, threads.map(|threads| threads as u32))?;
        step.warp.release(&mut barrier.gathered);
        barrier.try_open(*live_warps, exited);
        *events += 1;
        Ok(if waits { Flow::Yield(Wait::Barrier { id, openings }) } else { Flow::Next })
    })
}

pub fn fence(d: &mut Decoder) -> Decoded {
    if d.flag("proxy") {
        d.require(&["async"])?;
        if space(d) == Space::Global {
            return no_effect();
        }
        return effect(|step| {
            step.warp.fence_proxy();
            Ok(())
        });
    }
    d.ignore(ORDERINGS);
    d.ignore(SCOPES);
    if d.flag("mbarrier_init") {
        return effect(|step| {
            step.warp.fence_inits();
            Ok(())
        });
    }
    d.ignore(&["sc", "gl"]);
    effect(|_| {
        atomic::fence(Ordering::SeqCst);
        Ok(())
    })
}

/// `setmaxnreg`. A warp that asks for more registers waits until others have freed them.
pub fn set_register_limit(d: &mut Decoder) -> Decoded {
    d.ignore(&["sync", "aligned", "u32"]);
    d.convergence = Convergence::Whole;
    let (raises, limit) = (d.require(&["inc", "dec"])? == "inc", d.immediate()? as u32);
    if !(24..=256).contains(&limit) || !limit.is_multiple_of(8) {
        return Err(format!("{limit} is not a multiple of 8 between 24 and 256"));
    }
    action(move |step| {
        let at_launch = || registers_at_launch(step.block.grid.program.bounds);
        let Some(held) = step.warp.register_limit.or_else(at_launch) else {
            violation!(
                InvalidOperand,
                "setmaxnreg needs a kernel with .maxnreg, .maxntid or .reqntid"
            );
        };
        if limit != held && raises != (limit > held) {
            violation!(
                InvalidOperand,
                "the warp has {held} registers, so {limit} is a step the wrong way"
            );
        }
        let Some(spare) = (step.block.spare_registers + held).checked_sub(limit) else {
            return Ok(Flow::Retry(Wait::Registers));
        };
        (step.block.spare_registers, step.warp.register_limit) = (spare, Some(limit));
        step.block.events += 1;
        Ok(Flow::Next)
    })
}

/// A kernel that uses `setmaxnreg` starts with as many registers as its bounds allow.
fn registers_at_launch(bounds: Bounds) -> Option<u32> {
    let required = bounds.required_block.map(|block| block.iter().product());
    let fitting = required.or(bounds.max_threads).map(|threads: u32| {
        REGISTERS_PER_MULTIPROCESSOR / threads.saturating_mul(bounds.min_blocks.unwrap_or(1)).max(1)
    });
    Some(fitting.into_iter().chain(bounds.max_registers).min()?.min(256) / 8 * 8)
}

/// `griddepcontrol`. Launches never overlap here.
pub fn grid_dependency(d: &mut Decoder) -> Decoded {
    d.require(&["wait", "launch_dependents"])?;
    no_effect()
}

/// `nanosleep`, which may sleep for no time at all.
pub fn sleep(d: &mut Decoder) -> Decoded {
    d.require(&["u32"])?;
    d.source()?;
    no_effect()
}
