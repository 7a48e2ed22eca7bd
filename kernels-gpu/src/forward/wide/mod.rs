//! The forward pass on Hopper for heads too wide for one warpgroup, and for chosen keys.
//!
//! 64 rows of 512 columns fill the registers of two warpgroups. So a block has three that compute.
//! The [scorer] turns each block of keys into weights. It sends them to two [adders](adder), which
//! each multiply them by half of V's columns. The [loaders] bring K and V in those same halves.
//!
//! A key may have one more panel than a value, its *extra* columns. In latent attention the halves
//! of V are those of K too: they are loaded once, and the scorer reads them before the adders do. An
//! e4m3 cache arrives in rings of its own, and the adders [widen] it.

mod adder;
mod loaders;
mod scorer;
mod widen;

use core::mem::offset_of;

use crate::abi::{HopperWide, WideForward};
use crate::attention::Work;
use crate::isa::tma::Map;
use crate::isa::{E4m3, Half, Stored, barrier, thread};
use crate::tile::{
    Announcer, Arena, Barrier, Blocks, Cluster, Extent, Mailbox, Parcel, Patch, Ring, SharedTile,
    warp_index,
};
use crate::variants::{Wide, WideStages};

/// A tile configuration, with its sizes as types.
pub trait Config {
    /// The configuration.
    const TILE: Wide;
    /// The type of Q and the output, and of K and V as they are multiplied.
    type Element: Half;
    /// `dim_v`.
    type DimV: Extent;
    /// Half of that.
    type HalfDim: Extent;
    /// The columns of output that one instruction adds to.
    type Piece: Extent;
    /// The columns of a key that are no part of its value.
    type OwnDim: Extent;
    /// The blocks that share a tile.
    const CLUSTER: Cluster = Cluster { blocks: Self::TILE.cluster_blocks };
}

/// The keys of a block, and the rows of a thread block.
type Side = Blocks<4>;
type HalfTile<C, E = <C as Config>::Element> = SharedTile<E, Side, <C as Config>::HalfDim>;
type ExtraTile<E> = SharedTile<E, Side, Blocks<4>>;

/// Where the scorer lets a [waiting](Wide::waiting_adders) adder go on.
fn turn_of_adder(half: u32) -> Barrier {
    Barrier::Turn(half)
}

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and be part of the [`HopperWide`] at `launch_params`. The
/// block must have the resources that the configuration states.
pub unsafe fn run<C: Config>(params: &WideForward, launch_params: u64) {
    const {
        if let Some(rule) = C::TILE.broken_rule() {
            panic!("{}", rule);
        }
    }
    // SAFETY: the caller vouches for the shared memory.
    let shared = Shared::<C>::new(unsafe { Arena::new(C::TILE.resources().shared_bytes) });
    // SAFETY: the caller vouches for the maps.
    let map = |offset: usize| unsafe { Map::at(launch_params + offset as u64) };
    let q_map = map(offset_of!(HopperWide, q_map));
    let k_map = map(offset_of!(HopperWide, k_map));
    let v_map = map(offset_of!(HopperWide, v_map));
    let qv_map = map(offset_of!(HopperWide, qv_map));

    thread::allow_next_kernel();
    match thread::thread_idx_x() {
        0 => shared.init(),
        32 => [q_map, k_map, v_map, qv_map].into_iter().for_each(Map::prefetch),
        _ => {}
    }
    // No warp may use a barrier, in either block, before it has been initialised.
    C::CLUSTER.sync();

    let warp = warp_index();
    if warp < 4 {
        thread::shrink_registers::<{ Wide::LOADER_REGISTERS }>();
        let maps = [q_map, k_map, v_map, qv_map];
        match C::TILE.fp8_cache {
            false => loaders::run(params, &shared, &shared.blocks, maps, warp),
            true => loaders::run(params, &shared, &shared.narrow, maps, warp),
        }
    } else if warp < 8 {
        thread::grow_registers::<{ Wide::SCORER_REGISTERS }>();
        scorer::run(params, shared, warp - 4);
    } else {
        thread::grow_registers::<{ Wide::ADDER_REGISTERS }>();
        adder::run(&params.forward, shared, warp - 8);
    }
    C::CLUSTER.leave();
}

