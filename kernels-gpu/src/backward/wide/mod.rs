//! The backward pass on Hopper for heads wider than 256, in three sweeps over the scores.
//!
//! One gradient of 64 rows takes half the registers of an SM, so each has a [`Sweep`] of its own. A
//! block of keys makes those for dV and dK, and a tile of queries that for dQ. That is eight products
//! in place of five, but nothing is added atomically, and all three have [one main loop](consumer).
//!
//! Two operands *stay* in shared memory for a whole work item. What is left would not hold the two
//! that *pass*, so those come through one ring, a panel of 64 columns at a time.

mod consumer;
mod loader;
mod sweep;

use super::Panel;
use super::rows::Maps;
use crate::abi::Backward;
use crate::attention::{KeyWork, QueryWork, Statistics};
use crate::isa::{Half, barrier, thread};
use crate::tile::{Arena, Blocks, Mailbox, Patch, Ring, SharedTile, WorkItem, warp_index};
use crate::variants::{BackwardTile, WideTile};
use consumer::Consumer;
use loader::Loader;
use sweep::Sweep;

/// A tile configuration.
pub trait Config {
    /// The configuration.
    const TILE: BackwardTile;
    /// The type of the inputs and their gradients.
    type Element: Half;
}

/// The rows of every tile.
type Group = Blocks<4>;
/// The columns of an operand that stays.
type Dim = Blocks<{ WideTile::DIM as usize / 16 }>;
type Tile<C, Columns> = SharedTile<<C as Config>::Element, Group, Columns>;

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and be part of the [`HopperBackward`](crate::abi::HopperBackward)
/// at `launch_params`. The block must have the resources that the configuration states.
pub unsafe fn run<C: Config>(params: &Backward, launch_params: u64) {
    // SAFETY: the caller vouches for the shared memory.
    let mut tiles = unsafe { Arena::new(WideTile(C::TILE).resources().shared_bytes) };
    let mut control = tiles.split_off(WideTile::CONTROL_BYTES);
    let (blocks_of_keys, tiles_of_queries) = (queue(&mut control), queue(&mut control));
    let (shared, patch) = (Shared::<C>::new(&mut tiles, &mut control), Patch::new(&mut control));
    // SAFETY: the caller vouches for the maps.
    let maps = unsafe { Maps::fetch(launch_params) };

    if thread::thread_idx_x() == 0 {
        blocks_of_keys.init(C::TILE.warps);
        tiles_of_queries.init(C::TILE.warps);
        shared.init();
        patch.init();
        barrier::fence_async_proxy();
    }
    // No warp may wait on a barrier before it has been initialised.
    thread::sync_threads();
    thread::wait_for_earlier_kernels();

    let warp = warp_index();
    if warp < 4 {
        thread::shrink_registers::<56>();
        if warp == 0 {
            let mut loader = Loader { params, shared, patch };
            loader.run::<KeyWork>(blocks_of_keys, maps.keys, maps.queries);
            loader.run::<QueryWork>(tiles_of_queries, maps.queries, maps.keys);
            // Any earlier, the next kernel would sit on the SMs that a margin leaves free.
            thread::allow_next_kernel();
        }
    } else {
        thread::grow_registers::<224>();
        let mut consumer = Consumer { params, shared, group: warp / 4 - 1 };
        consumer.compute_dv_and_dk(blocks_of_keys);
        consumer.compute_dq(tiles_of_queries);
    }
}

/// The block's work of one kind, in order, and then `None`.
type Queue<W> = Ring<Mailbox<W>>;

fn queue<W: WorkItem>(control: &mut Arena) -> Queue<W> {
    // The consumers hold their work to its end, by when the next has been drawn.
    const STAGES: u32 = 2;
    Ring::new(&mut control.split_off(STAGES * size_of::<W>() as u32), control, STAGES)
}

/// The block's tiles.
struct Shared<C: Config> {
    /// K and then V, or Q and then dO.
    staying: Ring<Tile<C, Dim>>,
    /// The other two, in the order in which a [`Sweep`] needs them.
    passing: Ring<Tile<C, Panel>>,
    /// `Pᵀ` or `dSᵀ`, of which each warpgroup computes half, and needs all.
    scores: Ring<Tile<C, Group>>,
    statistics: Ring<Statistics<Group>>,
}

impl<C: Config> Shared<C> {
    fn new(tiles: &mut Arena, control: &mut Arena) -> Self {
        Self {
            staying: Ring::new(tiles, control, 2),
            passing: Ring::new(tiles, control, C::TILE.stages),
            scores: Ring::new(tiles, control, 1),
            statistics: Ring::new(tiles, control, WideTile::STATISTICS_STAGES),
        }
    }

    fn init(&self) {
        self.staying.init(C::TILE.warps);
        self.passing.init(C::TILE.warps);
        self.scores.init_for_writers(C::TILE.warps, C::TILE.warps);
        self.statistics.init(C::TILE.warps);
    }
}
