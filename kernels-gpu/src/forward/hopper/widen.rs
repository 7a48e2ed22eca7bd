//! The warpgroup that widens an e4m3 cache. It stands between the loaders' rings and the consumers',
//! who thus multiply the same 16-bit tiles as ever. K and V have two warps each.

use super::{Config, KTile, Shared, WorkBox, producer};
use crate::tile::{Extent, Ring, SharedTile};

/// The main loop of its `warp`, counted from 0.
pub fn run<C: Config>(shared: Shared<C>, warp: u32) {
    let team = KTile::<C>::WIDENING_WARPS;
    match warp / team {
        0 => widen_blocks::<C, _>(shared.work, shared.narrow_k, shared.k, warp % team),
        _ => widen_blocks::<C, _>(shared.work, shared.narrow_v, shared.v, warp % team),
    }
}

fn widen_blocks<C: Config, D: Extent>(
    messages: Ring<WorkBox>,
    mut from: Ring<SharedTile<C::Narrow, C::Keys, D>>,
    mut to: Ring<SharedTile<C::Element, C::Keys, D>>,
    nth: u32,
) {
    producer::for_each_work(messages, |work| {
        for _ in work.key_blocks(C::Keys::LEN).in_rounds_of(C::TILE.key_groups) {
            let (narrow, wide) = (from.receive(), to.acquire());
            // SAFETY: the one stage is filled, and the other is the team's to fill.
            unsafe { wide.widen_from(*narrow, nth) };
            // Its fence also shows the stores to the tensor cores.
            narrow.release_after_loads();
            wide.publish();
        }
    });
}
