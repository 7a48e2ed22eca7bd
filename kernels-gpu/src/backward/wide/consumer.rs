//! The two warpgroups that compute. In a step, each differentiates the scores of 32 queries, and
//! they trade the results. Each then adds to its half of the gradient: every other panel.

use super::sweep::{Work, panels};
use super::{Config, Dim, Group, Queue, Shared, Sweep, Tile};
use crate::abi::{Backward, PANEL_COLUMNS, Problem};
use crate::attention::{KeyWork, QueryWork, ScoreGradients, ScoreTile};
use crate::backward::Panel;
use crate::backward::key_rows::{Gradient, KeyRows};
use crate::backward::strips::QueryRows;
use crate::isa::loops::opaque;
use crate::isa::thread;
use crate::isa::warp::sync_warp;
use crate::tile::{
    Accumulator, Blocks, Extent, Full, InFlight, Link, Mailbox, Operand, Ring, chained_product,
    uniform, unrolled,
};
use crate::variants::WideTile;

/// The queries whose scores one warpgroup computes.
type Queries = Blocks<2>;
/// A warpgroup's panels of a gradient.
type Sums = [Accumulator<Panel>; OWN_PANELS];
const OWN_PANELS: usize = (WideTile::DIM / PANEL_COLUMNS / 2) as usize;

pub(super) struct Consumer<'a, C: Config> {
    pub params: &'a Backward,
    pub shared: Shared<C>,
    /// Which of the two warpgroups this is.
    pub group: u32,
}

