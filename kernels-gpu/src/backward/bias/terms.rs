//! Which tiles of scores a CTA adds up; [`BiasGradient`] defines that.

use crate::abi::{BiasGradient, Problem, Strips};
use crate::attention::{BiasTerm, Span};

const TILE: u32 = BiasGradient::TILE;

/// One tile of scores.
#[derive(Clone, Copy)]
pub struct Term {
    sequence: u32,
    pub head: u32,
    pub first_query: u32,
    pub first_key: u32,
}

impl Term {
    /// False for the term after the last.
    pub fn exists(self, problem: &Problem) -> bool {
        self.sequence < problem.batch
    }

    /// The queries and the keys of its sequence, which must [exist](Self::exists).
    pub fn spans(self, problem: &Problem) -> [Span; 2] {
        [problem.queries.span(self.sequence), problem.keys.span(self.sequence)]
    }

    /// Its 16 queries from `first_row` on. It must [exist](Self::exists).
    pub fn of_warp(self, params: &BiasGradient, first_row: u32) -> BiasTerm {
        let BiasGradient { problem, strips, .. } = params;
        let (spans, corner) = (self.spans(problem), self.corner(first_row));
        let spare_blocks = if problem.queries.starts == 0 { 0 } else { self.sequence };
        let start = (strips.block_m.quotient(spans[0].start) + spare_blocks) * strips.block_m.get();
        let strip = strips.index(spans[0].entry, self.head, (start + corner[2]) / Strips::ROWS);
        // SAFETY: that is the strip of these queries.
        unsafe { BiasTerm::new(corner, spans, strips.statistics_at(strip)) }
    }

    fn corner(self, first_row: u32) -> [u32; 4] {
        [self.sequence, self.head, self.first_query + first_row, self.first_key]
    }

    /// Whether it has queries that may see some of its keys.
    fn is_seen(self, problem: &Problem) -> bool {
        let ([queries, keys], window) = (self.spans(problem), &problem.window);
        let first = self.first_query as i32 + window.first_position(queries.len, keys.len);
        (self.first_query < queries.len)
            & (self.first_key < keys.len)
            & (window.keys_in_reach(first).start < (self.first_key + TILE) as i32)
            & (window.keys_in_reach(first + TILE as i32 - 1).end > self.first_key as i32)
    }
}

/// A CTA's terms, without those that the window hides.
pub struct Terms<'a> {
    params: &'a BiasGradient,
    origin: Term,
}

impl<'a> Terms<'a> {
    /// Those of the CTA at this place in the grid.
    pub fn new(params: &'a BiasGradient, [sequence, head, query, key]: [u32; 4]) -> Self {
        let origin = Term { sequence, head, first_query: query * TILE, first_key: key * TILE };
        Self { params, origin }
    }

    /// Where the 16 rows from `first_row` on lie in the bias, along the axes that it has.
    pub fn corner(&self, first_row: u32) -> [u32; 4] {
        self.origin.corner(first_row)
    }

    pub fn first(&self) -> Term {
        if self.ends_search(self.origin) { self.origin } else { self.after(self.origin) }
    }

    /// The one after a `term` that [exists](Term::exists).
    pub fn after(&self, mut term: Term) -> Term {
        loop {
            term = self.step(term);
            if self.ends_search(term) {
                return term;
            }
        }
    }

    fn ends_search(&self, term: Term) -> bool {
        !term.exists(&self.params.problem) || term.is_seen(&self.params.problem)
    }

    fn step(&self, term: Term) -> Term {
        let BiasGradient { problem, grid, sequence_ctas, .. } = self.params;
        let [queries, keys] = term.spans(problem);
        let first_key = term.first_key + grid.vectors.get() * TILE;
        let first_query = term.first_query + grid.heads.get() * TILE;
        let head = term.head + grid.rows.get();
        if first_key < keys.len {
            Term { first_key, ..term }
        } else if first_query < queries.len {
            Term { first_query, first_key: self.origin.first_key, ..term }
        } else if head < problem.heads {
            Term { sequence: term.sequence, head, ..self.origin }
        } else {
            Term { sequence: term.sequence + sequence_ctas, ..self.origin }
        }
    }
}
