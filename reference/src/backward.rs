//! The backward pass: each query row's share of the gradients, added up.

use rayon::prelude::*;

use crate::forward::{Visible, dot};
use crate::{Problem, Row, Tensor};

/// What the gradients should be.
#[derive(Clone, Debug, Default)]
pub struct ExpectedGradients {
    /// Rows of the gradient of Q.
    pub dq: Vec<GradientRow>,
    /// Rows of the gradient of K.
    pub dk: Vec<GradientRow>,
    /// Rows of the gradient of V.
    pub dv: Vec<GradientRow>,
    /// The one row of the gradient of the sinks, if there are any.
    pub dsinks: Vec<GradientRow>,
}

/// What one row of a gradient should be.
#[derive(Clone, Debug)]
pub struct GradientRow {
    /// Where it is in its tensor.
    pub index: [usize; 3],
    /// The row in float64.
    pub exact: Vec<f64>,
    /// The row when every step's result is rounded to the input's type.
    pub unfused: Vec<f64>,
    /// Whether any weight bears on it. If none does, it must be exactly 0.
    pub is_reached: bool,
}

/// What one query row sends back, for each key that it sees.
pub(crate) struct Shares {
    /// The weights after dropout.
    weights: Vec<f64>,
    /// The gradients of the finished scores, and so of a bias.
    pub scores: Vec<f64>,
    /// The gradients of the products of the query with the keys.
    products: Vec<f64>,
    sink: f64,
}

impl Problem {
    /// The gradients for a `dout` that is 0 outside of `rows`: those rows of dQ, and every
    /// `key_step`th row of dK and dV for the sequences and heads that they are in.
    pub fn expect_gradients(
        &self,
        dout: &Tensor,
        rows: &[Row],
        key_step: usize,
    ) -> ExpectedGradients {
        self.expect_gradients_with_dlse(dout, &Tensor::filled([1; 4], 0.0), rows, key_step)
    }

    /// As [`expect_gradients`](Self::expect_gradients), for a loss that depends on the LSE too.
    /// `dlse` is indexed as `dout` is, with rows of one value, and is 0 outside of `rows` too.
    pub fn expect_gradients_with_dlse(
        &self,
        dout: &Tensor,
        dlse: &Tensor,
        rows: &[Row],
        key_step: usize,
    ) -> ExpectedGradients {
        let group = |row: &Row| (row.sequence, self.kv_head(*row));
        let mut rows = rows.to_vec();
        rows.sort_by_key(group);
        let of_group = |rows| self.group_gradients([dout, dlse], rows, key_step);
        let groups: Vec<_> = rows.par_chunk_by(|a, b| group(a) == group(b)).map(of_group).collect();

        let mut all = ExpectedGradients::default();
        let mut dsinks = GradientRow::zeros([0; 3], self.heads());
        for (gradients, sink_shares) in groups {
            all.dq.extend(gradients.dq);
            all.dk.extend(gradients.dk);
            all.dv.extend(gradients.dv);
            for (head, [exact, unfused]) in sink_shares {
                dsinks.exact[head] += exact;
                dsinks.unfused[head] += unfused;
                dsinks.is_reached = true;
            }
        }
        all.dsinks.extend(self.sinks.is_some().then_some(dsinks));
        for row in [&mut all.dq, &mut all.dk, &mut all.dv, &mut all.dsinks].into_iter().flatten() {
            row.unfused.iter_mut().for_each(|sum| *sum = self.element.round(*sum));
        }
        all
    }

