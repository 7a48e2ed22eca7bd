//! The warpgroups that compute.
//!
//! Each step has five products. The scores `K Qᵀ` and `dPᵀ = V dOᵀ` come first, and the exponentials
//! of the one run while the tensor cores do the other. Then `dV += Pᵀ dO` and `dK += dSᵀ Q` take their
//! left sides from registers, while `dSᵀ` goes to shared memory. `dQ = dS K` needs that of both
//! warpgroups; apart from it, neither waits for the other, and each fills the other's gaps.

use super::{Config, Shared};
use crate::abi::Backward;
use crate::attention::{KeyWork, ScoreGradients, ScoreTile};
use crate::backward::share::Share;
use crate::backward::{DsTile, KeyBlock, KeyGradients, Panel, QueryPart};
use crate::isa::barrier::fence_async_proxy;
use crate::isa::warp::sync_warp;
use crate::tile::{
    Empty, Extent, Full, InFlight, Mailbox, Operand, Outbox, Ring, RowGroup, uniform,
};
use crate::variants::Scores;

/// A warp's 16 rows of K and of V.
type KeyRegisters<C> = (
    Operand<<C as Config>::Element, <C as Config>::DimQk>,
    Operand<<C as Config>::Element, <C as Config>::DimV>,
);

/// The main loop of a warp in consumer warpgroup `group`.
pub fn run<C: Config>(params: &Backward, mut shared: Shared<C>, group: u32) {
    let (mut ds_to_fill, mut ds_to_read) = (shared.ds, shared.ds);
    let mut outbox = shared.dq.lone_stage(group);
    // With general scores the loop over the parts must stay a loop, or it runs out of registers.
    let parts =
        if C::TILE.scores == Scores::General { uniform(C::TILE.parts()) } else { C::TILE.parts() };
    while let Some((work, message)) = shared.work.next_work() {
        let steps = uniform(work.step_count(&params.problem, &C::TILE));
        let item = Item::new(params, message, shared.keys.receive(), group);
        let mut gradients = KeyGradients::zero();
        for step in 0..steps {
            let ds = ds_to_fill.acquire();
            for part in 0..parts {
                gradients = item.add_part(gradients, [step, part], &mut shared.queries, &ds);
            }
            item.add_dq(step, ds_to_read.receive(), &mut outbox);
        }
        item.finish(gradients);
    }
}

/// What a warp keeps while it goes through the queries of one work item.
struct Item<'a, C: Config> {
    params: &'a Backward,
    /// The work stays in shared memory, and is read again at each use, to save registers.
    message: Full<Mailbox<KeyWork>>,
    keys: Full<KeyBlock<C>>,
    key_registers: Option<KeyRegisters<C>>,
    /// The warpgroup's first key.
    key_row: u32,
}

impl<'a, C: Config> Item<'a, C> {
    fn new(
        params: &'a Backward,
        message: Full<Mailbox<KeyWork>>,
        keys: Full<KeyBlock<C>>,
        group: u32,
    ) -> Self {
        let key_row = Share::<C>::of_warpgroup(group).key_row;
        let row = Share::<C>::own().key_row;
        let key_registers =
            C::TILE.keys_in_registers.then(|| (keys.k.load_rows(row), keys.v.load_rows(row)));
        Self { params, message, key_registers, keys, key_row }
    }

    /// Adds one part of a step's queries to dK and dV, and stores their dS. After the last part, it
    /// publishes that.
    #[inline(always)]
    fn add_part(
        &self,
        KeyGradients { dk, dv }: KeyGradients<C>,
        [step, part]: [u32; 2],
        ring: &mut Ring<QueryPart<C>>,
        ds_tile: &Empty<DsTile<C>>,
    ) -> KeyGradients<C> {
        let (params, work, queries) = (self.params, self.message.work(), ring.receive());
        let corner = [Share::<C>::own().key_row, part * C::Part::LEN];
        let step = work.step(params, &C::TILE, step);
        let tile =
            ScoreTile::new(&params.problem, C::TILE.scores, work, step, corner, queries.statistics);

        let (k, v) = (
            RowGroup { tile: self.keys.k, first_row: self.key_row },
            RowGroup { tile: self.keys.v, first_row: self.key_row },
        );
        let (scores, dp) = match &self.key_registers {
            Some((k, v)) => (
                InFlight::product_transposed(k, &queries.q),
                InFlight::product_transposed(v, &queries.dout),
            ),
            None => (
                InFlight::product_transposed(&k, &queries.q),
                InFlight::product_transposed(&v, &queries.dout),
            ),
        };
        let group = Share::<C>::of_own_warpgroup();
        // SAFETY: they were started in this order.
        let (scores, dp) = unsafe { scores.followed_by(dp) }.finish_first();
        let ScoreGradients { weights, ds } = tile.differentiate(scores, || dp.finish());

        let (q, dout) = (queries.q.columns(group.dk_column), queries.dout.columns(group.dv_column));
        let dv = InFlight::add_product(dv, &weights, &dout);
        let dk = InFlight::add_product(dk, &ds, &q);
        // SAFETY: the stage is ours to fill.
        unsafe { Share::<C>::own().store_ds(**ds_tile, corner[1], &ds) }
        if part == C::TILE.parts() - 1 {
            // The tensor cores would otherwise not see the stores.
            fence_async_proxy();
            // SAFETY: this is the last part to write it.
            unsafe { ds_tile.publish_once() };
        }
        let gradients = KeyGradients { dv: dv.finish(), dk: dk.finish() };
        sync_warp();
        queries.release();
        gradients
    }

    /// Adds `dS K` to a step's sums.
    fn add_dq(&self, step: u32, ds: Full<DsTile<C>>, outbox: &mut Ring<Outbox<Panel>>) {
        let group = Share::<C>::of_own_warpgroup();
        for column in group.dq_panels() {
            let k = self.keys.k.columns(column);
            let own = ds.columns(group.query_row);
            let dq = InFlight::transposed_product(&own, &k);
            if C::TILE.outboxes() > 0 {
                outbox.acquire().send(&dq.finish());
            } else {
                let work = self.message.work();
                let step = work.step(self.params, &C::TILE, step);
                Share::<C>::own().add_dq(&self.params.strips, &work, step, column, &dq.finish());
            }
        }
        ds.release();
    }

    /// Lets the next keys load, and writes dK and dV meanwhile.
    fn finish(self, gradients: KeyGradients<C>) {
        self.keys.release();
        let work = self.message.work();
        self.message.release();
        Share::<C>::own().store(self.params, &work, gradients);
    }
}
