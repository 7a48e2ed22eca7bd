//! The instructions that only clusters need: their barrier, `mapa` and `st.async`.

use super::load_store::Shape;
use super::{action, effect, unsupported};
use crate::decode::{Convergence, Decoded, Decoder};
use crate::fault::{Checked, check_alignment, violation};
use crate::lanes::array_of;
use crate::machine::{Flow, Place, Wait, Write};

/// `barrier.cluster.arrive` and `barrier.cluster.wait`.
pub fn barrier(d: &mut Decoder) -> Decoded {
    d.ignore(&["cluster", "aligned"]);
    d.convergence = Convergence::Live;
    if d.require(&["arrive", "wait"])? == "wait" {
        d.ignore(&["acquire"]);
        return action(|step| {
            let passes = step.peers.barrier.try_pass(step.warp)?;
            Ok(if passes { Flow::Next } else { Flow::Retry(Wait::Cluster) })
        });
    }
    let is_relaxed = d.flag("relaxed");
    d.ignore(&["release"]);
    effect(move |step| {
        step.block.events += 1;
        step.peers.barrier.arrive(step.warp, is_relaxed)
    })
}

/// `mapa`
pub fn map_address(d: &mut Decoder) -> Decoded {
    d.require(&["shared::cluster"])?;
    d.require(&["u32"])?;
    let (target, sources) = (d.destination()?, d.sources()?);
    effect(move |step| {
        let [addresses, ranks] = sources.map(|source| step.warp.registers.words(source.low));
        let mapped = array_of(|lane| step.map(addresses[lane], ranks[lane]));
        let registers = &mut step.warp.registers;
        registers.write(target.low, step.lanes, &mapped, registers.any_undefined(&sources));
        Ok(())
    })
}

/// `st.async`, which is in flight like a bulk load.
pub fn store(d: &mut Decoder) -> Decoded {
    d.ignore(&["async", "weak", "cluster"]);
    d.require(&["shared::cluster"])?;
    d.require(&["mbarrier::complete_tx::bytes"])?;
    let ty = d.ty()?;
    if ty.bits() < 32 {
        return unsupported();
    }
    let shape = Shape::decode(d, ty)?;
    let (address, sources, mbarrier) = (d.address()?, d.source_vector(shape.length)?, d.address()?);
    effect(move |step| {
        if step.peers.blocks() == 1 {
            violation!(InvalidOperand, "st.async needs a cluster of several blocks");
        }
        let (addresses, mbarriers) = (step.addresses(address)?, step.addresses(mbarrier)?);
        let values = step.warp.registers.pack(&sources, shape.element_bytes());
        step.block.events += 1;
        step.for_each_lane(|step, lane| {
            let target = step.place(addresses[lane] as u32, true)?;
            let mbarrier = step.place(mbarriers[lane] as u32, true)?;
            let (address, bytes) = (target.address, shape.bytes());
            check_same_block(target, mbarrier)?;
            check_alignment("the address", address.into(), bytes)?;
            step.deliver(mbarrier, &[Write { address, bytes, value: values[lane] }])
        })
    })
}

/// A copy must signal an mbarrier of the block that it goes to.
pub fn check_same_block(target: Place, mbarrier: Place) -> Checked {
    if target.rank != mbarrier.rank {
        violation!(
            InvalidOperand,
            "the data goes to rank {}, but the mbarrier is in rank {}",
            target.rank,
            mbarrier.rank
        );
    }
    Ok(())
}
