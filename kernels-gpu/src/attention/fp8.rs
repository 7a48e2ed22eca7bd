//! The softmax for weights of e4m3, which span only 17 octaves.
//!
//! Against a row's running maximum, one large score would flush a long tail of small ones to zero.
//! So each block of keys has a reference of its own, which gives its largest weight exactly 2⁸. The
//! row's sums, which are `f32` and have the range, follow that reference both up and down.

use core::f32::consts::{LN_2, LOG2_E};
use core::ops::Range;

use super::mask::VisibleColumns;
use super::{Epilogue, RowTotal, Work, query_rows};
use crate::abi::{E4M3_MAX, Forward};
use crate::isa::math::{abs, exp2, fma, max, neg, recip, tanh};
use crate::isa::wgmma::pin;
use crate::tile::{Accumulator, Extent, Rounded, Rows, per_row, quad_reduce};

/// The base-2 exponent of a block's largest weight.
const TOP: f32 = 8.0;
/// How far a reference may fall below the row's largest, in octaves. It bounds the growth of the sums.
const DEEPEST_FALL: f32 = 32.0;
/// Below this, an exponent is rounded too finely to take the largest weight out of range.
const COARSE: f32 = (1 << 23) as f32;

/// What a thread keeps about its two query rows while its warp goes through their keys.
/// The whole warp must call each function together.
pub struct Fp8Attention<'a> {
    params: &'a Forward,
    visible: VisibleColumns,
    /// The keys whose products need neither a mask nor scaling before they are searched.
    plain_keys: Range<i32>,
    /// What turns a product of the stored Q and K into a base-2 exponent, before any softcap.
    rate: f32,
    /// Whether the largest product is the largest score, and the rate can wait until that is found.
    is_plain: bool,
    /// The exponent that had weight 1 in the last block. Always finite.
    reference: Rows<f32>,
    /// The lowest that the next may be.
    floor: Rows<f32>,
    /// The sum of this thread's weights; its quad has the rest.
    sum: Rows<f32>,
}

/// A block of keys on its way from scores to weights, in steps that a kernel can spread between its others.
pub struct Weighing<N: Extent> {
    /// The scores, then their base-2 exponents, and then their weights.
    values: Accumulator<N>,
    /// A score times this, less its row's reference, is its exponent.
    rate: f32,
    reference: Rows<f32>,
    /// The sum of this thread's weights so far.
    sums: Rows<f32>,
    /// What the block's rows of V are multiplied by.
    pub weights: Rounded<N>,
    /// What each row's output so far must be multiplied by, before those are added to it.
    pub factors: Rows<f32>,
}

impl<N: Extent> Weighing<N> {
    /// Turns all scores into exponents, and [weighs](Self::weigh) the first `keys`.
    pub fn start(&mut self, keys: u32) {
        let (rate, reference) = (self.rate, self.reference);
        self.values.for_each(|at, value| *value = fma(*value, rate, neg(reference[at.row])));
        self.weigh(0..keys);
    }

    /// Turns the exponents of `keys`, whole blocks of 16, into weights. Adds those up, and rounds them.
    pub fn weigh(&mut self, keys: Range<u32>) {
        self.values.for_each(|at, value| {
            if keys.contains(&at.column_offset()) {
                *value = exp2(*value);
                self.sums[at.row] += *value;
            }
        });
        // Left free, the compiler puts the additions off, and keeps all the weights in registers.
        self.sums.iter_mut().for_each(pin);
        for block in keys.start / 16..keys.end / 16 {
            self.weights.round(block as usize, &self.values);
        }
    }

    /// A number that is known once the weights so far are.
    pub fn progress(&self) -> f32 {
        self.sums[0] + self.sums[1]
    }

    /// As [`Accumulator::pin`], for the exponents of `keys`.
    pub fn pin(&mut self, keys: Range<u32>) {
        self.values.for_each(|at, value| {
            if keys.contains(&at.column_offset()) {
                pin(value);
            }
        });
    }
}

/// A block's scores, with the largest of each row.
pub struct Searched<N: Extent> {
    scores: Accumulator<N>,
    largest: Rows<f32>,
}

