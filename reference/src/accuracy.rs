//! How close a result must be to float64.

use std::fmt;

use crate::{Element, Expected, Problem, Row};

/// A rule for how far a result may be from float64.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    /// Twice the largest error of the unfused computation, plus one rounding step of the largest
    /// output, plus 1e-5; four rounding steps where the unfused result is not finite.
    Unfused,
    /// `allclose`, with this as both the absolute and the relative tolerance.
    AllClose(f64),
}

/// What one row of a result is.
#[derive(Clone, Debug)]
pub struct Actual {
    /// The output.
    pub out: Vec<f32>,
    /// The LSE.
    pub lse: f32,
}

/// How a result compares with float64.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Accuracy {
    /// The largest error of an output; infinite if one is NaN.
    pub out_error: f64,
    /// The largest error of an LSE.
    pub lse_error: f64,
    /// The largest error of an output, as a share of what the bound allows.
    pub share_of_bound: f64,
    /// How many values are out of bounds.
    pub mismatches: usize,
    /// The first of them.
    pub first_mismatch: Option<Mismatch>,
}

/// A value that is too far from float64.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mismatch {
    /// Its row.
    pub row: Row,
    /// What it is in that row.
    pub quantity: Quantity,
    /// The value.
    pub got: f64,
    /// Float64's value.
    pub expected: f64,
    /// The error that would have passed.
    pub allowed: f64,
}

/// One of the values that belong to a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantity {
    /// This column of the output.
    Out(usize),
    /// The LSE.
    Lse,
}

impl Problem {
    /// Compares each `expected` row with the result in the same place of `actual`. A NaN on either
    /// side fails.
    pub fn compare(&self, expected: &[Expected], actual: &[Actual], bound: Bound) -> Accuracy {
        assert_eq!(expected.len(), actual.len(), "one result for each expected row");
        let unfused_bound = unfused_bound(self.element, expected);
        let mut accuracy = Accuracy::default();
        for (exact @ &Expected { row, .. }, actual) in expected.iter().zip(actual) {
            assert_eq!(exact.out.len(), actual.out.len(), "columns of the output");
            let sees_nothing = exact.lse == f64::NEG_INFINITY;
            for (column, (&got, &expected)) in actual.out.iter().zip(&exact.out).enumerate() {
                let allowed = match bound {
                    _ if sees_nothing => 0.0,
                    Bound::Unfused => unfused_bound,
                    Bound::AllClose(tolerance) => tolerance * (1.0 + expected.abs()),
                };
                let quantity = Quantity::Out(column);
                accuracy.record(Mismatch { row, quantity, got: got.into(), expected, allowed });
            }
            let allowed = match bound {
                _ if sees_nothing => 0.0,
                Bound::Unfused => self.lse_bound(exact),
                Bound::AllClose(tolerance) => tolerance * (1.0 + exact.lse.abs()),
            };
            let (quantity, got) = (Quantity::Lse, actual.lse.into());
            accuracy.record(Mismatch { row, quantity, got, expected: exact.lse, allowed });
        }
        accuracy
    }

    /// What `f32` scores allow, and with a softcap the hardware's `tanh`, which is good to 2⁻¹¹.
    /// This is far tighter than the output's bound, so it shows one key too many or too few.
    fn lse_bound(&self, exact: &Expected) -> f64 {
        let capped = self.softcap.map_or(0.0, |softcap| exact.largest_product.min(softcap.into()));
        1e-4 + 1e-5 * exact.lse.abs().max(exact.largest_product) + capped / 1024.0
    }
}

fn unfused_bound(element: Element, expected: &[Expected]) -> f64 {
    let values = || expected.iter().flat_map(|row| row.out.iter().zip(&row.unfused));
    let step = element.step(values().map(|(exact, _)| exact.abs()).fold(0.0, f64::max));
    let unfused_error =
        values().map(|(&exact, &unfused)| error(unfused, exact)).fold(0.0, f64::max);
    1e-5 + if unfused_error.is_finite() { 2.0 * unfused_error + step } else { 4.0 * step }
}

/// The distance between two values: 0 between equal infinities, and infinite if either is NaN.
fn error(got: f64, expected: f64) -> f64 {
    match (got - expected).abs() {
        _ if got == expected => 0.0,
        distance if distance.is_nan() => f64::INFINITY,
        distance => distance,
    }
}

impl Accuracy {
    fn record(&mut self, value: Mismatch) {
        let error = error(value.got, value.expected);
        if value.quantity == Quantity::Lse {
            self.lse_error = self.lse_error.max(error);
        } else {
            self.out_error = self.out_error.max(error);
            self.share_of_bound = self.share_of_bound.max(error / value.allowed);
        }
        if error > value.allowed || error.is_infinite() {
            self.mismatches += 1;
            self.first_mismatch.get_or_insert(value);
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sequence {}, query {}, head {}", self.sequence, self.query, self.head)
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.quantity {
            Quantity::Out(column) => write!(f, "out at {}, column {column}", self.row)?,
            Quantity::Lse => write!(f, "lse at {}", self.row)?,
        }
        let (got, expected) = (self.got as f32, self.expected as f32);
        write!(f, ": got {got:?}, expected {expected:?} within {:.1e}", self.allowed)
    }
}
