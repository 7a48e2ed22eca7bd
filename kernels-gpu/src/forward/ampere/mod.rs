//! The forward pass on Ampere and Ada, and on any later card that lacks Hopper's instructions. Hopper
//! itself runs it on short sequences, where many small blocks on each SM hide each other's latency.
//!
//! A block does one work item. Its warps [load](loader) K and V together, and each computes
//! its own rows of the tile, whose scores, weights and output never leave its registers.
//!
//! K and V have one buffer each, which refills while the other is in use. A warp's products are
//! not asynchronous, so it is the SM's other blocks that use the tensor cores during its softmax.

mod loader;

use crate::abi::Forward;
use crate::attention::{Descale, StripAttention, Work};
use crate::isa::{Half, thread};
use crate::tile::{
    Accumulator, Arena, Buffer, Extent, Mailbox, SharedStrip, SharedTile, WorkItem, add_product,
    add_product_transposed, unrolled, warp_index,
};
use crate::variants::Ampere;
use loader::Loader;

/// A tile configuration, with its sizes as types.
pub trait Config {
    /// The configuration.
    const TILE: Ampere;
    /// The type of Q and the output, and of K and V as they are multiplied.
    type Element: Half;
    /// `block_m`.
    type Queries: Extent;
    /// `block_n`.
    type Keys: Extent;
    /// `dim_qk`.
    type DimQk: Extent;
    /// `dim_v`.
    type DimV: Extent;
}

type QTile<C> = SharedTile<<C as Config>::Element, <C as Config>::Queries, <C as Config>::DimQk>;
type KTile<C> = SharedTile<<C as Config>::Element, <C as Config>::Keys, <C as Config>::DimQk>;
type VTile<C> = SharedTile<<C as Config>::Element, <C as Config>::Keys, <C as Config>::DimV>;

/// The kernel, in which each warp has [`STRIPS`](Ampere::strips) times 16 rows.
///
/// # Safety
/// `params` must describe valid memory. The grid must have one block for each of the schedule's items, with the
/// resources that the configuration states.
pub unsafe fn run<C: Config, const STRIPS: usize>(params: &Forward) {
    const { assert!(16 * STRIPS as u32 * C::TILE.threads() / 32 == C::TILE.block_m) };
    // SAFETY: the caller vouches for the shared memory.
    let (q, k, v) = lay_out::<C>(unsafe { Arena::new(C::TILE.resources().shared_bytes) });
    thread::allow_next_kernel();
    thread::wait_for_earlier_kernels();
    // SAFETY: K's buffer is not in use yet.
    let Some(work) = (unsafe { find_work::<C>(params, Mailbox::at(k.panel_row(0, 0))) }) else {
        return;
    };

    let (work, mut blocks) = work.walk(&params.problem, C::Keys::LEN, C::TILE.listed);
    let loader = Loader::new(params, &work, C::TILE);
    // SAFETY: the buffers are fresh, and are next used after the wait.
    unsafe {
        loader.start_keys(k, blocks.upcoming());
        loader.start_queries(q);
    }
    let first_row = warp_index() * 16 * STRIPS as u32;
    let mut attention = StripAttention::new(params, C::TILE.scores, &work, first_row);
    let mut out: [_; STRIPS] = unrolled(|_| Accumulator::zero());
    let queries =
        unrolled(|strip| SharedStrip { tile: q, first_row: first_row + 16 * strip as u32 });
    let descale = Descale::new(C::TILE.fp8_cache, &params.problem, &work);
    // SAFETY: here and below, each wait is for the block that was started last.
    unsafe { loader.wait(k, blocks.upcoming()) };
    let query_registers = C::TILE.q_in_registers.then(|| {
        let registers = unrolled(|strip| q.load_rows(queries[strip].first_row));
        // V may overwrite Q only once every warp has its rows.
        thread::sync_threads();
        registers
    });

    while let (keys, Some(first_key)) = (blocks.peek(), blocks.next()) {
        // SAFETY: the last wait, for K, also showed that every warp has finished with V's buffer.
        unsafe { loader.start_values(v, first_key) };
        let mut scores = unrolled(|_| Accumulator::zero());
        match &query_registers {
            Some(queries) => add_product_transposed(&mut scores, queries, k),
            None => add_product_transposed(&mut scores, &queries, k),
        }
        for strip in 0..STRIPS {
            descale.products(&mut scores[strip]);
        }
        let shrink = attention.weigh::<C::Element, _>(&mut scores, keys);
        let weights = unrolled(|strip| scores[strip].to_operand());
        if let Some(shrink) = shrink {
            for strip in 0..STRIPS {
                out[strip].scale_rows(shrink[strip]);
            }
        }

        // SAFETY: the wait, for V, also shows that every warp has finished with K's buffer.
        unsafe {
            loader.wait(v, first_key);
            loader.start_keys(k, blocks.upcoming());
        }
        add_product(&mut out, &weights, v);
        // SAFETY: as above.
        unsafe { loader.wait(k, blocks.upcoming()) };
    }
    attention.finish::<C::Element, _>(out, descale);
}

/// The first warp finds the block's work. Read from shared memory, it can stay in uniform registers,
/// which ptxas does not use for the results of a long search.
///
/// # Safety
/// Nothing else may use the mailbox until this returns.
unsafe fn find_work<C: Config>(params: &Forward, mailbox: Mailbox<Work>) -> Option<Work> {
    if warp_index() == 0 {
        // SAFETY: the other warps wait below.
        unsafe { mailbox.write(Work::of_block(params, C::Keys::LEN, C::TILE.listed)) }
    }
    thread::sync_threads();
    // SAFETY: nothing is written between the barriers.
    let work = unsafe { mailbox.read() };
    thread::sync_threads();
    (work.size() != 0).then_some(work)
}

/// Divides the block's shared memory. A Q that moves to registers overlaps V, which comes later.
fn lay_out<C: Config>(mut arena: Arena) -> (QTile<C>, KTile<C>, VTile<C>) {
    let [q_bytes, _, v_bytes] = C::TILE.tile_bytes();
    let k = arena.take();
    let v_address = arena.reserve(v_bytes + q_bytes, VTile::<C>::ALIGN);
    let q_address = if C::TILE.q_in_registers { v_address } else { v_address + v_bytes };
    // SAFETY: the reserved bytes hold either tile, and both where both are in use at once.
    unsafe { (QTile::<C>::at(q_address), k, VTile::<C>::at(v_address)) }
}
