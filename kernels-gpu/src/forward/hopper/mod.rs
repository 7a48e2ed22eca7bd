//! The forward pass on Hopper.
//!
//! One block stays on each SM and works through tile after tile. Three warps of its first
//! warpgroup [load](producer) Q, K and V with the copy engine. Each further warpgroup
//! [computes](consumer) 64 rows of the tile. They meet only in the rings of [`Shared`].

mod consumer;
mod producer;

use core::mem::offset_of;

use crate::abi::{Forward, HopperForward};
use crate::attention::Work;
use crate::isa::tma::Map;
use crate::isa::{Half, barrier, thread};
use crate::tile::{Arena, Blocks, Extent, Mailbox, Patch, Ring, SharedTile, warp_index};
use crate::variants::Hopper;

/// A tile configuration, with its sizes as types.
pub trait Config {
    /// The configuration.
    const TILE: Hopper;
    /// The type of Q, K, V and the output.
    type Element: Half;
    /// `block_n`.
    type Keys: Extent;
    /// `dim_qk`.
    type DimQk: Extent;
    /// `dim_v`.
    type DimV: Extent;
}

type QTile<C> = SharedTile<<C as Config>::Element, Blocks<4>, <C as Config>::DimQk>;
type KTile<C> = SharedTile<<C as Config>::Element, <C as Config>::Keys, <C as Config>::DimQk>;
type VTile<C> = SharedTile<<C as Config>::Element, <C as Config>::Keys, <C as Config>::DimV>;

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and be part of the [`HopperForward`] at `launch_params`.
/// The block must have the resources that the configuration states.
pub unsafe fn run<C: Config>(params: &Forward, launch_params: u64) {
    // SAFETY: the caller vouches for the shared memory.
    let shared = Shared::<C>::new(unsafe { Arena::new(C::TILE.resources().shared_bytes) });
    // SAFETY: the caller vouches for the maps.
    let map = |offset: usize| unsafe { Map::at(launch_params + offset as u64) };
    let q_map = map(offset_of!(HopperForward, q_map));
    let k_map = map(offset_of!(HopperForward, k_map));
    let v_map = map(offset_of!(HopperForward, v_map));

    thread::allow_next_kernel();
    match thread::thread_idx_x() {
        0 => shared.init(),
        32 => [q_map, k_map, v_map].into_iter().for_each(Map::prefetch),
        _ => {}
    }
    // No warp may wait on a barrier before it has been initialised.
    thread::sync_threads();

    // The producers give the consumers the registers that they do not need.
    let warp = warp_index();
    if warp < 4 {
        match C::TILE.consumers() {
            2 => thread::shrink_registers::<24>(),
            3 => thread::shrink_registers::<32>(),
            _ => {}
        }
        match warp {
            0 => producer::schedule_and_load_keys(params, shared, k_map),
            1 => producer::load_values(params, shared, v_map),
            2 => producer::load_queries(params, shared, q_map),
            _ => {}
        }
    } else {
        match C::TILE.consumers() {
            2 => thread::grow_registers::<240>(),
            3 => thread::grow_registers::<160>(),
            _ => {}
        }
        consumer::run(params, shared, warp - 4);
    }
}

/// The block's shared memory.
struct Shared<C: Config> {
    /// One stage for each consumer warpgroup, which uses it as a ring of its own.
    q: Ring<QTile<C>>,
    k: Ring<KTile<C>>,
    v: Ring<VTile<C>>,
    v_patch: Patch,
    /// The block's work, in order, and then `None`.
    work: Ring<WorkBox>,
}

impl<C: Config> Shared<C> {
    /// A consumer holds one tile's work while it starts on the next, and the scheduler is ahead.
    const WORK_STAGES: u32 = 4;

    fn new(mut tiles: Arena) -> Self {
        let mut messages = tiles.split_off(Hopper::CONTROL_BYTES);
        let barriers = &mut messages.split_off(Hopper::CONTROL_BYTES / 2);
        Self {
            q: Ring::new(&mut tiles, barriers, C::TILE.consumers()),
            k: Ring::new(&mut tiles, barriers, C::TILE.stages),
            v: Ring::new(&mut tiles, barriers, C::TILE.stages),
            v_patch: Patch::new(barriers),
            work: Ring::new(&mut messages, barriers, Self::WORK_STAGES),
        }
    }

    fn init(&self) {
        let consumer_warps = 4 * C::TILE.consumers();
        self.q.init(4);
        self.k.init(consumer_warps);
        self.v.init(consumer_warps);
        self.v_patch.init();
        // The loaders of Q and V read the work too.
        self.work.init(consumer_warps + 2);
        barrier::fence_async_proxy();
    }
}

type WorkBox = Mailbox<Work>;
