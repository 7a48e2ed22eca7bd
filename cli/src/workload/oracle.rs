//! Float64's answer for every row of a problem, or for a sample if that would take too long.

use std::collections::BTreeSet;

use flashcore_reference::{Accuracy, Actual, Bound, Expected, Problem, Row, Serving};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;

use super::{Fp8Use, Inputs, Workload, fp8};

/// However long the rows are, a sample has this many.
const FEWEST_ROWS: usize = 48;

/// A problem, and what some or all of its rows should be.
pub struct Oracle {
    pub problem: Problem,
    pub serving: Serving,
    pub expected: Vec<Expected>,
    multiplies_in_fp8: bool,
}

impl Oracle {
    /// Computes as many rows as take about `multiplications`.
    pub fn new(workload: &Workload, inputs: &Inputs, multiplications: usize) -> Self {
        let (mut problem, serving) = (inputs.attended(), inputs.serving.clone());
        if workload.fp8 == Some(Fp8Use::Quantize) {
            problem = fp8::quantized(problem);
        }
        let sequences = 0..problem.batch();
        let longest = sequences.clone().map(|sequence| problem.seq_k(sequence)).max().unwrap_or(0);
        let row_cost = longest.max(1) * (problem.k.shape()[3] + problem.v.shape()[3]);
        let affordable = (multiplications / row_cost.max(1)).max(FEWEST_ROWS);
        let queries: usize = sequences.map(|sequence| problem.seq_q(sequence)).sum();
        let rows: Vec<Row> = if queries * problem.heads() <= affordable {
            problem.rows().collect()
        } else {
            sample(&problem, affordable)
        };
        let expected = rows.par_iter().map(|&row| problem.expect_in(&serving, row)).collect();
        Self { problem, serving, expected, multiplies_in_fp8: workload.multiplies_in_fp8() }
    }

    /// The index in the output of each expected row.
    pub fn indices(&self) -> impl Iterator<Item = [usize; 3]> {
        self.expected.iter().map(|expected| self.problem.query_index(expected.row))
    }

    /// Compares the rows at [`Self::indices`].
    pub fn compare(&self, actual: &[Actual], bound: Bound) -> Accuracy {
        self.compare_some(&self.expected, actual, bound)
    }

    /// Compares some of the expected rows.
    pub fn compare_some(&self, expected: &[Expected], actual: &[Actual], bound: Bound) -> Accuracy {
        if self.multiplies_in_fp8 && bound == Bound::Unfused {
            return self.problem.compare_fp8(&self.serving, expected, actual);
        }
        self.problem.compare(expected, actual, bound)
    }
}

/// The corners of the output, a row of the longest sequence, and random rows.
fn sample(problem: &Problem, count: usize) -> Vec<Row> {
    let sequences: Vec<usize> = (0..problem.batch()).filter(|&s| problem.seq_q(s) > 0).collect();
    let mut rows = BTreeSet::new();
    for sequence in [sequences[0], sequences[sequences.len() - 1]] {
        for query in [0, problem.seq_q(sequence) - 1] {
            rows.extend([0, problem.heads() - 1].map(|head| Row { sequence, query, head }));
        }
    }
    // Among many short sequences, chance alone would miss the one that is long.
    let longest = sequences.iter().max_by_key(|&&sequence| problem.seq_k(sequence));
    rows.extend(longest.map(|&sequence| Row {
        sequence,
        query: problem.seq_q(sequence) - 1,
        head: 0,
    }));
    let mut random = SmallRng::seed_from_u64(0);
    for _ in rows.len()..count {
        let sequence = *sequences.choose(&mut random).expect("there are rows to sample");
        let query = random.random_range(0..problem.seq_q(sequence));
        rows.insert(Row { sequence, query, head: random.random_range(0..problem.heads()) });
    }
    rows.into_iter().collect()
}
