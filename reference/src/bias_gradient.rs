//! The gradient of a bias: that of each score, summed over the axes along which it is broadcast.

use std::collections::BTreeMap;

use rayon::prelude::*;

use crate::forward::dot;
use crate::{GradientRow, Problem, Row, Tensor};

impl Problem {
    /// The rows of the bias's gradient that `rows` bear on, by sequence, head and query. The
    /// arguments are those of [`expect_gradients_with_dlse`](Self::expect_gradients_with_dlse).
    pub fn expect_bias_gradient(
        &self,
        dout: &Tensor,
        dlse: &Tensor,
        rows: &[Row],
    ) -> Vec<GradientRow> {
        let shape = self.bias.as_ref().expect("the problem has a bias").shape();
        let along = |axis: usize, index| if shape[axis] == 1 { 0 } else { index };
        let mut groups = BTreeMap::<_, Vec<Row>>::new();
        for &row in rows {
            let index = [along(0, row.sequence), along(1, row.head), along(2, row.query)];
            groups.entry(index).or_default().push(row);
        }
        let sum_of = |(index, rows): ([usize; 3], Vec<Row>)| {
            let mut sum = GradientRow::zeros(index, shape[3]);
            for row in rows {
                let (at, keys) = (self.query_index(row), self.visible_keys(row, self.window(row)));
                let dweights: Vec<f64> =
                    keys.iter().map(|key| dot(dout.row(at), key.value)).collect();
                let dlse = f64::from(dlse.row(at)[0]);
                let exact = self.shares(row, &keys, &dweights, dlse, |exact| exact);
                let unfused = self.shares(row, &keys, &dweights, dlse, |x| self.element.round(x));
                for (i, key) in keys.iter().enumerate() {
                    sum.exact[along(3, key.key)] += exact.scores[i];
                    sum.unfused[along(3, key.key)] += unfused.scores[i];
                    sum.is_reached = true;
                }
            }
            sum.unfused.iter_mut().for_each(|sum| *sum = self.element.round(*sum));
            sum
        };
        groups.into_par_iter().map(sum_of).collect()
    }
}
