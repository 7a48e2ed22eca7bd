//! From global to shared memory: through registers with one stage, and by `cp.async` with more.

use super::shared::Tile;
use super::{Config, repeat};
use crate::abi::{Problem, View};
use crate::attention::{Span, Work};
use crate::isa::cp_async;
use crate::isa::global::Word;
use crate::isa::thread::thread_idx_x;
use crate::variants::Tiled;

/// One head of one sequence of Q, K or V.
pub struct Source {
    address: u64,
    stride_bytes: u64,
    rows: u32,
    columns: u32,
}

impl Source {
    /// The Q, K and V that `work` reads.
    pub fn all_of(problem: &Problem, work: &Work) -> [Self; 3] {
        let source = |view: &View, span: Span, head, columns| Self {
            address: view.at(span.entry, span.start, head),
            stride_bytes: view.row_stride,
            rows: span.len,
            columns,
        };
        [
            source(&problem.q, work.queries, work.first_head, problem.dim_qk),
            source(&problem.k, work.keys, work.kv_head(problem), problem.dim_qk),
            source(&problem.v, work.keys, work.kv_head(problem), problem.dim_v),
        ]
    }

    /// Copies `rows` from `first_row` on, with zeros for what does not exist. All threads must call
    /// it. Neighbouring threads take neighbouring pieces, so that a warp reads whole cache lines.
    pub fn copy<C: Config>(&self, first_row: u32, rows: u32, tile: Tile<C>) {
        let Tiled { dim, vec_width, num_warps, .. } = C::TILE;
        let pieces_per_row = dim / vec_width;
        let (pieces, threads) = (rows * pieces_per_row, 32 * num_warps);
        let thread = thread_idx_x();
        repeat::<C>(pieces.div_ceil(threads), |step| {
            let piece = step * threads + thread;
            let (row, column) = (piece / pieces_per_row, piece % pieces_per_row * vec_width);
            if pieces.is_multiple_of(threads) || piece < pieces {
                let from = self.piece(first_row + row, column);
                match vec_width {
                    1 => from.copy::<C, u16, 2>(tile, row, column),
                    2 => from.copy::<C, u32, 4>(tile, row, column),
                    4 => from.copy::<C, [u32; 2], 8>(tile, row, column),
                    _ => from.copy::<C, [u32; 4], 16>(tile, row, column),
                }
            }
        });
    }

    fn piece(&self, row: u32, column: u32) -> Piece {
        Piece {
            address: self.address + row as u64 * self.stride_bytes + 2 * column as u64,
            exists: (row < self.rows) & (column < self.columns),
        }
    }
}

/// What one load moves.
struct Piece {
    address: u64,
    exists: bool,
}

impl Piece {
    fn copy<C: Config, W: Word + Default, const BYTES: u32>(
        self,
        tile: Tile<C>,
        row: u32,
        column: u32,
    ) {
        // SAFETY: a piece that exists lies within an input, which nothing writes. The main loop
        // waits for an asynchronous copy before it reads the tile.
        unsafe {
            if const { C::TILE.smem_stage > 1 && BYTES >= 4 } {
                return cp_async::start::<BYTES>(tile.at(row, column), self.address, self.exists);
            }
            let load = if C::TILE.read_only { W::load_read_only } else { W::load };
            tile.write(row, column, if self.exists { load(self.address) } else { W::default() });
        }
    }
}

/// Closes the group of copies for one block of keys.
pub fn commit<C: Config>() {
    if C::TILE.smem_stage > 1 {
        cp_async::commit();
    }
}

/// With a group started for every stage, waits for this thread's copies in the oldest.
pub fn wait_for_oldest<C: Config>() {
    match C::TILE.smem_stage {
        2 => cp_async::wait::<1>(),
        3 => cp_async::wait::<2>(),
        4 => cp_async::wait::<3>(),
        _ => {}
    }
}
