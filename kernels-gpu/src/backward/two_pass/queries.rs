//! The second pass: each warpgroup's 64 queries stay, and every key that they see passes.

use super::staying::Staying;
use super::{Config, Group, Operands, Pass, QueryOperands};
use crate::abi::Backward;
use crate::attention::{QueryTile, QueryWork};
use crate::backward::strips::QueryRows;
use crate::isa::warp::sync_warp;
use crate::tile::{Accumulator, Arena, Extent, InFlight, uniform};
use crate::variants::{BackwardTile, TwoPassTile};

/// The main loop of consumer warp `warp`: `S = Q Kᵀ`, `dP = dO Vᵀ`, and `dQ += dS K`.
pub(super) fn compute_dq<C: Config>(params: &Backward, shared: QueryOperands<C>, warp: u32) {
    let Operands { staying: (q, dout), passing: (mut k, mut v), mut work, .. } = shared;
    let (mut q, mut dout) = (q.dealt_to(warp / 4, 2), dout.dealt_to(warp / 4, 2));
    while let Some((work, message)) = work.next_work() {
        let tile = own_tile::<C>(params, &work, warp);
        let first_of_group = work.first_query + warp / 4 * Group::LEN;
        let seen_end = uniform(work.key_end_of(&params.problem.window, first_of_group, Group::LEN));
        let (mut key, key_end) = (uniform(work.key_begin), uniform(work.key_end));
        let (q, mut dq) = (q.receive(), Accumulator::zero());
        let dout =
            Staying::<C, _>::new(dout.receive(), TwoPassTile(C::TILE).has_dout_in_registers());
        while key < seen_end {
            let keys = k.receive();
            let scores = InFlight::product_transposed(&*q, &*keys);
            let dp = dout.times_transposed(v.receive());
            // SAFETY: they were started in this order.
            let (scores, dp) = unsafe { scores.followed_by(dp) }.finish_first();
            let ds = tile.differentiate(scores, key, || dp.finish());
            dq = InFlight::add_product(dq, &ds, keys).finish();
            key += Group::LEN;
        }
        q.release();
        dout.release();
        // Keys that only the other warpgroup sees.
        while key < key_end {
            k.receive().release();
            v.receive().release();
            key += Group::LEN;
        }
        let work = message.work();
        message.release();
        let rows = QueryRows::new(work.queries, work.first_query + 16 * warp, work.head);
        rows.store_dq::<C::Element, _>(params, 0, dq);
        sync_warp();
    }
}

fn own_tile<'a, C: Config>(params: &'a Backward, work: &QueryWork, warp: u32) -> QueryTile<'a> {
    let (Backward { problem, strips, .. }, query) = (params, work.first_query + 16 * warp);
    let strip = strips.of_query(
        &problem.queries,
        work.sequence,
        work.queries,
        &C::TILE,
        [work.head, query],
    );
    // SAFETY: that is the strip of these queries, which the first kernel has written if they exist.
    let tile = unsafe { QueryTile::new(problem, work, query, strips.statistics_at(strip)) };
    sync_warp();
    tile
}

/// The block's shared memory during this pass.
pub(super) fn lay_out<C: Config>(mut tiles: Arena, mut control: Arena) -> QueryOperands<C> {
    Operands::new(&mut tiles, &mut control, TwoPassTile(C::TILE).value_stages())
}

impl Pass for QueryWork {
    const STAYING_TILES: u32 = TwoPassTile::QUERIES / Group::LEN;

    fn next(params: &Backward, _: &BackwardTile) -> Option<Self> {
        Self::draw(params, TwoPassTile::QUERIES)
    }
}
