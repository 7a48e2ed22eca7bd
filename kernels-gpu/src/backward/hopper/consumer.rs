//! The warpgroups that compute.
//!
//! Each step has five products. The scores `K Qᵀ` and `dPᵀ = V dOᵀ` come first, and the exponentials
//! of the one run while the tensor cores do the other. Then `dV += Pᵀ dO` and `dK += dSᵀ Q` take their
//! left sides from registers, and `dQ = dS K` takes both warpgroups' `dS` from shared memory.

use super::{Config, Shared};
use crate::abi::Backward;
use crate::attention::{KeyRows, KeyWork, ScoreGradients, Step};
use crate::backward::DsTile;
use crate::backward::share::Share;
use crate::isa::barrier::fence_async_proxy;
use crate::isa::warp::sync_warp;
use crate::tile::{Accumulator, Blocks, Extent, InFlight, Outbox, RowGroup, Turns, WorkItem};
use crate::variants::ROW_GROUP;

/// The main loop of consumer warp `warp`.
pub fn run<C: Config>(params: &Backward, mut shared: Shared<C>, warp: u32) {
    let outbox = shared.outbox(warp % C::TILE.warps);
    // A warpgroup's products start where its first warp's rows do.
    let group = Share::<C>::of_warp(warp / 4 * 4);
    let (mut ds_to_fill, mut ds_to_read) = (shared.ds, shared.ds);
    let turns = (C::TILE.flags & 4 != 0).then(|| Turns::join(warp / 4, 2));
    const { assert!(C::Keys::LEN % ROW_GROUP == 0 && C::Queries::LEN % ROW_GROUP == 0) };

    while let Some((work, message)) = shared.work.next_work() {
        let work = work.uniform();
        let (mut dk, mut dv) = (Accumulator::zero(), Accumulator::zero());
        let keys = shared.keys.receive();
        let k = RowGroup { tile: keys.k, first_row: group.key_row };
        let v = RowGroup { tile: keys.v, first_row: group.key_row };
        let k_columns = keys.k.columns::<C::DqColumns>(group.dq_column);

        let held = (C::TILE.flags & 256 != 0).then(|| {
            let row = Share::<C>::own().key_row;
            (keys.k.load_rows(row), keys.v.load_rows(row))
        });
        let parts = C::Queries::LEN / C::Part::LEN;
        let mode = C::TILE.flags & 130;

        for _ in 0..work.step_count(&params.problem, C::Queries::LEN) {
            let mut own_ds = None;
            for part in 0..parts {
                let (row, is_last) = (part * C::Part::LEN, part == parts - 1);
                let queries = shared.queries.receive();
                turns.iter().for_each(Turns::take);
                let (scores, dp) = match &held {
                    Some((k, v)) => (
                        InFlight::product_transposed(k, &queries.q),
                        InFlight::product_transposed(v, &queries.dout),
                    ),
                    None => (
                        InFlight::product_transposed(&k, &queries.q),
                        InFlight::product_transposed(&v, &queries.dout),
                    ),
                };
                turns.iter().for_each(Turns::pass);
                if part == 0 {
                    own_ds = Some(ds_to_fill.acquire());
                }
                let group = if C::TILE.block_n == 64 {
                    Share::<C>::of_warp(crate::tile::warp_index() / 4 * 4)
                } else {
                    group
                };
                let mut rows = KeyRows::new(
                    &params.problem,
                    C::TILE.scores,
                    &message.work(),
                    Share::<C>::own().key_row,
                );
                rows.pin = C::TILE.flags & 64 == 0;
                let mut step = queries.step();
                step.first_query += row;
                let ScoreGradients { weights, ds } =
                    rows.differentiate(step, queries.statistics, scores.finish::<1>(), || {
                        dp.finish::<0>()
                    });
                let mut publish = || {
                    let Some(ours) = own_ds.take() else { return };
                    if Share::<C>::own().shares_ds() {
                        // SAFETY: the stage is ours to fill, and these rows are this warp's.
                        unsafe { ours.store_rows(Share::<C>::own().key_row, row, &ds) }
                    }
                    if is_last {
                        // The tensor cores would otherwise not see these stores.
                        fence_async_proxy();
                        ours.publish();
                    } else {
                        own_ds = Some(ours);
                    }
                };
                if C::TILE.flags & 32 != 0 {
                    publish();
                }
                let (q, dout) =
                    (queries.q.columns(group.dk_column), queries.dout.columns(group.dv_column));
                let start_dq = |all_ds: &DsTile<C>| {
                    InFlight::transposed_product(
                        &all_ds.columns::<Blocks<4>>(group.query_row),
                        &k_columns,
                    )
                };
                let next_dv = InFlight::add_product(dv, &weights, &dout);
                if C::TILE.flags & 32 == 0 {
                    publish();
                }
                if is_last && mode == 128 {
                    let all_ds = ds_to_read.receive();
                    let dq = start_dq(&all_ds);
                    let next_dk = InFlight::add_product(dk, &ds, &q);
                    let step = queries.step();
                    let dq = dq.finish::<1>();
                    dv = next_dv.finish::<1>();
                    all_ds.release();
                    add_dq::<C>(params, &work, step, 0, outbox, &dq);
                    dk = next_dk.finish::<0>();
                    sync_warp();
                    queries.release();
                    continue;
                }
                let next_dk = InFlight::add_product(dk, &ds, &q);
                let step = queries.step();
                sync_warp();
                if is_last && mode == 2 {
                    let all_ds = ds_to_read.receive();
                    let dq = start_dq(&all_ds);
                    (dv, dk) = (next_dv.finish::<1>(), next_dk.finish::<1>());
                    queries.release();
                    let dq = dq.finish::<0>();
                    all_ds.release();
                    add_dq::<C>(params, &work, step, 0, outbox, &dq);
                    continue;
                }
                (dv, dk) = (next_dv.finish::<0>(), next_dk.finish::<0>());
                queries.release();
                if is_last {
                    let all_ds = ds_to_read.receive();
                    let pieces = C::TILE.dq_pieces();
                    for piece in 0..pieces {
                        let k = keys
                            .k
                            .columns::<C::DqColumns>(group.dq_column + piece * C::DqColumns::LEN);
                        let dq = InFlight::transposed_product(
                            &all_ds.columns::<Blocks<4>>(group.query_row),
                            &k,
                        )
                        .finish::<0>();
                        all_ds.release_if(piece == pieces - 1);
                        add_dq::<C>(params, &work, step, piece, outbox, &dq);
                    }
                }
            }
        }
        keys.release();
        // Reading the work again saves the registers that would hold it through the loop.
        let work = message.work();
        message.release();
        Share::<C>::own().store(params, &work, dk, dv);
    }
    outbox.into_iter().for_each(Outbox::flush);
}

fn add_dq<C: Config>(
    params: &Backward,
    work: &KeyWork,
    step: Step,
    piece: u32,
    outbox: Option<Outbox<C::DqColumns>>,
    dq: &Accumulator<C::DqColumns>,
) {
    // SAFETY: the sums are aligned, and this kernel only adds to them.
    let add = |sums| unsafe {
        match outbox {
            Some(outbox) => outbox.add_to_dump(dq, sums),
            None => dq.add_to_dump(sums),
        }
    };
    Share::<C>::own().add_dq(&params.strips, work.first_key, step, piece, add, || {
        outbox.into_iter().for_each(Outbox::flush)
    });
}
