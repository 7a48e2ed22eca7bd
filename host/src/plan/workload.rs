//! What the host can tell of a problem's size, without reading lengths on the device.

use flashcore_kernels::abi::Window;
use flashcore_kernels::variants::ROW_GROUP;

use crate::validate::Request;

/// As many as a step of speculative decoding has.
const MOST_DECODE_QUERIES: u32 = 16;

/// A batch of equal sequences that stands for a problem that is not empty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Workload {
    pub sequences: u32,
    pub heads: u32,
    pub head_ratio: u32,
    pub queries: u32,
    pub keys: u32,
    /// The most queries and keys that a real sequence may have.
    pub longest: (u32, u32),
    pub window: Window,
    /// Whether the real sequences may differ in length, or a block mask may make their tiles differ.
    pub is_ragged: bool,
    pub has_packed_queries: bool,
    /// Whether each query has a list of `keys`, and so a tile of its own.
    pub has_key_lists: bool,
}

impl Workload {
    pub fn of(request: &Request) -> Self {
        let problem = &request.problem;
        let (queries, keys) = (&problem.queries, &problem.keys);
        let typical = |starts, rows: u32, most: u32| match starts {
            0 => most,
            _ => rows.div_ceil(problem.batch).min(most),
        };
        let all_keys = Self {
            sequences: problem.batch,
            heads: problem.heads,
            head_ratio: problem.head_ratio.get(),
            queries: typical(queries.starts, queries.rows, request.max_queries).max(1),
            keys: typical(keys.starts, keys.rows, request.max_keys),
            longest: (request.max_queries, request.max_keys),
            window: problem.window,
            is_ragged: queries.starts | queries.used | keys.starts | keys.used | keys.left_padding
                != 0
                || problem.block_mask.is_given(),
            has_packed_queries: queries.starts != 0,
            has_key_lists: false,
        };
        if problem.key_lists.address == 0 {
            return all_keys;
        }
        let (keys, is_ragged) = (problem.key_lists.count, queries.starts | queries.used != 0);
        Self { keys, window: Window::ALL, is_ragged, has_key_lists: true, ..all_keys }
    }

    /// A stand-in that is the same for every batch that a sequence might be part of: many long
    /// sequences, with as many queries as a dense one has.
    pub fn regardless_of_batch(request: &Request) -> Self {
        let queries = &request.problem.queries;
        Self {
            sequences: 1024,
            queries: if queries.starts == 0 { queries.rows } else { 384 },
            keys: 8192,
            is_ragged: true,
            ..Self::of(request)
        }
    }

    /// Whether some tiles have more keys to go through than others.
    pub fn is_uneven(&self) -> bool {
        let is_masked = self.window.left.min(self.window.right) < Window::UNBOUNDED;
        self.is_ragged || (is_masked && self.queries > 1)
    }

    /// Whether every sequence has only a few queries.
    pub fn is_decode(&self) -> bool {
        self.longest.0 <= MOST_DECODE_QUERIES
    }

    pub fn columns(&self, heads_per_tile: u32) -> u64 {
        let of_sequence = self.heads / self.head_ratio * self.head_ratio.div_ceil(heads_per_tile);
        u64::from(self.sequences) * u64::from(of_sequence)
    }

    pub fn tiles(&self, block_m: u32, heads_per_tile: u32) -> u64 {
        let per_column = self.queries.div_ceil(self.queries_per_tile(block_m, heads_per_tile));
        self.columns(heads_per_tile).saturating_mul(per_column.into())
    }

    /// The keys that a tile of this many queries visits: on average, and at most.
    pub fn keys_visited(&self, tile_queries: u32) -> (u32, u32) {
        let Self { queries, keys, window, .. } = *self;
        let tile_queries = tile_queries.min(queries);
        let shift = if window.bottom_right == 0 { 0 } else { i64::from(keys) - i64::from(queries) };
        let visited_from = |first_query: u32| {
            let first = i64::from(first_query) + shift;
            let begin = first - i64::from(window.left);
            let end = first + i64::from(tile_queries) + i64::from(window.right);
            (end.min(keys.into()) - begin.max(0)).max(0) as u32
        };
        let last = queries - tile_queries;
        let [first, middle, last] = [0, last / 2, last].map(visited_from);
        // Simpson's rule, which is exact under a causal mask.
        ((first + 4 * middle + last) / 6, first.max(middle).max(last))
    }

    pub fn queries_per_tile(&self, block_m: u32, heads_per_tile: u32) -> u32 {
        // A tile of one head need not be whole row groups.
        let group_rows = block_m.min(ROW_GROUP);
        let fitting = group_rows / heads_per_tile * block_m / group_rows;
        if self.has_key_lists { 1 } else { fitting.max(1) }
    }
}
