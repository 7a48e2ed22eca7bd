//! The forward pass for small decodes on Hopper, whose time is the way from the launch to the result.
//!
//! A tile has 16 rows. Each warp takes blocks of its keys in turn, and [loads](loader) them for
//! itself, so all loads start at once and no warp waits for another. The warps' results are then
//! [joined](join) through shared memory, across a cluster too, so only a long cache needs splits.

mod join;
mod loader;

use crate::abi::Forward;
use crate::attention::{DecodeAttention, DecodeWork};
use crate::isa::loops::opaque;
use crate::isa::warp::warp_vote_any;
use crate::isa::{Half, thread};
use crate::tile::{
    Accumulator, Arena, Blocks, Buffer, Extent, SharedStrip, SharedTile, add_product,
    add_product_transposed, warp_index,
};
use crate::variants::Lean;
use join::{Inbox, Sheet};
use loader::Loader;

/// A tile configuration, with its sizes as types.
pub trait Config: Copy {
    /// The configuration.
    const TILE: Lean;
    /// The type of Q, K, V and the output.
    type Element: Half;
    /// `block_n`.
    type Keys: Extent;
    /// `dim`.
    type Dim: Extent;
}

type QTile<C> = SharedTile<<C as Config>::Element, Blocks<1>, <C as Config>::Dim>;
type KvTile<C> = SharedTile<<C as Config>::Element, <C as Config>::Keys, <C as Config>::Dim>;

/// The kernel. Its constants are the configuration's `warps` and `cluster_blocks`.
///
/// # Safety
/// `params` must describe valid memory. The grid must have one cluster for each of the schedule's
/// items, with the resources that the configuration states.
pub unsafe fn run<C: Config, const WARPS: usize, const BLOCKS: usize>(params: &Forward) {
    // SAFETY: the caller vouches for the shared memory.
    let mut arena = unsafe { Arena::new(C::TILE.resources().shared_bytes) };
    let q: QTile<C> = arena.take();
    let rooms = arena.reserve(C::TILE.warps * C::TILE.warp_bytes(), KvTile::<C>::ALIGN);
    let room_of = |warp: u32| rooms + warp * C::TILE.warp_bytes();
    let warp = warp_index();

    let number = thread::block_idx_x() / BLOCKS as u32;
    let work = DecodeWork::numbered(params, number, C::Keys::LEN);
    let Some(Turn { own, blocks }) = Turn::of::<C>(params, &work, number, warp) else { return };
    let first_key = work.key_begin + own * C::Keys::LEN;
    let rows = params.schedule.heads_per_tile.get();

    // SAFETY: the room is this warp's alone.
    let mut loader = unsafe { Loader::<C>::new(&params.problem, &work, room_of(warp)) };
    thread::wait_for_earlier_kernels();
    let mut block = loader.locate(first_key);
    // SAFETY: the tile is fresh.
    unsafe { loader.start_first(&block, q, rows) };
    let inbox = (blocks > 1).then(|| Inbox::open(&mut arena, rows));
    let mut attention = DecodeAttention::new(params, C::TILE.scores, &work);
    attention.prepare::<C::Element>(first_key);
    let (queries, mut out) = ([SharedStrip { tile: q, first_row: 0 }], [Accumulator::zero()]);
    loader.wait_for_queries();

    while block.first_key < work.key_end {
        let next = loader.locate(block.first_key + blocks * C::TILE.keys_per_round());
        let mut scores = [Accumulator::zero()];
        loader.use_keys(&next, |k| add_product_transposed(&mut scores, &queries, k));
        let shrink = attention.weigh(&mut scores[0], block.first_key);
        let has_output = block.first_key != opaque(first_key);
        if warp_vote_any(has_output & (shrink[0] * shrink[1] != 1.0)) {
            out[0].scale_rows(shrink);
        }
        let weights = [scores[0].to_operand()];
        loader.use_values(&next, |v| add_product(&mut out, &weights, v));
        block = next;
        attention.prepare::<C::Element>(opaque(block.first_key));
    }

    // Any earlier, the next kernel's blocks would crowd onto the SMs that this grid leaves free.
    thread::allow_next_kernel();
    // SAFETY: each warp has finished with its K and V, and writes only its own room.
    let sheet_of = |warp| unsafe { Sheet::<C>::at(room_of(warp)) };
    let [out] = out;
    sheet_of(warp).fill(out, attention.finish(), rows);
    thread::sync_threads();
    join::finish::<C, WARPS, BLOCKS>(params, &work, sheet_of, inbox);
}

/// A warp's place among those that take blocks of keys in turn.
struct Turn {
    own: u32,
    /// The thread blocks that they are in: one, or the whole cluster.
    blocks: u32,
}

impl Turn {
    /// If there are few keys, one thread block takes them all, and the others have no turn.
    fn of<C: Config>(params: &Forward, work: &DecodeWork, item: u32, warp: u32) -> Option<Self> {
        let blocks = C::TILE.cluster_blocks;
        let rank = thread::block_idx_x() % blocks;
        if work.key_end - work.key_begin > params.schedule.most_keys_alone {
            return Some(Self { own: warp * blocks + rank, blocks });
        }
        // Clusters lie on the SMs alike, so they keep blocks of different ranks.
        (rank == item % blocks).then_some(Self { own: warp, blocks: 1 })
    }
}
