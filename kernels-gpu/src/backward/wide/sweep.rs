//! What the loader and the consumers agree on: a work item's sweeps, and the scores of each step.

use crate::abi::{Backward, PANEL_COLUMNS, Strips};
use crate::attention::{KeyWork, QueryWork, Step};
use crate::backward::walk::Walk;
use crate::variants::BackwardTile;

/// One way through a work item's steps, for one gradient.
#[derive(Clone, Copy, PartialEq)]
pub enum Sweep {
    /// Q passes for the scores, and then dO for `dV += Pᵀ dO`.
    Dv,
    /// dO passes for `dP`, and then Q for the scores and for `dK += dSᵀ Q`.
    Dk,
    /// V passes for `dP`, and then K for the scores and for `dQ += dS K`.
    Dq,
}

/// The panels that pass of an operand with `dim` columns: as many for each warpgroup's sums.
pub fn panels(dim: u32) -> u32 {
    2 * ((dim - 1) / (2 * PANEL_COLUMNS) + 1)
}

/// A work item of this kernel.
pub trait Work: Walk {
    /// Its sweeps, in order.
    const SWEEPS: &[Sweep];

    /// The next work that no block has taken, until there is none. The whole warp must call it.
    fn next(params: &Backward, tile: &BackwardTile) -> Option<Self>;
    /// The keys and the queries that meet in its `nth` step.
    fn scores(&self, params: &Backward, tile: &BackwardTile, nth: u32) -> (KeyWork, Step);
}

impl Work for KeyWork {
    const SWEEPS: &[Sweep] = &[Sweep::Dv, Sweep::Dk];

    fn next(params: &Backward, tile: &BackwardTile) -> Option<Self> {
        Self::draw(params, tile)
    }

    fn scores(&self, params: &Backward, tile: &BackwardTile, nth: u32) -> (KeyWork, Step) {
        (*self, self.step(params, tile, nth))
    }
}

impl Work for QueryWork {
    const SWEEPS: &[Sweep] = &[Sweep::Dq];

    fn next(params: &Backward, tile: &BackwardTile) -> Option<Self> {
        let work = Self::draw(params, tile.block_m)?;
        // Dropout draws for whole strips of keys.
        Some(Self { key_begin: work.key_begin / Strips::ROWS * Strips::ROWS, ..work })
    }

    fn scores(&self, params: &Backward, tile: &BackwardTile, nth: u32) -> (KeyWork, Step) {
        let &Self { queries, first_query, keys, sequence, head, kv_head, .. } = self;
        let mut block = KeyWork::default();
        (block.keys, block.first_key) = (keys, self.passing(params, tile, nth).first);
        (block.queries, block.query_end) = (queries, first_query + tile.block_m);
        (block.sequence, block.kv_head) = (sequence, kv_head);
        let Backward { problem, strips, .. } = params;
        let strip = strips.of_query(&problem.queries, sequence, queries, tile, [head, first_query]);
        (block, Step { first_query, head, strip, turn: 0, slot: None })
    }
}
