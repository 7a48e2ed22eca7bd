//! The forward pass, one row at a time.

use rayon::prelude::*;

use crate::{Problem, Row, Serving};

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
pub(crate) struct Visible<'a> {
    pub key: usize,
    pub vector: &'a [f32],
    pub value: &'a [f32],
    pub product: f64,
    /// What dropout multiplies its weight by.
    pub kept: f64,
}

impl Problem {
    /// Computes one row.
    pub fn expect(&self, row: Row) -> Expected {
        self.expect_in(&Serving::default(), row)
    }

    /// Computes one row of a serving step.
    pub fn expect_in(&self, serving: &Serving, row: Row) -> Expected {
        let (keys, v_descale) = self.descaled_keys(serving, row);
        let (out, lse) = self.attend(row, &keys, v_descale, |exact| exact);
        let (unfused, _) = self.attend(row, &keys, v_descale, |exact| self.element.round(exact));
        let largest = keys.iter().map(|key| key.product.abs()).fold(0.0, f64::max);
        Expected { row, out, lse, unfused, largest_product: largest * self.scale().abs() }
    }

    /// Computes many rows, on all cores.
    pub fn expect_rows(&self, rows: &[Row]) -> Vec<Expected> {
        rows.par_iter().map(|&row| self.expect(row)).collect()
    }

    pub(crate) fn scale(&self) -> f64 {
        self.scale.map_or((self.q.shape()[3] as f64).powf(-0.5), f64::from)
    }

    pub(crate) fn kv_head(&self, row: Row) -> usize {
        row.head / (self.heads() / self.k.shape()[2])
    }

    /// The keys that a row of a serving step sees, and what their stored values are multiplied by.
    pub(crate) fn descaled_keys(&self, serving: &Serving, row: Row) -> (Vec<Visible<'_>>, f64) {
        let mut keys = self.visible_keys(row, serving.keys(self, row));
        let [of_products, of_values] = self.descales(serving.fp8.as_ref(), row);
        keys.iter_mut().for_each(|key| key.product *= of_products);
        (keys, of_values)
    }

    /// Those of `keys` that the mask leaves.
    pub(crate) fn visible_keys(
        &self,
        row: Row,
        keys: impl Iterator<Item = usize>,
    ) -> Vec<Visible<'_>> {
        let query = self.q.row(self.query_index(row));
        let kv_head = self.kv_head(row);
        let is_shown = |&key: &usize| {
            self.mask.as_ref().is_none_or(|mask| mask.at(score_index(row, key)) != 0.0)
        };
        let visit = |key| {
            let index = self.key_index(row.sequence, key, kv_head);
            let (vector, value) = (self.k.row(index), self.v.row(index));
            let (product, kept) = (dot(query, vector), self.dropout_factor(row, key));
            Visible { key, vector, value, product, kept }
        };
        keys.filter(is_shown).map(visit).collect()
    }

    /// The output and the LSE, with `round` applied wherever unfused code would store a tensor.
    fn attend(
        &self,
        row: Row,
        keys: &[Visible],
        v_descale: f64,
        round: impl Fn(f64) -> f64,
    ) -> (Vec<f64>, f64) {
        let (weights, lse) = self.weights(row, keys, &round);
        let mut out = vec![0.0; self.v.shape()[3]];
        for (key, weight) in keys.iter().zip(weights) {
            let weight = round(weight * key.kept);
            for (sum, &value) in out.iter_mut().zip(key.value) {
                *sum += weight * f64::from(value);
            }
        }
        (out.into_iter().map(|sum| round(sum * v_descale)).collect(), lse)
    }

    /// The softmax of the keys and then of any sink, and the LSE.
    pub(crate) fn weights(
        &self,
        row: Row,
        keys: &[Visible],
        round: impl Fn(f64) -> f64,
    ) -> (Vec<f64>, f64) {
        let mut logits = self.scores(row, keys, &round);
        logits.extend(self.sinks.as_ref().map(|sinks| f64::from(sinks[row.head])));
        let (weights, lse) = softmax(&logits);
        (weights.into_iter().map(round).collect(), lse)
    }

    /// `tanh(score / softcap)`, if there is a softcap.
    pub(crate) fn softcap_tanh(
        &self,
        scale: f64,
        product: f64,
        round: impl Fn(f64) -> f64,
    ) -> Option<f64> {
        let softcap = f64::from(self.softcap?);
        Some(round(round(round(scale * round(product)) / softcap).tanh()))
    }

    fn scores(&self, row: Row, keys: &[Visible], round: impl Fn(f64) -> f64) -> Vec<f64> {
        let (scale, position) = (self.scale(), self.position(row));
        let score = |&Visible { key, product, .. }: &Visible| {
            let mut score = match self.softcap.zip(self.softcap_tanh(scale, product, &round)) {
                Some((softcap, tanh)) => round(f64::from(softcap) * tanh),
                None => round(scale * round(product)),
            };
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

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f64 {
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
