//! Values too wide for a kernel's registers: it runs once for each slice of their columns.

use flashcore_kernels::abi::{Output, Problem};

/// Each slice is a whole forward pass, which computes the same weights and writes the same LSE.
#[derive(Clone, Copy, Default)]
pub(super) struct Slices {
    /// Where the second one starts in a row, if there are two. They are equally wide, so that one
    /// plan serves both, and may thus have 8 columns in common.
    second_bytes: Option<u64>,
}

impl Slices {
    /// Narrows `problem` to the first slice, if its values have more than the `most` columns that
    /// one launch takes.
    pub fn cut(problem: &mut Problem, most: Option<u32>) -> Self {
        let whole = problem.dim_v;
        if most.is_none_or(|most| whole <= most) {
            return Self::default();
        }
        problem.dim_v = (whole / 2).next_multiple_of(8);
        Self { second_bytes: Some(2 * u64::from(whole - problem.dim_v)) }
    }

    /// The problem and the output of each, given those of the first.
    pub fn each(self, problem: Problem, output: Output) -> impl Iterator<Item = (Problem, Output)> {
        [0].into_iter().chain(self.second_bytes).map(move |bytes| {
            let (mut problem, mut output) = (problem, output);
            problem.v.address += bytes;
            output.out.address += bytes;
            (problem, output)
        })
    }
}
