//! The forward pass on Hopper.
//!
//! One block stays on each SM and works through tile after tile. The warps of its first warpgroup
//! [draw the work, and load](producer) Q, K and V by TMA. Each further warpgroup
//! [computes](consumer) 64 rows of the tile, or with two key groups, half of those rows' keys.
//! They meet in the rings of [`Shared`]. With an e4m3 cache, a last warpgroup [widens](widen) K and V.
//!
//! A [`Cluster`] of two blocks works on one tile of twice the height. Each loads half of K and V for
//! both, which saves the power of half the reads from L2. They take the row groups in turn, so that
//! they see about as many keys under a causal mask.

pub mod blocks;
mod consumer;
pub mod fp8;
pub mod producer;
mod widen;

use core::mem::offset_of;

use crate::abi::{Forward, HopperForward};
use crate::attention::Work;
use crate::isa::tma::Map;
use crate::isa::{F16, Half, Stored, barrier, thread};
use crate::tile::{
    Announcer, Arena, Blocks, Cluster, Extent, Handover, Mailbox, Patch, Ring, SharedTile,
    warp_index,
};
use crate::variants::{Hopper, ROW_GROUP};

/// A tile configuration, with its sizes as types.
pub trait Config {
    /// The configuration.
    const TILE: Hopper;
    /// The type of Q, a 16-bit bias and the output.
    type Given: Half;
    /// The type that is multiplied. It differs only with an e4m3 cache: see [`Multiplied`].
    type Element: Half;
    /// How an e4m3 cache arrives.
    type Narrow: Stored;
    /// `block_n`.
    type Keys: Extent;
    /// `dim_qk`.
    type DimQk: Extent;
    /// `dim_v`.
    type DimV: Extent;
    /// The blocks that share a tile.
    const CLUSTER: Cluster = Cluster { blocks: Self::TILE.cluster_blocks };
}

/// What a kernel multiplies if it is given this type. An e4m3 cache always becomes f16, which takes
/// one instruction where bf16 takes four.
pub trait Multiplied<const FP8_CACHE: bool> {
    /// That type.
    type As: Half;
}

impl<E: Half> Multiplied<false> for E {
    type As = E;
}

impl<E: Half> Multiplied<true> for E {
    type As = F16;
}

type QTile<C, E = <C as Config>::Element> = SharedTile<E, Blocks<4>, <C as Config>::DimQk>;
type KTile<C, E = <C as Config>::Element> =
    SharedTile<E, <C as Config>::Keys, <C as Config>::DimQk>;
type VTile<C, E = <C as Config>::Element> = SharedTile<E, <C as Config>::Keys, <C as Config>::DimV>;

/// The kernel. Its constants are the [registers](Hopper::registers) of a thread in each role.
///
/// # Safety
/// `params` must describe valid memory, and be part of the [`HopperForward`] at `launch_params`.
/// The block must have the resources that the configuration states.
pub unsafe fn run<C: Config, const PRODUCER_REGISTERS: u32, const CONSUMER_REGISTERS: u32>(
    params: &Forward,
    launch_params: u64,
) {
    const {
        let Hopper { block_m, block_n, stages, key_groups, early_keys, .. } = C::TILE;
        if let Some(rule) = C::TILE.broken_rule() {
            panic!("{}", rule);
        }
        assert!(block_m % ROW_GROUP == 0, "each warpgroup has a whole row group");
        assert!(matches!((key_groups, block_m), (1, _) | (2, ROW_GROUP)), "2 groups share 64 rows");
        assert!(stages % key_groups == 0, "each stage belongs to one key group");
        assert!(early_keys % 8 == 0 && early_keys <= block_n, "early keys are whole octets");
    }
    // SAFETY: the caller vouches for the shared memory.
    let shared = Shared::<C>::new(unsafe { Arena::new(C::TILE.resources().shared_bytes) });
    // SAFETY: the caller vouches for the maps.
    let [q_map, k_map, v_map] = unsafe {
        match C::TILE.has_fp8_cache() {
            false => start::<C, C::Element, C::Element>(params, launch_params, || shared.init()),
            true => start::<C, C::Element, C::Narrow>(params, launch_params, || shared.init()),
        }
    };

    // The producers give the consumers the registers that they do not need.
    let warp = warp_index();
    if warp < 4 {
        if C::TILE.warpgroups() > 2 {
            thread::shrink_registers::<PRODUCER_REGISTERS>();
        }
        let Shared { q, k, v, narrow_k, narrow_v, v_patch, work, announcer, .. } = shared;
        match (warp, C::TILE.has_fp8_cache()) {
            (0, false) => {
                producer::schedule::<C, C::Element>(params, work, announcer, [q_map, k_map, v_map])
            }
            (0, true) => {
                producer::schedule::<C, C::Narrow>(params, work, announcer, [q_map, k_map, v_map])
            }
            (1, false) => producer::load_keys::<C, _>(params, work, k, k_map),
            (1, true) => producer::load_keys::<C, _>(params, work, narrow_k, k_map),
            (2, false) => producer::load_values::<C, _>(params, work, (v, v_patch), v_map),
            (2, true) => producer::load_values::<C, _>(params, work, (narrow_v, v_patch), v_map),
            _ => producer::load_queries::<C, _>(params, work, q, q_map.streaming()),
        }
    } else if C::TILE.has_fp8_cache() && warp / 4 > C::TILE.consumers() {
        thread::shrink_registers::<PRODUCER_REGISTERS>();
        widen::run(shared, warp % 4);
    } else {
        if C::TILE.warpgroups() > 2 {
            thread::grow_registers::<CONSUMER_REGISTERS>();
        }
        consumer::run(params, shared, warp - 4);
    }
    C::CLUSTER.leave();
}

