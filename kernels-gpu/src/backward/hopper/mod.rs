//! The backward pass on Hopper.
//!
//! One block stays on each SM and works through one block of keys after another. Its first warpgroup
//! [loads and sends](producer) with the copy engine, and two more warpgroups
//! [compute](consumer). They meet only in the rings of [`Shared`].

mod consumer;
mod producer;

use super::rows::Maps;
use super::{Config, DsTile, KeyBlock, Panel, QueryPart};
use crate::abi::Backward;
use crate::attention::KeyWork;
use crate::isa::{barrier, thread};
use crate::tile::{Arena, Mailbox, Outbox, Patch, Ring, warp_index};
use crate::variants::{HopperTile, Scores};

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and be part of the [`HopperBackward`](crate::abi::HopperBackward)
/// at `launch_params`.
/// The block must have the resources that the configuration states.
pub unsafe fn run<C: Config>(params: &Backward, launch_params: u64) {
    const { assert!(C::TILE.warps == 8, "two warpgroups compute") };
    // SAFETY: the caller vouches for the shared memory.
    let shared =
        Shared::<C>::new(unsafe { Arena::new(HopperTile(C::TILE).resources().shared_bytes) });
    // SAFETY: the caller vouches for the maps.
    let maps = unsafe {
        match const { has_gaps::<C>() } {
            true => {
                Maps::fetch_with_gaps(launch_params, [params.problem.dim_qk, params.problem.dim_v])
            }
            false => Maps::fetch(launch_params),
        }
    };

    if thread::thread_idx_x() == 0 {
        shared.init();
    }
    // No warp may wait on a barrier before it has been initialised.
    thread::sync_threads();
    thread::wait_for_earlier_kernels();
    if C::TILE.listed {
        // An earlier call may have left its own lists, at the same addresses, in L1.
        thread::device_fence();
    }

    let warp = warp_index();
    if warp < 4 {
        thread::shrink_registers::<40>();
        match warp {
            0 => {
                producer::schedule_and_load_queries(params, shared, maps.queries);
                // Any earlier, the next kernel would sit on the SMs that a margin leaves free.
                thread::allow_next_kernel();
            }
            1 => producer::load_keys(params, shared, maps.keys),
            _ if HopperTile(C::TILE).outboxes() > 0 => producer::send_dq(params, shared, warp - 2),
            _ => {}
        }
    } else {
        thread::grow_registers::<232>();
        consumer::run(params, shared, warp / 4 % 2);
    }
}

/// Whether copies leave a [gap](crate::abi::PanelMaps). Only the plain kernels up to dim 128 have
/// the registers for that; the others copy whole panels.
const fn has_gaps<C: Config>() -> bool {
    matches!(C::TILE.scores, Scores::Plain) && !C::TILE.listed && C::TILE.dim_qk <= 128
}

/// The block's shared memory.
struct Shared<C: Config> {
    keys: Ring<KeyBlock<C>>,
    queries: Ring<QueryPart<C>>,
    key_patch: Patch,
    query_patch: Patch,
    /// The consumers both fill it and read it.
    ds: Ring<DsTile<C>>,
    /// One stage for each consumer warpgroup, which uses it as a ring of its own; or none at all.
    dq: Ring<Outbox<Panel>>,
    /// The block's work, in order, and then `None`.
    work: Ring<Mailbox<KeyWork>>,
}

impl<C: Config> Shared<C> {
    /// The consumers hold their work to its end, by when the next has been drawn.
    const WORK_STAGES: u32 = 2;

    fn new(mut tiles: Arena) -> Self {
        let mut messages = tiles.split_off(HopperTile::CONTROL_BYTES);
        let barriers = &mut messages.split_off(HopperTile::CONTROL_BYTES / 2);
        Self {
            keys: Ring::new(&mut tiles, barriers, 1),
            queries: Ring::new(&mut tiles, barriers, C::TILE.stages),
            key_patch: Patch::new(barriers),
            query_patch: Patch::new(barriers),
            ds: Ring::new(&mut tiles, barriers, HopperTile::DS_STAGES),
            dq: Ring::new(&mut tiles, barriers, HopperTile(C::TILE).outboxes()),
            work: Ring::new(&mut messages, barriers, Self::WORK_STAGES),
        }
    }

    fn init(&self) {
        let warps = C::TILE.warps;
        self.keys.init(warps);
        self.queries.init(warps);
        self.key_patch.init();
        self.query_patch.init();
        self.ds.init_for_writers(warps, warps);
        self.dq.init_for_writers(4, 1);
        // The loader of the keys reads the work too, as does the sender of each outbox.
        self.work.init(warps + 1 + HopperTile(C::TILE).outboxes());
        barrier::fence_async_proxy();
    }
}
