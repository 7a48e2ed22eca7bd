//! The scales of e4m3 inputs.

use super::{Epilogue, Work};
use crate::abi::{Descales, Problem, View};
use crate::isa::global::Word;
use crate::tile::{Accumulator, Extent, Rows, per_row};

impl Descales {
    /// Those of Q, K and V in one sequence and KV head.
    pub fn of(&self, sequence: u32, kv_head: u32) -> [f32; 3] {
        let read = |view: &View| match view.address {
            0 => 1.0,
            // SAFETY: the host checked that there is one for each sequence and KV head.
            _ => unsafe { f32::load(view.at(sequence, 0, kv_head)) },
        };
        [read(&self.q), read(&self.k), read(&self.v)]
    }
}

/// What a kernel that widens its cache does about a tile's scales. They are applied in `f32`, to the
/// results of the products, so they cost no accuracy and may have any sign.
#[derive(Clone, Copy)]
pub struct Descale {
    /// A constant: without it, the rest does nothing.
    is_on: bool,
    of_products: Rows<f32>,
    of_output: f32,
}

impl Descale {
    /// Reads the scales of `work`, if the kernel has any.
    pub fn new(is_on: bool, problem: &Problem, work: &Work) -> Self {
        let [q, k, v] = if is_on {
            problem.descales.of(work.sequence, work.kv_head(problem))
        } else {
            [1.0; 3]
        };
        Self { is_on, of_products: [q * k; 2], of_output: v }
    }

    /// For queries whose rows must also be multiplied by these `factors`.
    pub fn with_rows(self, factors: Rows<f32>) -> Self {
        Self { of_products: per_row(|row| self.of_products[row] * factors[row]), ..self }
    }

    /// Turns the products of stored queries and keys into those of the real ones.
    pub fn products<N: Extent>(self, products: &mut Accumulator<N>) {
        if self.is_on {
            products.scale_rows(self.of_products);
        }
    }

    /// Makes `epilogue` do the same for a sum of stored values.
    pub fn output(self, epilogue: Epilogue) -> Epilogue {
        if self.is_on { epilogue.scaled(self.of_output) } else { epilogue }
    }
}
