//! The plain forward kernel, and the one to read first.
//!
//! A thread block takes `block_m` queries of one head, and goes through their keys `block_n` at a
//! time. Each step has three parts, which hand their results on through [shared memory](shared):
//!
//! 1. the scores `S = scale * Q Kᵀ`, of which each warp computes a [patch];
//! 2. the weights `P = exp(S - largest)`, by the [online softmax](softmax);
//! 3. the output `O = shrink * O + P V`, which stays in registers until the end.
//!
//! Every `if` on `C::TILE` is decided at compile time.

mod copy;
mod patch;
mod shared;
mod softmax;

use crate::abi::Forward;
use crate::attention::{Item, Work};
use crate::isa::global::Word;
use crate::isa::thread::{block_idx_x, sync_threads};
use crate::isa::warp::sync_warp;
use crate::isa::{F16, loops, math};
use crate::tile::{Arena, Extent};
use crate::variants::Tiled;
use copy::Source;
use patch::{Patch, Right};
use shared::Shared;
use softmax::Softmax;

/// A configuration, with the sizes of a warp's patches as types.
pub trait Config: Copy {
    /// The configuration.
    const TILE: Tiled;
    /// A warp's share of `block_m`.
    type Rows: Extent;
    /// A warp's share of `block_n`.
    type Keys: Extent;
    /// A warp's share of `dim`.
    type Dim: Extent;
}

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, with no pages, no split keys and one head in each tile.
/// The block must have the resources that the configuration states.
pub unsafe fn run<C: Config>(params: &Forward) {
    let Tiled { dim, block_m, block_n, smem_stage, .. } = C::TILE;
    let item = Item::numbered_by_host(params, block_idx_x());
    let Some(work) = Work::of(params, item, block_n) else { return };
    let [queries, keys, values] = Source::all_of(&params.problem, &work);
    // SAFETY: the caller vouches for the shared memory.
    let shared = Shared::<C>::new(unsafe { Arena::new(C::TILE.resources().shared_bytes) });

    let blocks = (work.key_end - work.key_begin).div_ceil(block_n);
    let first_key = |block: u32| work.key_begin + block * block_n;
    let fetch = |block: u32| {
        if block < blocks {
            keys.copy(first_key(block), block_n, shared.keys(block));
            values.copy(first_key(block), block_n, shared.values(block));
        }
        copy::commit::<C>();
    };
    if blocks > 0 {
        queries.copy(work.first_query, block_m, shared.queries);
    }
    let ahead = smem_stage - 1;
    (0..ahead).for_each(fetch);

    let mut softmax = Softmax::new(shared);
    let mut out = Patch::<C, C::Dim>::zero();
    for block in 0..blocks {
        fetch(block + ahead);
        copy::wait_for_oldest::<C>();
        sync_threads(); // No warp may read K or V before every thread's part has arrived.

        let mut products = Patch::<C, C::Keys>::zero();
        products.add_product(shared.queries, Right::Transposed(shared.keys(block)), dim);
        store_scores(params, &work, first_key(block), products, shared);
        sync_rows::<C>(); // The softmax reads scores that other threads wrote.

        softmax.absorb();
        sync_rows::<C>(); // The product reads weights that other threads wrote.

        out.scale_rows(|row| softmax.factor(row));
        out.add_product(shared.weights, Right::Plain(shared.values(block)), block_n);
        sync_threads(); // The next step overwrites K, V and the scores.
    }

    softmax.finish(params, &work);
    sync_rows::<C>(); // The last factors come from other threads too.
    out.scale_rows(|row| softmax.factor(row));
    store_output(params, &work, out);
}

/// Scales the products with the keys from `first_key` on, and stores them as scores. A key that a
/// row does not see gets -∞.
fn store_scores<C: Config>(
    Forward { problem, .. }: &Forward,
    work: &Work,
    first_key: u32,
    mut products: Patch<C, C::Keys>,
    shared: Shared<C>,
) {
    products.for_each_row(|row, products| {
        let window = &problem.window;
        let seen = window.keys_seen_from(work.position(window, work.first_query + row));
        let seen = seen.start..seen.end.min(work.key_end as i32);
        let score = |column: u32, product: f32| {
            let is_seen = seen.contains(&((first_key + column) as i32));
            if is_seen { product * problem.scale } else { f32::NEG_INFINITY }
        };
        products.for_each_pair(|column, &mut [left, right]| {
            shared.scores.write_pair(row, column, [score(column, left), score(column + 1, right)]);
        });
    });
}

/// Rounds the output to f16, and writes the part of it that exists.
fn store_output<C: Config>(params: &Forward, work: &Work, mut out: Patch<C, C::Dim>) {
    out.for_each_row(|row, out| {
        let query = work.first_query + row;
        let address =
            params.output.out.at(work.queries.entry, work.queries.start + query, work.first_head);
        out.for_each_pair(|column, pair| {
            if query < work.queries.len && column < params.problem.dim_v {
                // SAFETY: the pair lies within the output, and no other thread has it.
                unsafe { math::pack::<F16>(*pair).store(address + 2 * column as u64) }
            }
        });
    });
}

/// Waits for the threads that work on the same rows as this one.
fn sync_rows<C: Config>() {
    if C::TILE.warps_across() == 1 { sync_warp() } else { sync_threads() }
}

/// Calls `step` with each number below `count`, in a loop with up to `unroll` steps in its body.
fn repeat<C: Config>(count: u32, mut step: impl FnMut(u32)) {
    let unroll = 1 << (C::TILE.unroll | count).trailing_zeros();
    let rounds = if unroll == count { 1 } else { loops::opaque(count / unroll) };
    for round in 0..rounds {
        (0..unroll).for_each(|i| step(round * unroll + i));
    }
}
