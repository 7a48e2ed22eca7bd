//! The forward pass on Hopper's FP8 tensor cores, for Q, K and V of e4m3.
//!
//! The first warpgroup draws the work and [loads](super::producer), as for 16 bits. FP8 products
//! cannot transpose an operand, so a second warpgroup [transposes](transpose_values) each block of
//! V. Each further one [computes](consumer) 64 rows of the tile.

mod consumer;

use super::{KTile, QTile, VTile, WorkBox, producer, start};
use crate::abi::Forward;
use crate::isa::{E4m3, barrier, thread};
use crate::tile::{Announcer, Arena, Extent, Patch, Ring, SharedTile, warp_index};
use crate::variants::{Hopper, HopperFp8};

/// A tile configuration. The one that it extends is that of its [loaders](HopperFp8::loaders), with
/// the type of the output.
pub trait Config: super::Config {
    /// The configuration.
    const FP8: HopperFp8;
    /// `part_v`.
    type Part: Extent;
}

/// A block of V, with a row for each of its columns.
type TransposedTile<C> = SharedTile<E4m3, <C as super::Config>::DimV, <C as super::Config>::Keys>;

/// The kernel. Its constants are the [registers](HopperFp8::registers) of a thread in each role.
///
/// # Safety
/// As for [`hopper::run`](super::run).
pub unsafe fn run<C: Config, const PRODUCER_REGISTERS: u32, const CONSUMER_REGISTERS: u32>(
    params: &Forward,
    launch_params: u64,
) {
    const {
        if let Some(rule) = C::FP8.broken_rule() {
            panic!("{}", rule);
        }
    }
    // SAFETY: the caller vouches for the shared memory.
    let shared = Shared::<C>::new(unsafe { Arena::new(C::FP8.resources().shared_bytes) });
    // SAFETY: the caller vouches for the maps.
    let [q_map, k_map, v_map] =
        unsafe { start::<C, E4m3, E4m3>(params, launch_params, || shared.init()) };
    let warp = warp_index();
    if warp < 8 {
        thread::shrink_registers::<PRODUCER_REGISTERS>();
        let Shared { q, k, v, v_patch, work, announcer, .. } = shared;
        match warp {
            0 => producer::schedule::<C, E4m3>(params, work, announcer, [q_map, k_map, v_map]),
            1 => producer::load_keys::<C, _>(params, work, k, k_map),
            2 => producer::load_values::<C, _>(params, work, (v, v_patch), v_map),
            3 => producer::load_queries::<C, _>(params, work, q, q_map.streaming()),
            _ => transpose_values(shared, warp % 4),
        }
    } else {
        thread::grow_registers::<CONSUMER_REGISTERS>();
        consumer::run(params, shared, warp - 8);
    }
}

/// The main loop of the `nth` warp that transposes V.
fn transpose_values<C: Config>(mut shared: Shared<C>, nth: u32) {
    while let Some((work, message)) = shared.work.next_work() {
        message.release();
        // One count takes fewer registers than a range of keys.
        for _ in (0..(work.key_end - work.key_begin).div_ceil(C::Keys::LEN).max(1)).rev() {
            let values = shared.v.receive();
            shared.transposed.acquire().transpose(&values, nth);
            values.release();
        }
    }
}

/// The block's shared memory.
struct Shared<C: Config> {
    /// The stages go to the row groups in turn.
    q: Ring<QTile<C, E4m3>>,
    k: Ring<KTile<C, E4m3>>,
    v: Ring<VTile<C, E4m3>>,
    v_patch: Patch,
    transposed: Ring<TransposedTile<C>>,
    /// The block's work, in order, and then `None`.
    work: Ring<WorkBox>,
    announcer: Announcer,
}

impl<C: Config> Shared<C> {
    fn new(mut tiles: Arena) -> Self {
        let mut messages = tiles.split_off(Hopper::CONTROL_BYTES);
        let barriers = &mut messages.split_off(Hopper::CONTROL_BYTES / 2);
        Self {
            q: Ring::new(&mut tiles, barriers, C::FP8.consumers() * C::FP8.q_stages()),
            k: Ring::new(&mut tiles, barriers, C::FP8.stages),
            v: Ring::new(&mut tiles, barriers, C::FP8.stages),
            v_patch: Patch::new(barriers),
            transposed: Ring::new(&mut tiles, barriers, C::FP8.transposed_stages),
            work: Ring::new(&mut messages, barriers, super::Shared::<C>::WORK_STAGES),
            announcer: Announcer::new(C::CLUSTER, &mut messages, barriers),
        }
    }

    fn init(&self) {
        let consumer_warps = 4 * C::FP8.consumers();
        self.q.init(4);
        self.k.init(consumer_warps);
        self.v.init(4);
        self.v_patch.init();
        self.transposed.init_for_writers(4, consumer_warps);
        // The three loaders and the four warps that transpose read the work too.
        self.work.init(consumer_warps + 3 + 4);
        self.announcer.init();
        barrier::fence_async_proxy();
    }
}
