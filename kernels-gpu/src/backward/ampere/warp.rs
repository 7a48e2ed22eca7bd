//! One warp's five products.

use crate::abi::Backward;
use crate::attention::{KeyWork, ScoreGradients, ScoreTile};
use crate::backward::share::Share;
use crate::backward::{Config, DsTile, KeyBlock, KeyGradients, Panel, QueryPart};
use crate::isa::{Half, thread};
use crate::tile::{
    Accumulator, Extent, SharedStrip, SharedTile, Strip, TransposedStrip, add_product,
    add_product_transposed_from, unrolled, unrolled_zip,
};
use crate::variants::AmpereTile;

/// What a warp with `STRIPS` of 16 keys keeps while it goes through the queries. The whole warp must
/// call each function.
pub struct Warp<'a, C: Config, const STRIPS: usize> {
    params: &'a Backward,
    keys: KeyBlock<C>,
    ds: DsTile<C>,
    /// `Pᵀ`, if warps trade their scores.
    weights: Option<DsTile<C>>,
    dk: [Accumulator<C::DkColumns>; STRIPS],
    dv: [Accumulator<C::DvColumns>; STRIPS],
}

impl<'a, C: Config, const STRIPS: usize> Warp<'a, C, STRIPS> {
    pub fn new(
        params: &'a Backward,
        keys: KeyBlock<C>,
        ds: DsTile<C>,
        weights: Option<DsTile<C>>,
    ) -> Self {
        const { assert!(!AmpereTile(C::TILE).trades_scores() || C::TILE.parts() == 1) };
        let (dk, dv) = (unrolled(|_| Accumulator::zero()), unrolled(|_| Accumulator::zero()));
        Self { params, keys, ds, weights, dk, dv }
    }

    /// Adds a step's `queries` from `row` on to dK and dV, and leaves their dS in shared memory. If
    /// warps trade their scores, this has a barrier, after which dS is whole.
    pub fn add_part(&mut self, work: KeyWork, step: u32, row: u32, queries: QueryPart<C>) {
        let share = Share::<C>::own();
        if let Some(weights) = self.weights {
            let first = share.dk_column / C::DkColumns::LEN * C::Slice::LEN;
            let own = self.differentiate::<C::Slice>(work, step, row, queries, first);
            for strip in 0..STRIPS {
                let key_row = share.strip(strip).key_row;
                // SAFETY: no warp reads the tiles between this part's barrier and the next.
                unsafe {
                    weights.store_rows(key_row, first, &own[strip].weights);
                    self.ds.store_rows(key_row, first, &own[strip].ds);
                }
            }
            thread::sync_threads();
            let traded = |tile: DsTile<C>| Self::own_strips(tile.columns::<C::Part>(0));
            self.add_to_gradients(&traded(weights), &traded(self.ds), queries);
        } else {
            let own = self.differentiate::<C::Part>(work, step, row, queries, 0);
            for strip in 0..STRIPS {
                // SAFETY: as above.
                unsafe { share.strip(strip).store_ds(self.ds, row, &own[strip].ds) }
            }
            let (weights, ds) = (unrolled(|i| &own[i].weights), unrolled(|i| &own[i].ds));
            self.add_to_gradients(&weights, &ds, queries);
        }
    }

    /// Adds `dS K` to a step's sums, or if these are all the keys, writes it as dQ.
    pub fn add_dq<const DQ_STRIPS: usize>(&self, work: &KeyWork, step: u32) {
        let share = Share::<C>::own();
        let step = work.step(self.params, &C::TILE, step);
        let ds: [_; DQ_STRIPS] = unrolled(|strip| TransposedStrip {
            tile: self.ds,
            first_column: share.strip(strip).query_row,
        });
        for column in share.dq_panels() {
            let mut dq = unrolled(|_| Accumulator::<Panel>::zero());
            add_product(&mut dq, &ds, self.keys.k.columns(column));
            for strip in 0..DQ_STRIPS {
                let (share, strips) = (share.strip(strip), &self.params.strips);
                if strips.is_direct(work.keys.len) {
                    share.store_dq(self.params, work, step, column, dq[strip].clone());
                } else {
                    share.add_dq(strips, work, step, column, &dq[strip]);
                }
            }
        }
    }

    /// Writes dK and dV.
    pub fn store(self, work: &KeyWork) {
        unrolled_zip(self.dk, self.dv, |strip, dk, dv| {
            Share::<C>::own().strip(strip).store(self.params, work, KeyGradients { dk, dv });
        });
    }

    /// The gradients of the scores of `N` queries from `first` on, in the part at a step's `row`.
    fn differentiate<N: Extent>(
        &self,
        work: KeyWork,
        step: u32,
        row: u32,
        queries: QueryPart<C>,
        first: u32,
    ) -> [ScoreGradients<C::Element, N>; STRIPS] {
        let scores = product_transposed(&Self::own_strips(self.keys.k), queries.q, first);
        let find_dp = || product_transposed(&Self::own_strips(self.keys.v), queries.dout, first);
        let (step, mut dp) = (work.step(self.params, &C::TILE, step), None);
        unrolled(|strip| {
            let corner = [Share::<C>::own().strip(strip).key_row, row + first];
            let statistics = queries.statistics.slice(first);
            ScoreTile::new(&self.params.problem, C::TILE.scores, work, step, corner, statistics)
                .differentiate(scores[strip].clone(), || {
                    dp.get_or_insert_with(find_dp)[strip].clone()
                })
        })
    }

    fn add_to_gradients<S: Strip<C::Element, C::Part>>(
        &mut self,
        weights: &[S; STRIPS],
        ds: &[S; STRIPS],
        queries: QueryPart<C>,
    ) {
        let share = Share::<C>::own();
        add_product(&mut self.dv, weights, queries.dout.columns(share.dv_column));
        add_product(&mut self.dk, ds, queries.q.columns(share.dk_column));
    }

    /// The rows of `tile` that belong to this warp's keys.
    fn own_strips<N: Extent>(
        tile: SharedTile<C::Element, C::Keys, N>,
    ) -> [SharedStrip<C::Element, C::Keys, N>; STRIPS] {
        unrolled(|strip| SharedStrip { tile, first_row: Share::<C>::own().strip(strip).key_row })
    }
}

/// `left * rightᵀ`, for the `N` rows of `right` from `first_row` on.
fn product_transposed<E: Half, N: Extent, R: Extent, K: Extent, const M: usize>(
    left: &[impl Strip<E, K>; M],
    right: SharedTile<E, R, K>,
    first_row: u32,
) -> [Accumulator<N>; M] {
    let mut product = unrolled(|_| Accumulator::zero());
    add_product_transposed_from(&mut product, left, right, first_row);
    product
}
