//! The backward pass on Ampere and Ada, and on any later card that lacks Hopper's instructions.
//!
//! A block does one work item. All its warps [load](loader) together, and each computes its own
//! [share](super::share::Share) of the gradients.

mod loader;
mod warp;

use super::{Config, DsTile, KeyBlock};
use crate::abi::Backward;
use crate::attention::KeyWork;
use crate::isa::thread;
use crate::tile::{Arena, Extent, Mailbox, WorkItem, warp_index};
use crate::variants::AmpereTile;
use loader::Loader;
use warp::Warp;

/// The kernel. Its constants repeat those of `C`, as the lengths of arrays.
///
/// # Safety
/// `params` must describe valid memory. The grid must have one block for each work item, with the
/// resources that the configuration states.
pub unsafe fn run<C: Config, const STRIPS: usize, const DQ_STRIPS: usize>(params: &Backward) {
    // SAFETY: the caller vouches for the shared memory.
    let mut arena = unsafe { Arena::new(AmpereTile(C::TILE).resources().shared_bytes) };
    let (keys, ds): (KeyBlock<C>, DsTile<C>) = (arena.take(), arena.take());
    let weights = AmpereTile(C::TILE).trades_scores().then(|| arena.take());
    let loader = Loader::<C>::new(params, &mut arena);
    let mailbox: Mailbox<KeyWork> = arena.take();

    // Blocks need not start in the order of their index, and one that waits its turn must be
    // sure that those before it have started.
    if warp_index() == 0 {
        let work = match params.strips.turns | params.shares.turns {
            0 => KeyWork::of_item(params, thread::block_idx_x(), &C::TILE),
            _ => KeyWork::draw(params, &C::TILE),
        };
        // SAFETY: no other warp uses the mailbox before the barrier.
        unsafe { mailbox.write(work) }
    }
    thread::sync_threads();
    // The work stays in shared memory, and is read again at each use, to save registers.
    // SAFETY: nothing writes the mailbox again.
    let read_work = || unsafe { mailbox.read() };
    let work = read_work().uniform();
    if work.size() == 0 {
        return;
    }

    let steps = work.steps();
    let (first, parts) = (C::TILE.parts() * steps.start, C::TILE.parts() * steps.end);
    loader.start(&work, keys, first, parts);
    let mut warp = Warp::<C, STRIPS>::new(params, keys, ds, weights);
    for nth in first..parts {
        let step = nth / C::TILE.parts();
        let row = nth % C::TILE.parts() * C::Part::LEN;
        let is_last_of_step = row + C::Part::LEN == C::Queries::LEN;
        // The barrier in here also shows that no warp still reads the last step's dS.
        let queries = loader.receive(&read_work(), nth, parts);
        warp.add_part(read_work(), step, row, queries);
        if (is_last_of_step && weights.is_none()) || C::TILE.stages == 1 {
            thread::sync_threads();
            loader.release(&read_work(), nth, parts);
        }
        if is_last_of_step {
            warp.add_dq::<DQ_STRIPS>(&read_work(), step);
        }
    }
    warp.store(&read_work());
}