/// Has one thread `init` the barriers, and returns the maps of Q, K and V, which hold `Q` and `Kv`.
/// Every thread must call it.
///
/// # Safety
/// `launch_params` must be the address of the kernel's [`HopperForward`].
unsafe fn start<C: Config, Q: Stored, Kv: Stored>(
    Forward { problem, .. }: &Forward,
    launch_params: u64,
    init: impl FnOnce(),
) -> [Map; 3] {
    // SAFETY: the caller vouches for the maps.
    let map = |offset: usize, dim, panel| unsafe {
        Map::of_panels(launch_params + offset as u64, dim, panel)
    };
    let (q_panel, kv_panel) = (QTile::<C, Q>::PANEL_COLUMNS, KTile::<C, Kv>::PANEL_COLUMNS);
    let q_map = map(offset_of!(HopperForward, q_map), problem.dim_qk, q_panel);
    let k_map = map(offset_of!(HopperForward, k_map), problem.dim_qk, kv_panel);
    let v_map = map(offset_of!(HopperForward, v_map), problem.dim_v, kv_panel);

    thread::allow_next_kernel();
    match thread::thread_idx_x() {
        0 => init(),
        32 => [q_map, k_map, v_map].into_iter().for_each(Map::prefetch),
        _ => {}
    }
    // No warp may use a barrier, in either block, before it has been initialised.
    C::CLUSTER.sync();
    [q_map, k_map, v_map]
}

/// The block's shared memory.
struct Shared<C: Config> {
    /// The stages go to the row groups in turn.
    q: Ring<QTile<C>>,
    k: Ring<KTile<C>>,
    v: Ring<VTile<C>>,
    /// Where an e4m3 cache arrives.
    narrow_k: Ring<KTile<C, C::Narrow>>,
    narrow_v: Ring<VTile<C, C::Narrow>>,
    v_patch: Patch,
    /// What the first of two key groups has computed.
    result: Ring<Handover<C::DimV>>,
    /// The block's work, in order, and then `None`.
    work: Ring<WorkBox>,
    /// How the schedulers of a cluster agree on that work.
    announcer: Announcer,
}

impl<C: Config> Shared<C> {
    /// A consumer holds one tile's work while it starts on the next, and the scheduler is ahead.
    const WORK_STAGES: u32 = 4;

    fn new(mut tiles: Arena) -> Self {
        let mut messages = tiles.split_off(Hopper::CONTROL_BYTES);
        let barriers = &mut messages.split_off(Hopper::CONTROL_BYTES / 2);
        Self {
            q: Ring::new(&mut tiles, barriers, C::TILE.row_groups() * C::TILE.q_stages()),
            k: Ring::new(&mut tiles, barriers, C::TILE.stages).shared_by(C::CLUSTER),
            v: Ring::new(&mut tiles, barriers, C::TILE.stages).shared_by(C::CLUSTER),
            narrow_k: Ring::new(&mut tiles, barriers, C::TILE.fp8_stages),
            narrow_v: Ring::new(&mut tiles, barriers, C::TILE.fp8_stages),
            result: Ring::new(&mut tiles, barriers, C::TILE.key_groups - 1),
            v_patch: Patch::new(barriers),
            work: Ring::new(&mut messages, barriers, Self::WORK_STAGES),
            announcer: Announcer::new(C::CLUSTER, &mut messages, barriers),
        }
    }

    fn init(&self) {
        let consumer_warps = 4 * C::TILE.consumers();
        self.q.init(4 * C::TILE.key_groups);
        let (writers, wideners) = match C::TILE.has_fp8_cache() {
            false => (1, 0),
            true => (KTile::<C>::WIDENING_WARPS, 4),
        };
        self.k.init_for_writers(writers, consumer_warps / C::TILE.key_groups);
        self.v.init_for_writers(writers, consumer_warps / C::TILE.key_groups);
        self.narrow_k.init(writers);
        self.narrow_v.init(writers);
        self.result.init_for_writers(4, 4);
        self.v_patch.init();
        // The three loaders read the work too.
        self.work.init(consumer_warps + wideners + 3);
        self.announcer.init();
        barrier::fence_async_proxy();
    }
}

type WorkBox = Mailbox<Work>;