    /// The gradients from rows that read the same keys, and each row's head and share of `dsinks`.
    fn group_gradients(
        &self,
        [dout, dlse]: [&Tensor; 2],
        rows: &[Row],
        key_step: usize,
    ) -> (ExpectedGradients, Vec<(usize, [f64; 2])>) {
        let (sequence, kv_head) = (rows[0].sequence, self.kv_head(rows[0]));
        let zeros = |input: &Tensor| -> Vec<GradientRow> {
            let keys = (0..self.seq_k(sequence)).step_by(key_step);
            let indices = keys.map(|key| self.key_index(sequence, key, kv_head));
            indices.map(|index| GradientRow::zeros(index, input.shape()[3])).collect()
        };
        let mut sums =
            ExpectedGradients { dk: zeros(&self.k), dv: zeros(&self.v), ..<_>::default() };
        let mut sink_shares = Vec::new();
        for &row in rows {
            let index = self.query_index(row);
            let (query, dout) = (self.q.row(index), dout.row(index));
            let keys = self.visible_keys(row, self.window(row));
            let dweights: Vec<f64> = keys.iter().map(|key| dot(dout, key.value)).collect();
            let dlse = f64::from(dlse.row(index)[0]);
            let exact = self.shares(row, &keys, &dweights, dlse, |exact| exact);
            let unfused =
                self.shares(row, &keys, &dweights, dlse, |exact| self.element.round(exact));

            let mut dq = GradientRow::zeros(index, query.len());
            for (i, key) in keys.iter().enumerate() {
                let dproduct = [exact.products[i], unfused.products[i]];
                dq.add(dproduct, key.vector);
                if key.key % key_step == 0 {
                    sums.dk[key.key / key_step].add(dproduct, query);
                    sums.dv[key.key / key_step].add([exact.weights[i], unfused.weights[i]], dout);
                }
            }
            sums.dq.push(dq);
            sink_shares.push((row.head, [exact.sink, unfused.sink]));
        }
        (sums, sink_shares)
    }

    /// The chain rule, with `round` applied wherever unfused code would store a tensor.
    /// `dweights` are the gradients of the weights after dropout.
    pub(crate) fn shares(
        &self,
        row: Row,
        keys: &[Visible],
        dweights: &[f64],
        dlse: f64,
        round: impl Fn(f64) -> f64,
    ) -> Shares {
        let (weights, _) = self.weights(row, keys, &round);
        let after_dropout = |values: &[f64]| -> Vec<f64> {
            keys.iter().zip(values).map(|(key, &value)| round(round(value) * key.kept)).collect()
        };
        let dweights = after_dropout(dweights);
        let mean: f64 = weights.iter().zip(&dweights).map(|(weight, d)| weight * d).sum();
        // The LSE's derivative by a logit is that logit's weight.
        let mean = mean - dlse;
        let scale = self.scale();
        let scores: Vec<f64> =
            (0..keys.len()).map(|i| round(weights[i] * (dweights[i] - mean))).collect();
        let dproduct = |i: usize| {
            let mut dscore = scores[i];
            if let Some(tanh) = self.softcap_tanh(scale, keys[i].product, &round) {
                dscore = round(dscore * (1.0 - tanh * tanh));
            }
            round(dscore * scale)
        };
        Shares {
            weights: after_dropout(&weights),
            products: (0..keys.len()).map(dproduct).collect(),
            sink: weights.get(keys.len()).map_or(0.0, |weight| round(-weight * mean)),
            scores,
        }
    }
}

impl ExpectedGradients {
    /// The rows of each gradient, by its name.
    pub fn named(&self) -> [(&'static str, &[GradientRow]); 4] {
        [("dq", &self.dq), ("dk", &self.dk), ("dv", &self.dv), ("dsinks", &self.dsinks)]
    }
}

impl GradientRow {
    pub(crate) fn zeros(index: [usize; 3], columns: usize) -> Self {
        Self { index, exact: vec![0.0; columns], unfused: vec![0.0; columns], is_reached: false }
    }

    fn add(&mut self, [exact, unfused]: [f64; 2], vector: &[f32]) {
        self.is_reached = true;
        for (sums, factor) in [(&mut self.exact, exact), (&mut self.unfused, unfused)] {
            sums.iter_mut().zip(vector).for_each(|(sum, &x)| *sum += factor * f64::from(x));
        }
    }
}
