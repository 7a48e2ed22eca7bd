//! Finding things in the workspace; [`Strips`] defines its layout.

use crate::abi::{Backward, PANEL_COLUMNS, Strips};
use crate::tile::{DUMP_COLUMN_BYTES, Place, Rows, per_row};

impl Strips {
    /// The dump of a strip's sums from `column` on.
    pub(super) fn sums_at(&self, strip: u32, column: u32) -> u64 {
        let strip_bytes = self.columns * DUMP_COLUMN_BYTES;
        self.sums + (column * DUMP_COLUMN_BYTES) as u64 + strip as u64 * strip_bytes as u64
    }

    pub(super) fn turn_at(&self, strip: u32, column: u32) -> u64 {
        let turns = self.columns / PANEL_COLUMNS;
        self.turns + 4 * (strip as u64 * turns as u64 + (column / PANEL_COLUMNS) as u64)
    }

    pub(super) fn statistics_at(&self, strip: u32) -> u64 {
        self.statistics + strip as u64 * Self::STATISTICS_BYTES as u64
    }

    pub(super) fn sink_term_at(&self, strip: u32) -> u64 {
        self.sink_terms + 4 * strip as u64
    }
}

/// The strip that one warp of the first or the last kernel works on, and a thread's two queries in it.
pub struct Strip {
    /// Its index in the workspace.
    pub index: u32,
    pub entry: u32,
    pub head: u32,
    /// The queries' rows in the batch entry.
    pub rows: Rows<u32>,
    /// Whether each exists, as opposed to being padding.
    pub is_live: Rows<bool>,
}

impl Strip {
    /// The strip with this `number` in the sweep, if there is one.
    pub fn find(Backward { problem, strips, .. }: &Backward, number: u32) -> Option<Self> {
        if number >= strips.sweep.count {
            return None;
        }
        let [entry, position, head, _] = strips.sweep.locate(number);
        let (block, row_in_block) = strips.block_m.div_rem(position * Strips::ROWS);
        let (sequence, block) =
            problem.queries.find_tile(problem.batch, entry, &strips.block_m, block);
        let queries = problem.queries.span(sequence);
        let first_query =
            block.saturating_mul(strips.block_m.get()).min(queries.len) + row_in_block;
        Some(Self {
            index: strips.index(entry, head, position),
            entry,
            head,
            rows: per_row(|row| queries.start + first_query + Place::rows()[row]),
            is_live: per_row(|row| first_query + Place::rows()[row] < queries.len),
        })
    }
}
