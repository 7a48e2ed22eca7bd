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
    // Each role asks anew where things are, since addresses found up here would keep registers.
    // SAFETY: the caller vouches for the shared memory.
    let lay_out = || unsafe { Layout::<C>::new() };
    // SAFETY: the caller vouches for the maps.
    let maps = unsafe { Maps::fetch(launch_params) };

    if thread::thread_idx_x() == 0 {
        lay_out().init();
        barrier::fence_async_proxy();
    }
    // No warp may wait on a barrier before it has been initialised.
    thread::sync_threads();
    thread::wait_for_earlier_kernels();

    let warp = warp_index();
    if warp < 4 {
        thread::shrink_registers::<40>();
        if warp == 0 {
            let Layout { shared, patch, blocks_of_keys, tiles_of_queries } = lay_out();
            let mut loader = Loader { params, shared, patch };
            loader.run::<KeyWork>(blocks_of_keys, maps.keys, maps.queries);
            loader.run::<QueryWork>(tiles_of_queries, maps.queries, maps.keys);
            // Any earlier, the next kernel would sit on the SMs that a margin leaves free.
            thread::allow_next_kernel();
        }
    } else {
        thread::grow_registers::<232>();
        let mut consumer = Consumer { params, shared: lay_out().shared, group: warp / 4 - 1 };
        consumer.compute_dv_and_dk(lay_out().blocks_of_keys);
        consumer.compute_dq(lay_out().tiles_of_queries);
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

/// All of the block's shared memory.
struct Layout<C: Config> {
    shared: Shared<C>,
    patch: Patch,
    blocks_of_keys: Queue<KeyWork>,
    tiles_of_queries: Queue<QueryWork>,
}

impl<C: Config> Layout<C> {
    /// # Safety
    /// The block must have the memory that the configuration states, and use it for nothing else.
    #[inline(always)]
    unsafe fn new() -> Self {
        // SAFETY: the caller's promise is the same.
        let tiles = &mut unsafe { Arena::new(WideTile(C::TILE).resources().shared_bytes) };
        let control = &mut tiles.split_off(WideTile::CONTROL_BYTES);
        Self {
            shared: Shared {
                staying: Ring::new(tiles, control, 2),
                passing: Ring::new(tiles, control, C::TILE.stages),
                scores: Ring::new(tiles, control, 1),
                statistics: Ring::new(tiles, control, WideTile::STATISTICS_STAGES),
            },
            patch: Patch::new(control),
            blocks_of_keys: queue(control),
            tiles_of_queries: queue(control),
        }
    }

    fn init(&self) {
        let warps = C::TILE.warps;
        self.shared.staying.init(warps);
        self.shared.passing.init(warps);
        self.shared.scores.init_for_writers(warps, warps);
        self.shared.statistics.init(warps);
        self.patch.init();
        self.blocks_of_keys.init(warps);
        self.tiles_of_queries.init(warps);
    }
}
