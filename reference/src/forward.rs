//! The forward pass, one row at a time.

use rayon::prelude::*;

use crate::{Problem, Row};

/// What one row of the result should be.
#[derive(Clone, Debug)]
pub struct Expected {
    /// Which row.
    pub row: Row,
    /// The output in float64.
    pub out: Vec<f64>,
    /// The natural logarithm of the softmax's denominator, in float64.
    pub lse: f64,
    /// The output when every step's result is rounded to the input's type.
    pub unfused: Vec<f64>,
    /// The largest magnitude of a scaled product, which sets how much rounding a score suffers.
    pub largest_product: f64,
}

/// A key that a query sees.
struct Visible<'a> {
    key: usize,
    product: f64,
    value: &'a [f32],
}

impl Problem {
    /// Computes one row.
    pub fn expect(&self, row: Row) -> Expected {
        let keys = self.visible_keys(row);
        let (out, lse) = self.attend(row, &keys, |exact| exact);
        let (unfused, _) = self.attend(row, &keys, |exact| self.element.round(exact));
        let largest = keys.iter().map(|key| key.product.abs()).fold(0.0, f64::max);
        Expected { row, out, lse, unfused, largest_product: largest * self.scale().abs() }
    }

    /// Computes many rows, on all cores.
    pub fn expect_rows(&self, rows: &[Row]) -> Vec<Expected> {
        rows.par_iter().map(|&row| self.expect(row)).collect()
    }

    fn scale(&self) -> f64 {
        self.scale.map_or((self.q.shape()[3] as f64).powf(-0.5), f64::from)
    }

    fn visible_keys(&self, row: Row) -> Vec<Visible<'_>> {
        let query = self.q.row(self.query_index(row));
        let kv_head = row.head / (self.heads() / self.k.shape()[2]);
        let kept = |&key: &usize| {
            self.mask.as_ref().is_none_or(|mask| mask.at(score_index(row, key)) != 0.0)
        };
        let visit = |key| {
            let index = self.key_index(row.sequence, key, kv_head);
            Visible { key, product: dot(query, self.k.row(index)), value: self.v.row(index) }
        };
        self.window(row).filter(kept).map(visit).collect()
    }

    /// The output and the LSE, with `round` applied wherever unfused code would store a tensor.
    fn attend(&self, row: Row, keys: &[Visible], round: impl Fn(f64) -> f64) -> (Vec<f64>, f64) {
        let mut logits = self.scores(row, keys, &round);
        logits.extend(self.sinks.as_ref().map(|sinks| f64::from(sinks[row.head])));
        let (weights, lse) = softmax(&logits);

        let mut out = vec![0.0; self.v.shape()[3]];
        for (key, weight) in keys.iter().zip(weights) {
            let weight = round(weight);
            for (sum, &value) in out.iter_mut().zip(key.value) {
                *sum += weight * f64::from(value);
            }
        }
        (out.into_iter().map(round).collect(), lse)
    }

    fn scores(&self, row: Row, keys: &[Visible], round: impl Fn(f64) -> f64) -> Vec<f64> {
        let (scale, position) = (self.scale(), self.position(row));
        let score = |&Visible { key, product, .. }: &Visible| {
            let mut score = round(scale * round(product));
            if let Some(softcap) = self.softcap.map(f64::from) {
                score = round(softcap * round(round(score / softcap).tanh()));
            }
            if let Some(slopes) = &self.slopes {
                let slope = f64::from(slopes.at([0, 0, row.sequence, row.head]));
                score = round(score - slope * position.abs_diff(key as i64) as f64);
            }
            if let Some(bias) = &self.bias {
                score = round(score + f64::from(bias.at(score_index(row, key))));
            }
            score
        };
        keys.iter().map(score).collect()
    }
}

fn score_index(row: Row, key: usize) -> [usize; 4] {
    [row.sequence, row.head, row.query, key]
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// The weights and the LSE. Where no logit is above -inf, they are 0 and -inf.
fn softmax(logits: &[f64]) -> (Vec<f64>, f64) {
    if logits.iter().all(|&logit| logit == f64::NEG_INFINITY) {
        return (vec![0.0; logits.len()], f64::NEG_INFINITY);
    }
    let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let powers: Vec<f64> = logits.iter().map(|logit| (logit - largest).exp()).collect();
    let sum: f64 = powers.iter().sum();
    (powers.into_iter().map(|power| power / sum).collect(), largest + sum.ln())
}
