//! How much arithmetic and memory traffic a problem needs.

use flashcore_reference::{Problem, Row, Serving, Tensor};
use itertools::Itertools;

use crate::workload::Workload;

const SAMPLED_ROWS: usize = 1024;

/// The floating-point operations of the two products, over the keys within each query's window and chunk.
/// A square causal problem counts as half of a full one, as is the custom.
pub fn flops(problem: &Problem, serving: &Serving) -> f64 {
    let causal = problem.window_left.or(serving.chunk).is_none() && problem.window_right == Some(0);
    let scores = |sequence| {
        let (seq_q, seq_k) = (problem.seq_q(sequence), problem.seq_k(sequence));
        if serving.key_indices.is_some() {
            let chosen = |query| serving.chosen(problem, Row { sequence, query, head: 0 }).len();
            return (0..seq_q).map(chosen).sum::<usize>() as f64;
        }
        if causal && seq_q == seq_k {
            return (seq_q * seq_k) as f64 / 2.0;
        }
        (0..seq_q)
            .map(|query| serving.window(problem, Row { sequence, query, head: 0 }).len() as f64)
            .sum()
    };
    (0..problem.batch()).map(scores).sum::<f64>() * (2 * problem.heads() * columns(problem)) as f64
}

/// The share of the scores within the queries' windows that the mask keeps, by a sample of rows.
pub fn kept_share(problem: &Problem, serving: &Serving) -> f64 {
    let Some(mask) = &problem.mask else { return 1.0 };
    let (mut kept, mut all) = (0, 0);
    let rows = problem.rows().filter(|row| row.head < mask.shape()[1]).collect_vec();
    for &row in rows.iter().step_by(rows.len().div_ceil(SAMPLED_ROWS) | 1) {
        let keys = serving.window(problem, row);
        all += keys.len();
        kept +=
            keys.filter(|&key| mask.at([row.sequence, row.head, row.query, key]) != 0.0).count();
    }
    kept as f64 / all.max(1) as f64
}

/// The bytes of Q, the output, the keys and values within some window, and any dense mask or bias.
pub fn bytes(problem: &Problem, serving: &Serving, workload: &Workload) -> f64 {
    let width = |name| if workload.is_e4m3(name) { 1 } else { 2 };
    let query_bytes = width("q") * problem.q.shape()[3] + 2 * problem.v.shape()[3];
    let stored = if workload.latent.is_some() { workload.dim } else { columns(problem) };
    let key_bytes = width("k") * stored;
    let row_bytes = |sequence| {
        let seq_q = problem.seq_q(sequence);
        let window = |query| serving.window(problem, Row { sequence, query, head: 0 });
        let keys = seq_q.checked_sub(1).map_or(0, |last| (window(0).start..window(last).end).len());
        let listed = serving.key_indices.as_ref().map(|lists| seq_q * lists.shape()[3]);
        let keys = keys.min(listed.unwrap_or(keys));
        seq_q * problem.heads() * query_bytes + keys * problem.k.shape()[2] * key_bytes
    };
    let elements =
        |scores: &Option<Tensor>| scores.as_ref().map_or(0, |t| t.shape().iter().product());
    let bias_bytes = elements(&problem.bias) * if workload.f32_bias { 4 } else { 2 };
    let row_bytes = (0..problem.batch()).map(row_bytes).sum::<usize>();
    let mask_bytes = if workload.listing.is_some() { 0 } else { elements(&problem.mask) };
    (row_bytes + bias_bytes + mask_bytes) as f64
}

/// The operations of the backward pass: three products as long as a key, and two as a value.
pub fn backward_flops(problem: &Problem) -> f64 {
    flops(problem, &Serving::default())
        * (2.0 + problem.k.shape()[3] as f64 / columns(problem) as f64)
}

/// What the forward pass moves, and a gradient for each of its rows.
pub fn backward_bytes(problem: &Problem, workload: &Workload) -> f64 {
    let (rows, none) = (Problem { mask: None, bias: None, ..problem.clone() }, Serving::default());
    bytes(problem, &none, workload) + bytes(&rows, &none, workload)
}

fn columns(problem: &Problem) -> usize {
    problem.k.shape()[3] + problem.v.shape()[3]
}

#[cfg(test)]
mod tests {
    use crate::workload::{Inputs, Workload, dense, packed};

    fn flops_and_bytes(workload: Workload) -> (usize, usize) {
        let Inputs { problem, serving, .. } = &workload.inputs();
        (
            super::flops(problem, serving) as usize,
            super::bytes(problem, serving, &workload) as usize,
        )
    }

    #[test]
    fn dense_problems_count_as_is_the_custom() {
        let shape = dense(3, 512, 512).heads(8, 2);
        let full = 4 * 3 * 8 * 512 * 512 * 64;
        assert_eq!(flops_and_bytes(shape.clone()).0, full);
        assert_eq!(flops_and_bytes(shape.causal()).0, full / 2);
    }

    #[test]
    fn only_keys_within_a_window_a_chunk_or_a_sequence_count() {
        let decode = || dense(1, 1, 1000).heads(4, 1);
        for of_100_keys in [decode().window(99, 0), decode().causal().chunk(300)] {
            assert_eq!(flops_and_bytes(of_100_keys), (4 * 4 * 100 * 64, (4 + 100) * 2 * 128));
        }
        let mixed = flops_and_bytes(packed(&[2, 3, 0], &[5, 7, 9]));
        assert_eq!(mixed, (4 * 2 * (10 + 21) * 64, 2 * (5 + 12) * 2 * 128));
    }
}
