//! Finding things in the workspace; [`Strips`] defines its layout.

use crate::abi::{Backward, PANEL_COLUMNS, Strips};
use crate::attention::Span;
use crate::isa::{Half, thread};
use crate::tile::{Accumulator, DUMP_COLUMN_BYTES, Extent, Place, Rows, per_row};
use crate::variants::Resources;

impl Strips {
    /// The dump of a strip's sums from `column` on.
    pub(super) fn sums_at(&self, strip: u32, column: u32) -> u64 {
        let strip_bytes = self.columns * DUMP_COLUMN_BYTES;
        self.sums + (column * DUMP_COLUMN_BYTES) as u64 + strip as u64 * strip_bytes as u64
    }

    /// How many columns of the sums follow `column`.
    pub(super) fn columns_from(&self, column: u32) -> u32 {
        self.columns.saturating_sub(column)
    }

    pub(super) fn turn_at(&self, strip: u32, column: u32) -> u64 {
        let turns = self.columns.div_ceil(PANEL_COLUMNS);
        self.turns + 4 * (strip as u64 * turns as u64 + (column / PANEL_COLUMNS) as u64)
    }

    /// The same, if the panel has a turn.
    pub(super) fn turn_of(&self, strip: u32, column: u32) -> Option<u64> {
        (self.turns != 0 && column < self.columns).then(|| self.turn_at(strip, column))
    }

    pub(super) fn statistics_at(&self, strip: u32) -> u64 {
        self.statistics + strip as u64 * Self::STATISTICS_BYTES as u64
    }

    pub(super) fn sink_term_at(&self, strip: u32) -> u64 {
        self.sink_terms + 4 * strip as u64
    }
}

/// A thread's two queries in a strip of one head.
pub struct QueryRows {
    pub entry: u32,
    pub head: u32,
    /// The queries' rows in the batch entry.
    pub rows: Rows<u32>,
    /// Whether each exists, as opposed to being padding.
    pub is_live: Rows<bool>,
}

impl QueryRows {
    /// Those of the strip from `first_query` on, in the sequence at `queries`.
    pub fn new(queries: Span, first_query: u32, head: u32) -> Self {
        Self {
            entry: queries.entry,
            head,
            rows: per_row(|row| queries.start + first_query + Place::rows()[row]),
            is_live: per_row(|row| first_query + Place::rows()[row] < queries.len),
        }
    }

    /// Scales their `dS K` from `column` on to dQ, and writes it. The whole warp must call it.
    pub fn store_dq<E: Half, N: Extent>(
        &self,
        params: &Backward,
        column: u32,
        mut dq: Accumulator<N>,
    ) {
        let Backward { problem, gradients, .. } = params;
        dq.scale_rows([problem.scale; 2]);
        let addresses = per_row(|row| {
            gradients.dq.at(self.entry, self.rows[row], self.head) + 2 * column as u64
        });
        let columns =
            per_row(
                |row| if self.is_live[row] { problem.dim_qk.saturating_sub(column) } else { 0 },
            );
        // SAFETY: a live row lies within the gradient, and belongs to this quad alone.
        unsafe { dq.store_rounded::<E>(addresses, columns) }
    }
}

/// This warp's number in the grid of the first or the last kernel, whose threads can be too many
/// to number.
pub fn warp_number() -> u32 {
    thread::block_idx_x() * (Resources::SWEEP.threads / 32) + thread::thread_idx_x() / 32
}

/// The strip that one warp of the first or the last kernel works on.
pub struct Strip {
    /// Its index in the workspace.
    pub index: u32,
    pub queries: QueryRows,
    /// Whether its dQ is made from its sums: not if it is all padding, or the main kernel writes it.
    pub needs_sums: bool,
    /// Whether its first query sees a key, so that the main kernel is sure to visit it.
    pub is_visited: bool,
}

impl Strip {
    /// The strip with this `number` in the sweep, if there is one.
    pub fn find(Backward { problem, strips, .. }: &Backward, number: u32) -> Option<Self> {
        if number >= strips.sweep.count {
            return None;
        }
        let [entry, position, head, _] = strips.sweep.locate(number);
        // The main kernel starts on the first entry and ends on the last. Going the other way leaves
        // its start in L2, and finds its end there.
        let entry = problem.queries.entries - 1 - entry;
        let (block, row_in_block) = strips.block_m.div_rem(position * Strips::ROWS);
        let (sequence, block) =
            problem.queries.find_tile(problem.batch, entry, &strips.block_m, block);
        let (queries, keys) = (problem.queries.span(sequence), problem.keys.span(sequence));
        let first_query =
            block.saturating_mul(strips.block_m.get()).min(queries.len) + row_in_block;
        let first_position = problem.window.first_position(queries.len, keys.len);
        let in_reach = problem.window.keys_in_reach(first_query as i32 + first_position);
        Some(Self {
            is_visited: in_reach.start.max(0) < in_reach.end.min(keys.len as i32),
            index: strips.index(entry, head, position),
            queries: QueryRows::new(queries, first_query, head),
            needs_sums: first_query < queries.len && !strips.is_direct(keys.len),
        })
    }
}
