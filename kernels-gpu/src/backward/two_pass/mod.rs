//! The backward pass on Hopper for heads wider than 128, in two passes over the scores.
//!
//! Registers then hold dK and dV for only 64 keys, and each such block would add to all of dQ: as
//! much traffic as L2 can take. So the first pass computes [dK and dV](keys) alone, and the second
//! computes the scores again, for [dQ](queries). That makes seven products out of five, but none
//! waits for memory, nothing is added atomically, and there are no sums to clear or to round.
//!
//! The passes mirror each other. Two operands *stay* in shared memory for a whole work item, and two
//! *pass* in tiles of 64 rows. One block is resident on each SM, and does its share of both passes.

mod keys;
mod loaders;
mod queries;
mod staying;

use super::rows::Maps;
use super::walk::Walk;
use crate::abi::Backward;
use crate::attention::{KeyWork, QueryWork};
use crate::isa::{Half, barrier, thread};
use crate::tile::{Arena, Blocks, Extent, Mailbox, Patch, Ring, SharedTile, warp_index};
use crate::variants::{BackwardTile, TwoPassTile};

/// A tile configuration, with its sizes as types.
pub trait Config {
    /// The configuration.
    const TILE: BackwardTile;
    /// The type of the inputs and their gradients.
    type Element: Half;
    /// `dim_qk`.
    type DimQk: Extent;
    /// `dim_v`.
    type DimV: Extent;
}

/// The rows of every tile.
type Group = Blocks<4>;

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and be part of the [`HopperBackward`](crate::abi::HopperBackward)
/// at `launch_params`. The block must have the resources that the configuration states.
pub unsafe fn run<C: Config>(params: &Backward, launch_params: u64) {
    let bytes = TwoPassTile(C::TILE).resources().shared_bytes;
    // SAFETY: the caller vouches for the shared memory. Each pass has control bytes of its own, and
    // a barrier lies between their uses of the rest.
    let (mut first_arena, mut second_arena) = unsafe { (Arena::new(bytes), Arena::new(bytes)) };
    let first_control = first_arena.split_off(TwoPassTile::CONTROL_BYTES);
    let second_control = first_arena.split_off(TwoPassTile::CONTROL_BYTES);
    second_arena.split_off(2 * TwoPassTile::CONTROL_BYTES);
    let first = keys::Shared::<C>::new(first_arena, first_control);
    let second = queries::lay_out::<C>(second_arena, second_control);
    // SAFETY: the caller vouches for the maps.
    let maps = unsafe { Maps::fetch(launch_params) };

    if thread::thread_idx_x() == 0 {
        first.init();
        second.init(2);
        barrier::fence_async_proxy();
    }
    // No warp may wait on a barrier before it has been initialised.
    thread::sync_threads();
    thread::wait_for_earlier_kernels();

    let warp = warp_index();
    if warp < 4 {
        thread::shrink_registers::<40>();
        match warp {
            3 => keys::load_statistics(params, first),
            _ => loaders::run(params, first.operands, maps.keys, maps.queries, warp),
        }
        thread::sync_threads();
        if warp < 3 {
            loaders::run(params, second, maps.queries, maps.keys, warp);
            // Any earlier, the next kernel would sit on the SMs that a margin leaves free.
            thread::allow_next_kernel();
        }
    } else {
        thread::grow_registers::<232>();
        match warp / 4 {
            1 => keys::compute_dv(params, first),
            _ => keys::compute_dk(params, first),
        }
        thread::sync_threads();
        queries::compute_dq(params, second, warp - 4);
    }
}

/// The work of one of the passes.
trait Pass: Walk {
    /// The tiles of each operand that stay.
    const STAYING_TILES: u32;

    /// The next work that no block has taken, until there is none. The whole warp must call it.
    fn next(params: &Backward, tile: &BackwardTile) -> Option<Self>;
}

/// The shared memory that both passes have. Each pair is Q and dO, or K and V.
struct Operands<C: Config, W> {
    staying: Pair<C>,
    passing: Pair<C>,
    patches: [Patch; 2],
    /// The block's work, in order, and then `None`.
    work: Ring<Mailbox<W>>,
}

type Pair<C> = (Ring<Tile<C, <C as Config>::DimQk>>, Ring<Tile<C, <C as Config>::DimV>>);
type Tile<C, Dim> = SharedTile<<C as Config>::Element, Group, Dim>;

impl<C: Config, W: Pass> Operands<C, W> {
    /// The consumers may hold their work to its end, by when the next has been drawn.
    const WORK_STAGES: u32 = 2;

    /// `stages` are those of the second operand that passes.
    fn new(tiles: &mut Arena, control: &mut Arena, stages: u32) -> Self {
        let mut messages = control.split_off(Self::WORK_STAGES * size_of::<W>() as u32);
        Self {
            staying: (
                Ring::new(tiles, control, W::STAYING_TILES),
                Ring::new(tiles, control, W::STAYING_TILES),
            ),
            passing: (Ring::new(tiles, control, C::TILE.stages), Ring::new(tiles, control, stages)),
            patches: [Patch::new(control), Patch::new(control)],
            work: Ring::new(&mut messages, control, Self::WORK_STAGES),
        }
    }

    /// `loaders` is the number of them that read the work.
    fn init(&self, loaders: u32) {
        self.staying.0.init(4);
        self.staying.1.init(4);
        self.passing.0.init(C::TILE.warps);
        self.passing.1.init(C::TILE.warps);
        self.patches[0].init();
        self.patches[1].init();
        self.work.init(C::TILE.warps + loaders);
    }
}

type KeyOperands<C> = Operands<C, KeyWork>;
type QueryOperands<C> = Operands<C, QueryWork>;
