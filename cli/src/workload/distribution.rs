//! Values of Q, K and V that are far from unit normal, as those of trained models are.

use flashcore_reference::{Problem, Row, Tensor};

const RIVALS: usize = 32;

/// How the values of Q, K and V are distributed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    Normal,
    /// One key of each sequence scores this much more than the others, at the default scale.
    Dominant(Place, f32),
    /// Likewise, but the queries take turns among up to [`RIVALS`] neighbouring keys.
    Rivals(Place, f32),
    /// As a dominant first key, but its value row is near 0.
    Sink(f32),
    /// The `sinh` of normal values: one in a thousand is beyond 13.
    HeavyTails,
    /// A few columns are much larger than the rest, and in K and V have one sign.
    OutlierChannels,
    /// Each query is this multiple of the key at its position.
    Aligned(f32),
}

/// Where a key is in its sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    First,
    Middle,
    Last,
}

impl Distribution {
    /// Turns the unit normal Q, K and V of `problem` into these values.
    pub fn shape(self, problem: &mut Problem) {
        match self {
            Self::Normal => return,
            Self::Dominant(place, lead) => dominate(problem, place, lead, 1),
            Self::Rivals(place, lead) => {
                dominate(problem, place, lead, RIVALS.min(problem.q.shape()[3] / 2))
            }
            Self::Sink(lead) => {
                dominate(problem, Place::First, lead, 1);
                for (index, _) in keys_at(problem, Place::First, 1) {
                    problem.v.row_mut(index).iter_mut().for_each(|value| *value /= 32.0);
                }
            }
            Self::HeavyTails => {
                for tensor in [&mut problem.q, &mut problem.k, &mut problem.v] {
                    *tensor = tensor.map(f32::sinh);
                }
            }
            Self::OutlierChannels => {
                change_outliers(&mut problem.q, |x| 4.0 * x);
                change_outliers(&mut problem.k, |x| 12.0 + 3.0 * x);
                change_outliers(&mut problem.v, |x| 8.0 * x - 16.0);
            }
            Self::Aligned(factor) => align(problem, factor),
        }
        let Problem { q, k, v, element, .. } = problem;
        for tensor in [q, k, v] {
            *tensor = tensor.map(|value| element.round(value.into()) as f32);
        }
    }
}

/// The first `count` columns each add `lead` to the score of one key, for one query in `count`.
fn dominate(problem: &mut Problem, place: Place, lead: f32, count: usize) {
    let root_of_dim = (problem.q.shape()[3] as f32).sqrt();
    for index in problem.k.row_indices() {
        problem.k.row_mut(index)[..count].fill(0.0);
    }
    for index @ [_, row, _] in problem.q.row_indices() {
        let query = problem.q.row_mut(index);
        query[..count].fill(0.0);
        query[row % count] = root_of_dim;
    }
    for (index, column) in keys_at(problem, place, count) {
        problem.k.row_mut(index)[column] = lead;
    }
}

fn align(problem: &mut Problem, factor: f32) {
    let group = problem.heads() / problem.k.shape()[2];
    let rows: Vec<Row> = problem.rows().filter(|row| problem.seq_k(row.sequence) > 0).collect();
    for row in rows {
        let key = problem.position(row).clamp(0, problem.seq_k(row.sequence) as i64 - 1);
        let key = problem.k.row(problem.key_index(row.sequence, key as usize, row.head / group));
        let query = problem.q.row_mut(problem.query_index(row));
        query.iter_mut().zip(key).for_each(|(query, key)| *query = factor * key);
    }
}

/// The index in K and the number of `count` keys at `place`, in each sequence and KV head. A
/// short sequence repeats its keys.
fn keys_at(problem: &Problem, place: Place, count: usize) -> Vec<([usize; 3], usize)> {
    let sequences = (0..problem.batch()).filter(|&sequence| problem.seq_k(sequence) > 0);
    let index = |(sequence, kv_head, nth): (usize, usize, usize)| {
        let keys = problem.seq_k(sequence);
        let key = match place {
            Place::First => nth % keys,
            Place::Middle => (keys / 2 + nth) % keys,
            Place::Last => keys - 1 - nth % keys,
        };
        (problem.key_index(sequence, key, kv_head), nth)
    };
    itertools::iproduct!(sequences, 0..problem.k.shape()[2], 0..count).map(index).collect()
}

fn change_outliers(tensor: &mut Tensor, change: fn(f32) -> f32) {
    for index in tensor.row_indices() {
        let outliers = tensor.row_mut(index).iter_mut().skip(3).step_by(29);
        outliers.for_each(|value| *value = change(*value));
    }
}

#[cfg(test)]
mod tests {
    use super::{Distribution, Place};
    use crate::workload::cached;

    #[test]
    fn the_chosen_key_takes_all_the_weight_wherever_it_is_stored() {
        let shape = cached(1, 64, &[41, 64]).heads(4, 2).dim(72).pages(16);
        for (distribution, keys) in [
            (Distribution::Dominant(Place::First, 40.0), [0, 0]),
            (Distribution::Dominant(Place::Middle, 40.0), [20, 32]),
            (Distribution::Dominant(Place::Last, 40.0), [40, 63]),
            (Distribution::Rivals(Place::Last, 40.0), [40, 63]),
            (Distribution::Sink(40.0), [0, 0]),
            (Distribution::Aligned(8.0), [40, 63]),
        ] {
            let problem = shape.clone().values(distribution).inputs().problem;
            for row in problem.rows() {
                let index = problem.key_index(row.sequence, keys[row.sequence], row.head / 2);
                for (out, &value) in problem.expect(row).out.iter().zip(problem.v.row(index)) {
                    assert!((out - f64::from(value)).abs() < 1e-6, "{distribution:?} at {row}");
                }
            }
        }
    }
}
