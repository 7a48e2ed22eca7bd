//! The options of a serving step that have no backward pass.

use std::ops::Range;

use crate::{Fp8, Problem, Row, Tensor};

/// What a serving step adds to a [`Problem`]. By default, nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Serving {
    /// Positions are cut into chunks of this many, and a query sees only the keys in its own.
    pub chunk: Option<usize>,
    /// Broadcast to `[1, batch, n, n]`. A 0 at `[i, j]` hides from query `i` the key at the
    /// position of query `j`.
    pub tree_mask: Option<Tensor>,
    /// `batch + 1` row numbers: the appended rows are packed end to end in entry 0.
    pub new_starts: Option<Vec<i32>>,
    /// For each sequence, the rotary position of its first new key and its first query, if that is
    /// not its used length.
    pub rotary_starts: Option<Vec<i32>>,
    /// The keys and values are e4m3, with these scales.
    pub fp8: Option<Fp8>,
    /// Indexed as Q is, with one head: the numbers of the keys that each query sees. A number outside
    /// the query's window names none.
    pub key_indices: Option<Tensor>,
}

impl Serving {
    /// The keys within the window of a query, and within its chunk.
    pub fn window(&self, problem: &Problem, row: Row) -> Range<usize> {
        let window = problem.window(row);
        let Some(chunk) = self.chunk else { return window };
        let Ok(position) = usize::try_from(problem.position(row)) else { return 0..0 };
        let first = position / chunk * chunk;
        window.start.max(first)..window.end.min(first.saturating_add(chunk))
    }

    /// The keys of that window that the query's list names, each as often as it does; with no lists, all.
    pub fn chosen(&self, problem: &Problem, row: Row) -> Vec<usize> {
        let window = self.window(problem, row);
        let Some(lists) = &self.key_indices else { return window.collect() };
        let numbers = lists.row(problem.query_index(row)).iter().filter(|&&number| number >= 0.0);
        numbers.map(|&number| number as usize).filter(|key| window.contains(key)).collect()
    }

    /// Those of them that the tree mask leaves.
    pub(crate) fn keys(&self, problem: &Problem, row: Row) -> impl Iterator<Item = usize> {
        let root = problem.position(Row { query: 0, ..row });
        self.chosen(problem, row).into_iter().filter(move |&key| {
            let (Some(mask), Ok(node)) = (&self.tree_mask, usize::try_from(key as i64 - root))
            else {
                return true;
            };
            row.query.max(node) >= mask.shape()[3]
                || mask.at([0, row.sequence, row.query, node]) != 0.0
        })
    }
}
