//! The warpgroups that compute.
//!
//! Each step has five products. The scores `K Qᵀ` and `dPᵀ = V dOᵀ` come first, and the exponentials
//! of the one run while the tensor cores do the other. Then `dV += Pᵀ dO` and `dK += dSᵀ Q` take their
//! left sides from registers, while `dSᵀ` goes to shared memory.
//!
//! `dQ = dS K` needs the `dSᵀ` of both warpgroups, so it is put off to the next step. Neither then
//! waits for the other, each fills the other's gaps, and dQ leaves behind the products for dV and dK.

use super::{Config, Shared};
use crate::abi::Backward;
use crate::attention::{KeyWork, ScoreGradients, ScoreTile};
use crate::backward::share::Share;
use crate::backward::{DsTile, KeyBlock, KeyGradients, Panel, QueryPart};
use crate::isa::barrier::fence_async_proxy;
use crate::isa::warp::sync_warp;
use crate::tile::{
    Empty, Extent, Full, InFlight, Mailbox, Operand, Outbox, Ring, RowGroup, WorkItem, uniform,
};
use crate::variants::{HopperTile, Scores};

/// A warp's 16 rows of K and of V.
type KeyRegisters<C> = (
    Operand<<C as Config>::Element, <C as Config>::DimQk>,
    Operand<<C as Config>::Element, <C as Config>::DimV>,
);

/// The main loop of a warp in consumer warpgroup `group`.
pub fn run<C: Config>(params: &Backward, mut shared: Shared<C>, group: u32) {
    let (ds, outbox) = (shared.ds, shared.dq.lone_stage(group));
    let mut rings = Rings { queries: shared.queries, ds_to_fill: ds, ds_to_read: ds, outbox };
    while let Some((work, message)) = shared.work.next_work() {
        let steps = uniform(work.steps().start)..uniform(work.steps().end);
        let item = Item::new(params, (work, message), shared.keys.receive(), group);
        let mut gradients = KeyGradients::zero();
        if !HopperTile(C::TILE).puts_dq_off() {
            for step in steps {
                gradients = item.add_step(gradients, step, false, &mut rings);
                item.add_dq(step, &mut rings);
            }
        } else if !steps.is_empty() {
            gradients = item.add_step(gradients, steps.start, false, &mut rings);
            for step in steps.start + 1..steps.end {
                gradients = item.add_step(gradients, step, true, &mut rings);
            }
            item.add_dq(steps.end - 1, &mut rings);
        }
        item.finish(gradients);
    }
}

/// The rings that a warp goes round in every step.
struct Rings<C: Config> {
    queries: Ring<QueryPart<C>>,
    ds_to_fill: Ring<DsTile<C>>,
    ds_to_read: Ring<DsTile<C>>,
    outbox: Ring<Outbox<Panel>>,
}

/// What a warp keeps while it goes through the queries of one work item.
struct Item<'a, C: Config> {
    params: &'a Backward,
    /// The work stays in shared memory, and is read again at each use, to save registers.
    message: Full<Mailbox<KeyWork>>,
    /// A copy in uniform registers, where products leave shared memory no time for those reads.
    work: Option<KeyWork>,
    keys: Full<KeyBlock<C>>,
    key_registers: Option<KeyRegisters<C>>,
    /// The warpgroup's first key.
    key_row: u32,
}

impl<'a, C: Config> Item<'a, C> {
    fn new(
        params: &'a Backward,
        (work, message): (KeyWork, Full<Mailbox<KeyWork>>),
        keys: Full<KeyBlock<C>>,
        group: u32,
    ) -> Self {
        let key_row = Share::<C>::of_warpgroup(group).key_row;
        let row = Share::<C>::own().key_row;
        let key_registers =
            C::TILE.keys_in_registers.then(|| (keys.k.load_rows(row), keys.v.load_rows(row)));
        let keeps_work = HopperTile(C::TILE).puts_dq_off() && !C::TILE.keys_in_registers;
        Self {
            params,
            message,
            work: keeps_work.then(|| work.uniform()),
            key_registers,
            keys,
            key_row,
        }
    }

    /// Adds a step's queries to dK and dV, and publishes their dS. If it `owes_dq`, it also sends
    /// that of the step before.
    #[inline(always)]
    fn add_step(
        &self,
        mut gradients: KeyGradients<C>,
        step: u32,
        owes_dq: bool,
        rings: &mut Rings<C>,
    ) -> KeyGradients<C> {
        let (ds, parts) = (rings.ds_to_fill.acquire(), C::TILE.parts());
        // With general scores this must stay a loop, or it runs out of registers.
        for part in 0..if C::TILE.scores == Scores::General { uniform(parts) } else { parts } {
            gradients = self.add_part(gradients, [step, part], owes_dq && part == 0, rings, &ds);
        }
        gradients
    }

    /// One part of [`add_step`](Self::add_step).
    #[inline(always)]
    fn add_part(
        &self,
        KeyGradients { dk, dv }: KeyGradients<C>,
        [step, part]: [u32; 2],
        owes_dq: bool,
        rings: &mut Rings<C>,
        ds_tile: &Empty<DsTile<C>>,
    ) -> KeyGradients<C> {
        let work = self.work.unwrap_or_else(|| self.message.work());
        let (params, queries) = (self.params, rings.queries.receive());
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
        // SAFETY: the stage stays filled until it is released.
        let note = || unsafe { queries.note.read() };
        let tile = if C::TILE.listed { tile.with_note(note()) } else { tile };
        let ScoreGradients { weights, ds } = tile.differentiate(scores, || dp.finish());

        // SAFETY: the stage is ours to fill.
        let store_ds = || unsafe { Share::<C>::own().store_ds(**ds_tile, corner[1], &ds) };
        // ptxas would otherwise finish dS behind the start of dQ, and a listed kernel would spill.
        if C::TILE.listed {
            store_ds();
        }
        let (q, dout) = (queries.q.columns(group.dk_column), queries.dout.columns(group.dv_column));
        let earlier = owes_dq.then(|| rings.ds_to_read.receive());
        let own_earlier = earlier.as_ref().map(|ds| ds.columns(group.query_row));
        let k = self.keys.k.columns(group.dq_column);
        let dq = own_earlier.as_ref().map(|ds| InFlight::transposed_product(ds, &k));
        let dv = InFlight::add_product(dv, &weights, &dout);
        let dk = InFlight::add_product(dk, &ds, &q);
        if !C::TILE.listed {
            store_ds();
        }
        if part == C::TILE.parts() - 1 {
            // The tensor cores would otherwise not see the stores.
            fence_async_proxy();
            // SAFETY: this is the last part to write it.
            unsafe { ds_tile.publish_once() };
        }
        // SAFETY: those two were started after it.
        if let (Some(dq), Some(ds)) = (dq.map(|dq| unsafe { dq.finish_before::<2>() }), earlier) {
            ds.release();
            rings.outbox.acquire().send(&dq);
        }
        let gradients = KeyGradients { dv: dv.finish(), dk: dk.finish() };
        sync_warp();
        queries.release();
        gradients
    }

    /// Adds `dS K` to a step's sums.
    fn add_dq(&self, step: u32, rings: &mut Rings<C>) {
        let (ds, group) = (rings.ds_to_read.receive(), Share::<C>::of_own_warpgroup());
        for column in group.dq_panels() {
            let k = self.keys.k.columns(column);
            let own = ds.columns(group.query_row);
            let dq = InFlight::transposed_product(&own, &k);
            if HopperTile(C::TILE).outboxes() > 0 {
                rings.outbox.acquire().send(&dq.finish());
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