/// The block's shared memory.
struct Shared<C: Config> {
    /// The halves of Q in turn.
    q: Ring<HalfTile<C>>,
    q_extra: Ring<ExtraTile<C::Element>>,
    blocks: KeyRings<C, C::Element>,
    /// Where an e4m3 cache arrives.
    narrow: KeyRings<C, E4m3>,
    v_patches: [Patch; 2],
    /// For each block the weights, and after a tile's last, its epilogue.
    parcels: Ring<Parcel>,
    /// The block's work, in order, and then `None`.
    work: Ring<Mailbox<Work>>,
    /// How the schedulers of a cluster agree on that work.
    announcer: Announcer,
}

impl<C: Config> Shared<C> {
    const WORK_STAGES: u32 = 4;

    fn new(mut tiles: Arena) -> Self {
        let mut messages = tiles.split_off(Wide::CONTROL_BYTES);
        let barriers = &mut messages.split_off(Wide::CONTROL_BYTES / 2);
        Self {
            q: Ring::new(&mut tiles, barriers, C::TILE.q_stages()),
            q_extra: Ring::new(&mut tiles, barriers, C::TILE.has_extra().into()),
            blocks: KeyRings::new(&mut tiles, barriers, C::TILE.stages()),
            narrow: KeyRings::new(&mut tiles, barriers, C::TILE.fp8_stages()),
            v_patches: [Patch::new(barriers), Patch::new(barriers)],
            parcels: Ring::new(&mut tiles, barriers, 1),
            work: Ring::new(&mut messages, barriers, Self::WORK_STAGES),
            announcer: Announcer::new(C::CLUSTER, &mut messages, barriers),
        }
    }

    fn init(&self) {
        self.q.init(4);
        self.q_extra.init(4);
        let (wide, narrow, team) =
            (&self.blocks, &self.narrow, ExtraTile::<C::Element>::WIDENING_WARPS);
        wide.k.init(4);
        wide.extra.init_for_writers(if C::TILE.fp8_cache { team } else { 1 }, 4);
        narrow.extra.init(team);
        for half in 0..2 {
            let writers = if C::TILE.fp8_cache { 4 } else { 1 };
            wide.v[half].init_for_writers(writers, if C::TILE.latent { 8 } else { 4 });
            narrow.v[half].init(4);
            self.v_patches[half].init();
        }
        self.parcels.init_for_writers(4, 8);
        // All but the scheduler read the work.
        self.work.init(15);
        self.announcer.init();
        barrier::fence_async_proxy();
    }
}

/// The rings that blocks of keys and values pass through.
struct KeyRings<C: Config, E> {
    /// The halves of K in turn, unless they are those of V.
    k: Ring<HalfTile<C, E>>,
    extra: Ring<ExtraTile<E>>,
    v: [Ring<HalfTile<C, E>>; 2],
}

impl<C: Config, E: Stored> KeyRings<C, E> {
    fn new(tiles: &mut Arena, barriers: &mut Arena, stages: WideStages) -> Self {
        let extra = Ring::new(tiles, barriers, stages.extra).shared_by(C::CLUSTER);
        let mut halves = |stages| Ring::new(tiles, barriers, stages).shared_by(C::CLUSTER);
        Self { k: halves(stages.k), extra, v: [halves(stages.v[0]), halves(stages.v[1])] }
    }

    /// The ring for the first or the second `half` of V.
    fn values(&self, half: u32) -> Ring<HalfTile<C, E>> {
        self.v[0].or_if(half == 1, self.v[1])
    }
}
