//! Brings the operands to shared memory by `cp.async`, one panel of each at a time. What lies past
//! a sequence or a head dim becomes zeros.

use core::marker::PhantomData;

use super::Side;
use super::terms::Term;
use crate::abi::{BiasGradient, View};
use crate::attention::Span;
use crate::backward::Panel;
use crate::isa::Half;
use crate::tile::{Arena, Buffer, Copier, SharedTile, unrolled};

type Tile<E> = SharedTile<E, Side, Panel>;

/// Two stages, of which one loads while the other is read. All threads of the block must call
/// [`start`](Self::start) and [`receive`](Self::receive) together, and in turn.
pub struct Loader<'a, E> {
    params: &'a BiasGradient,
    stages: u32,
    /// The stage that is loading, or is next to.
    loading: u32,
    element: PhantomData<E>,
}

impl<'a, E: Half> Loader<'a, E> {
    pub fn new(params: &'a BiasGradient, mut arena: Arena) -> Self {
        let stages = arena.reserve(2 * 4 * Tile::<E>::BYTES, Tile::<E>::ALIGN);
        Self { params, stages, loading: 0, element: PhantomData }
    }

    /// Starts loading the panels of `term` from `column` on, if there is such a term.
    pub fn start(&self, term: Term, column: u32) {
        let BiasGradient { problem, dout, .. } = self.params;
        if !term.exists(problem) {
            return;
        }
        let start = |tile, view: &View, dim: u32, (span, first, head): (Span, u32, u32)| {
            let corner = view.at(span.entry, span.start + first, head) + 2 * column as u64;
            let locate = |row| {
                let columns = if first + row < span.len { dim.saturating_sub(column) } else { 0 };
                (corner + row as u64 * view.row_stride, columns)
            };
            // SAFETY: only rows of the sequence have columns. The barrier of the last `receive`
            // showed that no warp still reads this stage.
            unsafe { Copier::new(32 * BiasGradient::WARPS).start_gathered(tile, locate) }
        };
        let ([queries, keys], tiles) = (term.spans(problem), self.tiles());
        let queries = (queries, term.first_query, term.head);
        let keys = (keys, term.first_key, problem.head_ratio.quotient(term.head));
        start(tiles[0], &problem.q, problem.dim_qk, queries);
        start(tiles[1], &problem.k, problem.dim_qk, keys);
        start(tiles[2], dout, problem.dim_v, queries);
        start(tiles[3], &problem.v, problem.dim_v, keys);
    }

    /// Waits for the panels of Q, K, dO and V. They stay until the next call.
    pub fn receive(&mut self) -> [Tile<E>; 4] {
        Copier::wait_for_all();
        let tiles = self.tiles();
        self.loading ^= 1;
        tiles
    }

    fn tiles(&self) -> [Tile<E>; 4] {
        let address = |nth| self.stages + (4 * self.loading + nth as u32) * Tile::<E>::BYTES;
        // SAFETY: `new` reserved these bytes for these tiles.
        unrolled(|nth| unsafe { Tile::at(address(nth)) })
    }
}
