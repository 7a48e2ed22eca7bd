//! The gradient of a bias, on any card and at any head dim.
//!
//! A CTA keeps one tile of the gradient in registers. It goes through the [terms](terms::Terms) of
//! that tile, such as every sequence of the batch, and computes their scores and `dP` again. So
//! nothing is added atomically, and no gradient of a single score reaches memory.

mod loader;
mod results;
pub mod sum;
mod terms;

use crate::abi::{BiasGradient, PANEL_COLUMNS, Strips};
use crate::attention::BiasTile;
use crate::isa::{Half, thread};
use crate::tile::{Accumulator, Arena, Blocks, SharedStrip, add_product_transposed, warp_index};
use loader::Loader;
use terms::Terms;

/// The queries of a tile, and its keys.
type Side = Blocks<{ BiasGradient::TILE as usize / 16 }>;

/// The kernel.
///
/// # Safety
/// `params` must describe valid memory, and the grid be the one that they state.
pub unsafe fn run<E: Half>(params: &BiasGradient) {
    let problem = &params.problem;
    // SAFETY: the caller vouches for the shared memory.
    let mut loader = Loader::<E>::new(params, unsafe { Arena::new(BiasGradient::SHARED_BYTES) });
    let place = params.grid.locate(thread::block_idx_x());
    let (terms, first_row) = (Terms::new(params, place), warp_index() * Strips::ROWS);
    let dim = problem.dim_qk.max(problem.dim_v);

    let mut next = terms.first();
    loader.start(next, 0);
    let mut tile = BiasTile::<Side>::new::<E>(problem, params.shape, terms.corner(first_row));
    while next.exists(problem) {
        let current = next;
        next = terms.after(current);
        let term = current.of_warp(params, first_row);
        let (mut scores, mut dp) = ([Accumulator::zero()], [Accumulator::zero()]);
        let mut column = 0;
        while column < dim {
            let [q, k, dout, v] = loader.receive();
            column += PANEL_COLUMNS;
            let is_last = column >= dim;
            loader.start(if is_last { next } else { current }, if is_last { 0 } else { column });
            add_product_transposed(&mut scores, &[SharedStrip { tile: q, first_row }], k);
            add_product_transposed(&mut dp, &[SharedStrip { tile: dout, first_row }], v);
        }
        let ([scores], [dp]) = (scores, dp);
        tile.add(term, scores, dp);
    }
    results::store::<E>(params, place, first_row, tile.sums);
}