impl<C: Config> Consumer<'_, C> {
    #[inline(always)]
    pub fn compute_dv_and_dk(&mut self, mut queue: Queue<KeyWork>) {
        while let Some((_, message)) = queue.next_work() {
            let (k, v) = (self.shared.staying.receive(), self.shared.staying.receive());
            let dv = self.sweep(Sweep::Dv, &message, [*k, *v]);
            self.hand_in(&message.work(), Gradient::Dv, dv);
            let dk = self.sweep(Sweep::Dk, &message, [*k, *v]);
            k.release();
            v.release();
            let work = message.work();
            message.release();
            self.hand_in(&work, Gradient::Dk, dk);
        }
    }

    #[inline(always)]
    pub fn compute_dq(&mut self, mut queue: Queue<QueryWork>) {
        while let Some((_, message)) = queue.next_work() {
            let (q, dout) = (self.shared.staying.receive(), self.shared.staying.receive());
            let dq = self.sweep(Sweep::Dq, &message, [*q, *dout]);
            q.release();
            dout.release();
            let work = message.work();
            message.release();
            let rows = QueryRows::new(work.queries, work.first_query + own_row(), work.head);
            self.for_each_panel(dq, |column, dq| {
                rows.store_dq::<C::Element, _>(self.params, column, dq)
            });
            sync_warp();
        }
    }

    /// The main loop.
    #[inline(always)]
    fn sweep<W: Work>(
        &mut self,
        sweep: Sweep,
        message: &Full<Mailbox<W>>,
        [for_scores, for_dp]: [Tile<C, Dim>; 2],
    ) -> Sums {
        let Problem { dim_qk, dim_v, .. } = self.params.problem;
        let (steps, mut sums) = (message.work().step_numbers(), unrolled(|_| Accumulator::zero()));
        for nth in uniform(steps.start)..uniform(steps.end) {
            if sweep == Sweep::Dv {
                let products = self.multiply(sweep, for_scores, dim_qk, Full::release);
                let weights =
                    self.differentiate(sweep, message, nth, products, Accumulator::zero());
                add_products::<C>(&mut sums, &weights, &mut self.shared.passing, dim_v, self.group);
            } else {
                let dp = self.multiply(sweep, for_dp, dim_v, Full::release);
                // These panels serve twice: they are kept, and received again.
                let mut kept = self.shared.passing;
                let products = self.multiply(sweep, for_scores, dim_qk, drop);
                let ds = self.differentiate(sweep, message, nth, products, dp);
                add_products::<C>(&mut sums, &ds, &mut kept, dim_qk, self.group);
            }
        }
        sums
    }

    /// `K Qᵀ` or `V dOᵀ` for this warpgroup's queries, as the panels of one of the two pass.
    #[inline(always)]
    fn multiply(
        &mut self,
        sweep: Sweep,
        staying: Tile<C, Dim>,
        dim: u32,
        end: impl Fn(Full<Tile<C, Panel>>),
    ) -> Accumulator<Queries> {
        let first_query = self.first_query();
        let link = |panel| {
            let (staying, lease) =
                (staying.columns(panel * PANEL_COLUMNS), self.shared.passing.receive());
            let (keys, queries) =
                if sweep == Sweep::Dq { (*lease, staying) } else { (staying, *lease) };
            Link { left: keys, right: queries.rows(first_query), lease }
        };
        chained_product(panels(dim), link, end)
    }

    /// Goes from this warp's `products` and `dp` in the `nth` step to its rows of the sweep's left
    /// factor, which all warps have a part in: `Pᵀ`, `dSᵀ` or `dS`.
    #[inline(always)]
    fn differentiate<W: Work>(
        &mut self,
        sweep: Sweep,
        message: &Full<Mailbox<W>>,
        nth: u32,
        products: Accumulator<Queries>,
        dp: Accumulator<Queries>,
    ) -> Operand<C::Element, Group> {
        let (problem, statistics) = (&self.params.problem, self.shared.statistics.receive());
        let (work, step) = message.work().scores(self.params, &C::TILE, nth);
        let to = { self.shared.scores }.acquire();
        // General scores have the registers for only 16 queries at a time.
        let first_query = self.first_query();
        let half = |half: u32, products, dp| {
            let (key, query) = (own_row(), first_query + 16 * half);
            let own = statistics.slice(query);
            let tile = ScoreTile::new(problem, C::TILE.scores, work, step, [key, query], own);
            let ScoreGradients { weights, ds } = tile.differentiate(products, || dp);
            // SAFETY: the stage is the consumers' to fill, and this part of it is this warp's.
            unsafe { to.store_rows(key, query, if sweep == Sweep::Dv { &weights } else { &ds }) }
        };
        half(0, products.block(0), dp.block(0));
        half(1, products.block(1), dp.block(1));
        to.publish();
        statistics.release_after_loads();
        let whole = self.shared.scores.receive();
        let left = match sweep {
            Sweep::Dv | Sweep::Dk => whole.load_rows(own_row()),
            Sweep::Dq => whole.load_columns(own_row()),
        };
        whole.release();
        left
    }

    #[inline(always)]
    fn hand_in(&self, work: &KeyWork, gradient: Gradient, sums: Sums) {
        let rows = KeyRows { params: self.params, work, key_row: own_row() };
        rows.in_turn(KeyWork::SWEEPS.len() as u32 * C::TILE.warps, |slot| {
            self.for_each_panel(sums, |column, panel| {
                rows.put::<C::Element, _>(slot, gradient, column, panel)
            })
        });
    }

    /// Hands `visit` each of the warpgroup's panels, after its first column.
    #[inline(always)]
    fn for_each_panel(&self, sums: Sums, visit: impl Fn(u32, Accumulator<Panel>)) {
        // All that follows from the columns would otherwise take the main loop's uniform registers.
        let group = opaque(self.group);
        for nth in 0..OWN_PANELS {
            visit((2 * nth as u32 + group) * PANEL_COLUMNS, sums[nth].clone());
        }
    }

    /// The first of this warpgroup's queries in a step.
    fn first_query(&self) -> u32 {
        self.group * Queries::LEN
    }
}

/// `sums += left * right`, for the panels of `right` that are warpgroup `group`'s. Releases them all.
#[inline(always)]
fn add_products<C: Config>(
    sums: &mut Sums,
    left: &Operand<C::Element, Group>,
    right: &mut Ring<Tile<C, Panel>>,
    dim: u32,
    group: u32,
) {
    for nth in 0..OWN_PANELS {
        if 2 * (nth as u32) < panels(dim) {
            let (even, odd) = (right.receive(), right.receive());
            let (own, other) = if group == 0 { (even, odd) } else { (odd, even) };
            other.release();
            sums[nth] = InFlight::add_product(sums[nth].clone(), left, own).finish();
        }
    }
}

/// This warp's first row in a tile. What follows from it is found anew at each use, to save registers.
fn own_row() -> u32 {
    opaque(thread::thread_idx_x()) / 32 % 4 * 16
}
