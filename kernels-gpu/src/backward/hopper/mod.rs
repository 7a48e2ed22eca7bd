//! The backward pass on Hopper.
//!
//! One block stays on each SM and works through one block of keys after another. Two warps of its
//! first warpgroup [load](producer) with the copy engine, and two more warpgroups
//! [compute](consumer). They meet only in the rings of [`Shared`].

mod consumer;
mod producer;

use core::mem::offset_of;

use super::{Config, DsTile, KeyBlock, QueryPart};
use crate::abi::{Backward, HopperBackward};
use crate::attention::{KeyWork, Step};
use crate::isa::tma::Map;
use crate::isa::warp::lane_id;
use crate::isa::{barrier, shared, thread};
use crate::tile::{Arena, Buffer, Empty, Full, Mailbox, Outbox, Patch, Ring, warp_index};
use crate::variants::BackwardTile;

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and be part of the [`HopperBackward`] at `launch_params`.
/// The block must have the resources that the configuration states.
pub unsafe fn run<C: Config>(params: &Backward, launch_params: u64) {
    const { assert!(C::TILE.warps == 8, "two warpgroups compute") };
    // SAFETY: the caller vouches for the shared memory.
    let shared = Shared::<C>::new(unsafe { Arena::new(C::TILE.hopper_resources().shared_bytes) });
    // SAFETY: the caller vouches for the maps.
    let map = |offset: usize| unsafe { Map::at(launch_params + offset as u64) };
    let query_maps =
        [map(offset_of!(HopperBackward, q_map)), map(offset_of!(HopperBackward, dout_map))];
    let key_maps = [map(offset_of!(HopperBackward, k_map)), map(offset_of!(HopperBackward, v_map))];

    thread::allow_next_kernel();
    match thread::thread_idx_x() {
        0 => shared.init(),
        32 => query_maps.into_iter().for_each(Map::prefetch),
        64 => key_maps.into_iter().for_each(Map::prefetch),
        _ => {}
    }
    // No warp may wait on a barrier before it has been initialised.
    thread::sync_threads();
    thread::wait_for_earlier_kernels();

    let warp = warp_index();
    if warp < 4 {
        thread::shrink_registers::<40>();
        match warp {
            0 => producer::schedule_and_load_queries(params, shared, query_maps),
            1 => producer::load_keys(params, shared, key_maps),
            _ => {}
        }
    } else {
        thread::grow_registers::<232>();
        consumer::run(params, shared, warp);
    }
}

/// The block's shared memory.
struct Shared<C: Config> {
    keys: Ring<KeyBlock<C>>,
    queries: Ring<QueryPart<C>>,
    key_patch: Patch,
    query_patch: Patch,
    /// The consumers both fill it and read it.
    ds: Ring<DsTile<C>>,
    /// Where the first consumer warp's outbox for dQ is, if there is room for outboxes.
    outboxes: Option<u32>,
    /// The block's work, in order, and then `None`.
    work: Ring<Mailbox<KeyWork>>,
}

impl<C: Config> Shared<C> {
    /// The consumers hold their work to its end, by when the next has been drawn.
    const WORK_STAGES: u32 = 2;

    fn new(mut tiles: Arena) -> Self {
        let mut messages = tiles.split_off(BackwardTile::CONTROL_BYTES);
        let barriers = &mut messages.split_off(BackwardTile::CONTROL_BYTES / 2);
        let outbox_bytes = C::TILE.warps * Outbox::<C::DqColumns>::BYTES;
        Self {
            keys: Ring::new(&mut tiles, barriers, 1 + (C::TILE.flags >> 3 & 1)),
            queries: Ring::new(&mut tiles, barriers, C::TILE.stages),
            key_patch: Patch::new(barriers),
            query_patch: Patch::new(barriers),
            ds: Ring::new(&mut tiles, barriers, C::TILE.ds_stages()),
            outboxes: C::TILE.has_outboxes().then(|| tiles.reserve(outbox_bytes, 128)),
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
        // The loader of the keys reads the work too.
        self.work.init(warps + 1);
        barrier::fence_async_proxy();
    }

    fn outbox(&self, warp: u32) -> Option<Outbox<C::DqColumns>> {
        // SAFETY: `new` reserved one for each consumer warp.
        self.outboxes
            .map(|first| unsafe { Outbox::at(first + warp * Outbox::<C::DqColumns>::BYTES) })
    }
}

/// The loader tells the consumers which step each part belongs to, which saves them the registers
/// to work that out.
impl<C: Config> Empty<QueryPart<C>> {
    fn note_step(&self, Step { first_query, head, strip, turn }: Step) {
        if lane_id() == 0 {
            // SAFETY: the stage is ours to fill, and has these bytes to spare.
            unsafe { shared::store(self.note, [first_query, head, strip, turn]) }
        }
    }
}

impl<C: Config> Full<QueryPart<C>> {
    fn step(&self) -> Step {
        // SAFETY: the stage has been filled, and stays so until it is released.
        let [first_query, head, strip, turn] = unsafe { shared::load(self.note) };
        Step { first_query, head, strip, turn }
    }
}
