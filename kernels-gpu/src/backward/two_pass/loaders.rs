//! The three warps that drive TMA in either pass. Each passing operand has its own, so that neither
//! waits behind the other's full ring.

use super::{Config, Group, Operands, Pass};
use crate::abi::Backward;
use crate::backward::rows::Rows;
use crate::isa::Half;
use crate::isa::tma::Map;
use crate::isa::warp::{lane_id, sync_warp};
use crate::tile::{Extent, Patch, Ring, SharedTile};

/// The main loop of `warp`. The first also draws the block's work, and tells the others.
pub(super) fn run<C: Config, W: Pass>(
    params: &Backward,
    mut shared: Operands<C, W>,
    staying: [Map; 2],
    passing: [Map; 2],
    warp: u32,
) {
    if warp == 0 {
        while let Some(work) = W::next(params, &C::TILE) {
            shared.work.acquire().send_work(Some(work));
            pass::<C, _>(params, &work, passing[0], &mut shared.passing.0, &mut shared.patches[0]);
        }
        return shared.work.acquire().send_work(None);
    }
    while let Some((work, message)) = shared.work.next_work() {
        message.release();
        match warp {
            1 => pass::<C, _>(
                params,
                &work,
                passing[1],
                &mut shared.passing.1,
                &mut shared.patches[1],
            ),
            _ => load_staying(&mut shared, work.staying(), staying),
        }
    }
}

/// Loads one operand's tile for each step.
fn pass<C: Config, W: Pass>(
    params: &Backward,
    work: &W,
    map: Map,
    ring: &mut Ring<SharedTile<impl Half, Group, impl Extent>>,
    patch: &mut Patch,
) {
    for nth in work.step_numbers() {
        let rows = work.passing(params, &C::TILE, nth);
        let left = rows.left_in(W::passing_tensor(&params.problem));
        // SAFETY: the stage is ours to fill.
        ring.acquire()
            .fill_rows(left, patch, |tile, done| unsafe { rows.copy(map, 0, tile, done) });
    }
}

/// What follows a sequence may stay in these tiles: it reaches only its own rows of the gradient,
/// which are not stored.
fn load_staying<C: Config, W: Pass>(shared: &mut Operands<C, W>, rows: Rows, maps: [Map; 2]) {
    let (first_map, second_map) = (maps[0].streaming(), maps[1].streaming());
    let of_tile = |nth: u32| Rows { first: rows.first + nth * Group::LEN, ..rows };
    // The buffers come free only just before they are needed again: too late for a trip to memory.
    if lane_id() == 0 {
        for nth in 0..W::STAYING_TILES {
            of_tile(nth).prefetch::<C::DimQk>(first_map);
            of_tile(nth).prefetch::<C::DimV>(second_map);
        }
    }
    sync_warp();
    for nth in 0..W::STAYING_TILES {
        // SAFETY: the stages are ours to fill.
        unsafe {
            shared
                .staying
                .0
                .acquire()
                .fill(|tile, done| of_tile(nth).copy(first_map, 0, tile, done));
            shared
                .staying
                .1
                .acquire()
                .fill(|tile, done| of_tile(nth).copy(second_map, 0, tile, done));
        }
    }
}
