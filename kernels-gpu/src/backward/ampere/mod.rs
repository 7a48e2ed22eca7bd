//! The backward pass on Ampere and Ada, and on any later card that lacks Hopper's instructions.
//!
//! A block does one work item. All its warps [load](loader) together, and each computes its own
//! [share](Share) of the gradients.

mod loader;

use core::array::{from_mut, from_ref};

use super::share::Share;
use super::{Config, DsTile, KeyBlock, KeyGradients, KeyRegisters, Panel, QueryPart};
use crate::abi::Backward;
use crate::attention::{KeyWork, ScoreGradients, ScoreTile};
use crate::isa::{Half, thread};
use crate::tile::{
    Accumulator, Arena, Extent, Mailbox, SharedStrip, SharedTile, Strip, TransposedStrip, WorkItem,
    add_product, add_product_transposed, warp_index,
};
use loader::Loader;

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory. The grid must have one block for each work item, with the
/// resources that the configuration states.
pub unsafe fn run<C: Config>(params: &Backward) {
    // SAFETY: the caller vouches for the shared memory.
    let mut arena = unsafe { Arena::new(C::TILE.ampere_resources().shared_bytes) };
    let (keys, ds): (KeyBlock<C>, DsTile<C>) = (arena.take(), arena.take());
    let loader = Loader::<C>::new(params, &mut arena);
    let mailbox: Mailbox<KeyWork> = arena.take();

    // Blocks need not start in the order of their index, and one that waits its turn for dQ must be
    // sure that those before it have started.
    if warp_index() == 0 {
        // SAFETY: no other warp uses the mailbox before the barrier.
        unsafe { mailbox.write(KeyWork::draw(params, &C::TILE)) }
    }
    thread::sync_threads();
    // The work stays in shared memory, and is read again at each use, to save registers.
    // SAFETY: nothing writes the mailbox again.
    let read_work = || unsafe { mailbox.read() };
    let work = read_work().uniform();
    if work.size() == 0 {
        return;
    }

    let parts = C::TILE.parts() * work.step_count(&params.problem, &C::TILE);
    loader.start(&work, keys, parts);
    let mut warp = Warp {
        params,
        keys,
        key_registers: keys.own_registers(),
        ds,
        gradients: KeyGradients::zero(),
    };
    for nth in 0..parts {
        let step = nth / C::TILE.parts();
        let row = nth % C::TILE.parts() * C::Part::LEN;
        let is_last_of_step = row + C::Part::LEN == C::Queries::LEN;
        // The barrier in here also shows that no warp still reads the last step's dS.
        let queries = loader.receive(&read_work(), nth, parts);
        warp.add_part(read_work(), step, row, queries);
        if is_last_of_step || C::TILE.stages == 1 {
            thread::sync_threads();
            loader.release(&read_work(), nth, parts);
        }
        if is_last_of_step {
            warp.add_dq(&read_work(), step);
        }
    }
    Share::<C>::own().store(params, &read_work(), warp.gradients);
}

/// What a warp keeps while it goes through the queries. The whole warp must call each function.
struct Warp<'a, C: Config> {
    params: &'a Backward,
    keys: KeyBlock<C>,
    key_registers: Option<KeyRegisters<C>>,
    ds: DsTile<C>,
    gradients: KeyGradients<C>,
}

impl<C: Config> Warp<'_, C> {
    /// Adds a step's `queries` from `row` on to dK and dV, and leaves their dS in shared memory.
    fn add_part(&mut self, work: KeyWork, step: u32, row: u32, queries: QueryPart<C>) {
        let share = Share::<C>::own();
        let k = SharedStrip { tile: self.keys.k, first_row: share.key_row };
        let v = SharedStrip { tile: self.keys.v, first_row: share.key_row };
        let scores = match &self.key_registers {
            Some((k, _)) => product_transposed(k, queries.q),
            None => product_transposed(&k, queries.q),
        };
        let dp = || match &self.key_registers {
            Some((_, v)) => product_transposed(v, queries.dout),
            None => product_transposed(&v, queries.dout),
        };
        let step = work.step(self.params, &C::TILE, step);
        let tile = ScoreTile::new(
            &self.params.problem,
            C::TILE.scores,
            work,
            step,
            [share.key_row, row],
            queries.statistics,
        );
        let ScoreGradients { weights, ds } = tile.differentiate(scores, dp);
        // SAFETY: no warp reads the tile between this part's barrier and the next.
        unsafe { share.store_ds(self.ds, row, &ds) }
        let KeyGradients { dk, dv } = &mut self.gradients;
        add_product(from_mut(dv), &[weights], queries.dout.columns(share.dv_column));
        add_product(from_mut(dk), &[ds], queries.q.columns(share.dk_column));
    }

    /// Adds `dS K` to a step's sums.
    fn add_dq(&self, work: &KeyWork, step: u32) {
        let share = Share::<C>::own();
        let step = work.step(self.params, &C::TILE, step);
        let ds = [TransposedStrip { tile: self.ds, first_column: share.query_row }];
        for column in share.dq_panels() {
            let mut dq = [Accumulator::<Panel>::zero()];
            add_product(&mut dq, &ds, self.keys.k.columns(column));
            share.add_dq(&self.params.strips, work, step, column, &dq[0]);
        }
    }
}

/// `left * rightᵀ`.
fn product_transposed<E: Half, N: Extent, K: Extent>(
    left: &impl Strip<E, K>,
    right: SharedTile<E, N, K>,
) -> Accumulator<N> {
    let mut product = Accumulator::zero();
    add_product_transposed(from_mut(&mut product), from_ref(left), right);
    product
}
