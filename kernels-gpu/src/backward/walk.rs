//! The rows of a work item in a kernel with a pass of its own for dQ. Either a block of keys *stays*
//! in shared memory while queries *pass*, or the other way round.

use core::ops::Range;

use super::rows::Rows;
use crate::abi::{Backward, Problem, Sequences};
use crate::attention::{KeyWork, QueryWork};
use crate::tile::WorkItem;
use crate::variants::{BackwardTile, ROW_GROUP};

/// A work item, as its loaders see it.
pub trait Walk: WorkItem {
    /// The rows that stay.
    fn staying(&self) -> Rows;
    /// The numbers of its steps.
    fn step_numbers(&self) -> Range<u32>;
    /// The 64 rows that pass in the `nth` step.
    fn passing(&self, params: &Backward, tile: &BackwardTile, nth: u32) -> Rows;
    /// The tensors that those are in.
    fn passing_tensor(problem: &Problem) -> &Sequences;
}

impl Walk for KeyWork {
    fn staying(&self) -> Rows {
        Rows { span: self.keys, first: self.first_key, head: self.kv_head }
    }

    fn step_numbers(&self) -> Range<u32> {
        self.steps()
    }

    fn passing(&self, params: &Backward, tile: &BackwardTile, nth: u32) -> Rows {
        let step = self.step(params, tile, nth);
        Rows { span: self.queries, first: step.first_query, head: step.head }
    }

    fn passing_tensor(problem: &Problem) -> &Sequences {
        &problem.queries
    }
}

impl Walk for QueryWork {
    fn staying(&self) -> Rows {
        Rows { span: self.queries, first: self.first_query, head: self.head }
    }

    fn step_numbers(&self) -> Range<u32> {
        0..(self.key_end - self.key_begin).div_ceil(ROW_GROUP)
    }

    fn passing(&self, _: &Backward, _: &BackwardTile, nth: u32) -> Rows {
        Rows { span: self.keys, first: self.key_begin + nth * ROW_GROUP, head: self.kv_head }
    }

    fn passing_tensor(problem: &Problem) -> &Sequences {
        &problem.keys
    }
}