impl<'a> Fp8Attention<'a> {
    /// Starts on the 16 rows of `work` from `first_row` on. Earlier kernels must have finished.
    pub fn new(params: &'a Forward, work: &Work, first_row: u32) -> Self {
        let problem = &params.problem;
        let rows = query_rows(&params.schedule, work, first_row);
        let [q_descale, k_descale, _] = problem.descales.of(work.sequence, work.kv_head(problem));
        let rate = problem.scale * LOG2_E * q_descale * k_descale;
        let largest_exponent = rate * (E4M3_MAX * E4M3_MAX) * problem.dim_qk as f32;
        let is_plain =
            (rate > 0.0) & (largest_exponent < COARSE) & (problem.modifiers.softcap == 0.0);
        let visible = VisibleColumns::new(&problem.window, work, rows);
        let seen = visible.seen_by_all();
        Self {
            params,
            visible,
            plain_keys: seen.start..if is_plain { seen.end } else { 0 },
            rate,
            is_plain,
            reference: [f32::MIN; 2],
            floor: [f32::MIN; 2],
            sum: [0.0; 2],
        }
    }

    /// Masks the products of the rows with the keys from `first_key` on, and finds the largest.
    pub fn search<N: Extent>(&self, mut products: Accumulator<N>, first_key: u32) -> Searched<N> {
        let Range { start, end } = self.plain_keys;
        if (start > first_key as i32) | (end < (first_key + N::LEN) as i32) {
            if !self.is_plain {
                self.scale_and_cap(&mut products);
            }
            self.visible.hide_others(&mut products, first_key);
        }
        Searched { largest: products.row_max_by_bits(), scores: products }
    }

    /// Gives a block its reference.
    pub fn refer<N: Extent>(&mut self, Searched { scores, largest }: Searched<N>) -> Weighing<N> {
        let (rate, earlier) = (if self.is_plain { self.rate } else { 1.0 }, self.reference);
        self.reference = per_row(|row| {
            let top = largest[row] * rate;
            max(if abs(top) < COARSE { top - TOP } else { top }, self.floor[row])
        });
        self.floor = per_row(|row| max(self.floor[row], self.reference[row] - DEEPEST_FALL));
        let factors = per_row(|row| exp2(earlier[row] - self.reference[row]));
        let (reference, weights) = (self.reference, Rounded::zero());
        // Adding to -0, unlike 0, takes no instruction.
        Weighing { values: scores, rate, reference, sums: [-0.0; 2], weights, factors }
    }

    /// Counts in a `block` that has been weighed to its end.
    pub fn count<N: Extent>(&mut self, block: &Weighing<N>) {
        self.sum = per_row(|row| fma(self.sum[row], block.factors[row], block.sums[row]));
        self.sum.iter_mut().for_each(pin);
    }

    /// Ends the softmax, and writes the LSE. `work` and `first_row` are those given to
    /// [`new`](Self::new).
    pub fn finish(self, work: &Work, first_row: u32) -> Epilogue<'a> {
        let Forward { problem, schedule, .. } = self.params;
        let [.., v_descale] = problem.descales.of(work.sequence, work.kv_head(problem));
        let totals = || {
            per_row(|row| {
                let sum = quad_reduce(self.sum[row], |a, b| a + b);
                let total = RowTotal { reference: self.reference[row] * LN_2, sum, unit: 1.0 };
                // The zeros of a row that saw no key must not become NaN.
                (recip(if sum == 0.0 { 1.0 } else { sum }), total)
            })
        };
        Epilogue::new(self.params, work, query_rows(schedule, work, first_row), totals)
            .scaled(v_descale)
    }

    /// Turns products into base-2 exponents.
    fn scale_and_cap<N: Extent>(&self, products: &mut Accumulator<N>) {
        let cap = self.params.problem.modifiers.softcap * LOG2_E;
        if cap == 0.0 {
            return products.scale_rows([self.rate; 2]);
        }
        let inner = self.rate * recip(cap);
        products.for_each(|_, product| *product = cap * tanh(*product * inner));
    }
}
