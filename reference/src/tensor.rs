//! Four-dimensional arrays on the host.

use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use crate::Element;

/// Random tensors repeat after this many values. It is prime, so no stride falls in step with it.
const RANDOM_PERIOD: usize = 262_139;

/// Values in row-major order, held as `f32`, which represents both 16-bit types exactly.
///
/// An axis of length 1 broadcasts: any index reads its one entry. A tensor may be a shorter run of
/// values repeated, so that a huge input costs neither time nor memory. Clones share their values.
#[derive(Clone, Debug)]
pub struct Tensor {
    shape: [usize; 4],
    /// One period, and after it as much of the next as keeps every row in one piece.
    values: Arc<Vec<f32>>,
    period: usize,
    /// How far apart rows are in those values.
    row_stride: usize,
}

impl Tensor {
    /// A tensor of exactly these values.
    pub fn new(shape: [usize; 4], values: Vec<f32>) -> Self {
        assert_eq!(values.len(), shape.iter().product(), "values for shape {shape:?}");
        Self { shape, period: values.len(), values: Arc::new(values), row_stride: shape[3] }
    }

    /// A tensor whose value at each index is `value(index)`.
    pub fn from_fn(shape: [usize; 4], mut value: impl FnMut([usize; 4]) -> f32) -> Self {
        let mut values = Vec::with_capacity(shape.iter().product());
        for [a, b, c] in row_indices(shape) {
            values.extend((0..shape[3]).map(|column| value([a, b, c, column])));
        }
        Self::new(shape, values)
    }

    /// A tensor of one value.
    pub fn filled(shape: [usize; 4], value: f32) -> Self {
        Self::repeating(shape, vec![value])
    }

    /// Unit normal values, rounded to `element`.
    pub fn normal(shape: [usize; 4], element: Element, seed: u64) -> Self {
        let random = SmallRng::seed_from_u64(seed).sample_iter(StandardNormal);
        let period = shape.iter().product::<usize>().min(RANDOM_PERIOD);
        Self::repeating(shape, random.map(|x| element.round(x) as f32).take(period).collect())
    }

    /// These values over and over, in row-major order.
    pub fn repeating(shape: [usize; 4], run: Vec<f32>) -> Self {
        let values = run.iter().copied().cycle().take(run.len() + shape[3]).collect();
        Self { shape, period: run.len(), values: Arc::new(values), row_stride: shape[3] }
    }

    /// The first `count` values of each row, without a copy. It has no [`period`](Self::period).
    pub fn first_columns(&self, count: usize) -> Self {
        let [a, b, c, columns] = self.shape;
        assert!(count <= columns, "{count} columns of {columns}");
        Self { shape: [a, b, c, count], ..self.clone() }
    }

    /// The length of each axis.
    pub fn shape(&self) -> [usize; 4] {
        self.shape
    }

    /// The values that, repeated as often as it takes, fill the tensor in row-major order.
    pub fn period(&self) -> &[f32] {
        assert_eq!(self.row_stride, self.shape[3], "the rows have gaps");
        &self.values[..self.period]
    }

    /// The index of every row, in order.
    pub fn row_indices(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        row_indices(self.shape)
    }

    /// The values along the last axis.
    pub fn row(&self, index: [usize; 3]) -> &[f32] {
        &self.values[self.row_start(index) % self.period.max(1)..][..self.shape[3]]
    }

    /// The values along the last axis, to change.
    pub fn row_mut(&mut self, index: [usize; 3]) -> &mut [f32] {
        let len = self.shape.iter().product();
        if self.row_stride != self.shape[3] {
            *self = Self::from_fn(self.shape, |index| self.at(index));
        } else if self.period < len {
            *self =
                Self::new(self.shape, self.period().iter().copied().cycle().take(len).collect());
        }
        let start = self.row_start(index);
        &mut Arc::make_mut(&mut self.values)[start..][..self.shape[3]]
    }

    /// One value.
    pub fn at(&self, [a, b, c, column]: [usize; 4]) -> f32 {
        self.row([a, b, c])[self.broadcast(3, column)]
    }

    /// The tensor with `change` applied to every value.
    pub fn map(&self, change: impl Fn(f32) -> f32) -> Self {
        Self { values: Arc::new(self.values.iter().copied().map(change).collect()), ..*self }
    }

    fn row_start(&self, index: [usize; 3]) -> usize {
        let [a, b, c] = [0, 1, 2].map(|axis| self.broadcast(axis, index[axis]));
        ((a * self.shape[1] + b) * self.shape[2] + c) * self.row_stride
    }

    fn broadcast(&self, axis: usize, index: usize) -> usize {
        if self.shape[axis] == 1 {
            return 0;
        }
        assert!(index < self.shape[axis], "index {index} on axis {axis} of {:?}", self.shape);
        index
    }
}

fn row_indices([a, b, c, _]: [usize; 4]) -> impl Iterator<Item = [usize; 3]> {
    (0..a * b * c).map(move |row| [row / (b * c), row / c % b, row % c])
}
