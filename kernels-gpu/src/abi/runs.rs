//! The schedule of a batch of decodes, which the attention kernel finds for itself.

use super::Partials;

/// The blocks of keys of all sequences are laid end to end, and cut into equal *runs*. There are
/// [`splits`](super::Schedule::splits) of them, and each has a thread block for each column.
///
/// A sequence that a cut falls in is split. So a run has at most two partial results: for the
/// sequence that it starts in, and for the one that it ends in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
#[repr(C)]
pub struct Runs {
    /// The rows of a partial result, or 0 if there are no runs. A sequence with more queries than
    /// this is not split.
    pub queries: u32,
}

impl Runs {
    /// Whether this is the schedule.
    pub const fn are_given(&self) -> bool {
        self.queries != 0
    }

    /// Where a split starts among its run's partial rows, by whether it `is_first` in its sequence.
    pub const fn row_in_run(&self, is_first: bool) -> u32 {
        if is_first { self.queries } else { 0 }
    }

    /// The rows of the partial results for `count` runs.
    pub const fn partial_rows(&self, count: u32) -> u32 {
        2 * count * self.queries
    }

    /// Where the [`Cut`] at the start of a `run` is. Those of all `count` follow the partial results.
    pub const fn cut_at(&self, partial: &Partials, count: u32, run: u32) -> u64 {
        partial.at(self.partial_rows(count), 0).1 + run as u64 * size_of::<Cut>() as u64
    }
}

/// What the combine kernel is told of the sequence that a run starts in.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Cut {
    /// The batch entry of its queries.
    pub entry: u32,
    /// The first of them in that entry.
    pub first_query: u32,
    /// How many it has, or 0 if the run starts between sequences.
    pub queries: u32,
    /// The run that has its first split.
    pub first_run: u16,
    /// Its splits, which are in that run and the following ones.
    pub splits: u16,
}
