//! How close a result must be to float64.

use std::fmt;

use rayon::prelude::*;

use crate::forward::Visible;
use crate::{Element, Expected, GradientRow, Problem, Row, Serving};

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
    /// The largest error of an output or a gradient; infinite if one is NaN.
    pub out_error: f64,
    /// The largest error of an LSE.
    pub lse_error: f64,
    /// That of an output or a gradient, as a share of what the bound allows.
    pub share_of_bound: f64,
    /// How many values are out of bounds.
    pub mismatches: usize,
    /// The first of them.
    pub first_mismatch: Option<Mismatch>,
}

/// A value that is too far from float64.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mismatch {
    /// Which value it is.
    pub place: Place,
    /// The value.
    pub got: f64,
    /// Float64's value.
    pub expected: f64,
    /// The error that would have passed.
    pub allowed: f64,
}

/// One value of a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// A row and a column of the output.
    Out(Row, usize),
    /// The LSE of a row.
    Lse(Row),
    /// The name of a gradient, and an index in it.
    Gradient(&'static str, [usize; 4]),
}

impl Problem {
    /// Compares each `expected` row with the result in the same place of `actual`. A NaN on either
    /// side fails.
    pub fn compare(&self, expected: &[Expected], actual: &[Actual], bound: Bound) -> Accuracy {
        self.compare_with_slack(expected, actual, bound, &[])
    }

    /// As [`compare`](Self::compare), for a result of FP8 tensor cores, whose weights are e4m3 too.
    /// [`Bound::Unfused`] is widened by what that rounding can cost each value.
    pub fn compare_fp8(
        &self,
        serving: &Serving,
        expected: &[Expected],
        actual: &[Actual],
    ) -> Accuracy {
        let slack: Vec<_> =
            expected.par_iter().map(|exact| self.fp8_slack(serving, exact)).collect();
        self.compare_with_slack(expected, actual, Bound::Unfused, &slack)
    }

    /// A weight is off by up to a sixteenth, at random, or is lost if it is faint. Sums of 8-bit
    /// products keep fewer bits than `f32`.
    fn fp8_slack(&self, serving: &Serving, exact: &Expected) -> Slack {
        const FAINT: f64 = 1.0 / 65_536.0;
        let (keys, v_descale) = self.descaled_keys(serving, exact.row);
        let (weights, _) = self.weights(exact.row, &keys, |exact| exact);
        let faint = FAINT * weights.iter().take(keys.len()).copied().fold(0.0, f64::max);
        let of_column = |column: usize| {
            let (mut squares, mut steady) = (0.0, 0.0);
            for (key, &weight) in keys.iter().zip(&weights) {
                let term = (weight * key.kept * v_descale * f64::from(key.value[column])).abs();
                squares += term * term;
                steady += if weight < faint { term } else { 0.005 * term };
            }
            f64::sqrt(squares) / 4.0 + steady
        };
        let out = (0..exact.out.len()).map(of_column).collect();
        Slack { out, lse: self.fp8_score_slack(serving, exact.row, &keys) }
    }

    /// Each term of a score is cut off 13 bits below the largest term or sum before it, which costs
    /// it about an eighth of such a step.
    fn fp8_score_slack(&self, serving: &Serving, row: Row, keys: &[Visible]) -> f64 {
        const CUT: f64 = 1.0 / 65_536.0;
        let query = self.q.row(self.query_index(row));
        let peak = |key: &Visible| {
            let terms = query.iter().zip(key.vector).map(|(&q, &k)| f64::from(q * k));
            let add = |(sum, peak): (f64, f64), term: f64| {
                (sum + term, peak.max(term.abs()).max((sum + term).abs()))
            };
            terms.fold((0.0, 0.0), add).1
        };
        let [descale, _] = self.descales(serving.fp8.as_ref(), row);
        let largest = keys.iter().map(peak).fold(0.0, f64::max);
        CUT * query.len() as f64 * largest * (descale * self.scale()).abs()
    }

    /// `slack` has an entry for each row, or none at all.
    fn compare_with_slack(
        &self,
        expected: &[Expected],
        actual: &[Actual],
        bound: Bound,
        slack: &[Slack],
    ) -> Accuracy {
        assert_eq!(expected.len(), actual.len(), "one result for each expected row");
        let unfused_bound =
            OUTPUT.allowed(self.element, expected.iter().map(|row| (&row.out, &row.unfused)));
        let mut accuracy = Accuracy::default();
        for (nth, (exact @ &Expected { row, .. }, actual)) in
            expected.iter().zip(actual).enumerate()
        {
            let slack = slack.get(nth);
            assert_eq!(exact.out.len(), actual.out.len(), "columns of the output");
            let sees_nothing = exact.lse == f64::NEG_INFINITY;
            for (column, (&got, &expected)) in actual.out.iter().zip(&exact.out).enumerate() {
                let allowed = match bound {
                    _ if sees_nothing => 0.0,
                    Bound::Unfused => unfused_bound + slack.map_or(0.0, |slack| slack.out[column]),
                    Bound::AllClose(tolerance) => tolerance * (1.0 + expected.abs()),
                };
                let place = Place::Out(row, column);
                accuracy.record(Mismatch { place, got: got.into(), expected, allowed });
            }
            let allowed = match bound {
                _ if sees_nothing => 0.0,
                Bound::Unfused => self.lse_bound(exact) + slack.map_or(0.0, |slack| slack.lse),
                Bound::AllClose(tolerance) => tolerance * (1.0 + exact.lse.abs()),
            };
            let (place, got) = (Place::Lse(row), actual.lse.into());
            accuracy.record(Mismatch { place, got, expected: exact.lse, allowed });
        }
        accuracy
    }

    /// Compares the `expected` rows of the gradient called `name` with those of `actual`, and adds
    /// the outcome to `accuracy`. The bound is three times the largest error of the unfused
    /// computation, plus one rounding step of the largest value, plus 2e-4.
    pub fn compare_gradient(
        &self,
        name: &'static str,
        expected: &[GradientRow],
        actual: &[Vec<f32>],
        accuracy: &mut Accuracy,
    ) {
        assert_eq!(expected.len(), actual.len(), "one result for each expected row");
        let bound =
            GRADIENT.allowed(self.element, expected.iter().map(|row| (&row.exact, &row.unfused)));
        for (row @ &GradientRow { index: [a, b, c], .. }, actual) in expected.iter().zip(actual) {
            assert_eq!(row.exact.len(), actual.len(), "columns of {name}");
            let allowed = if row.is_reached { bound } else { 0.0 };
            for (column, (&got, &expected)) in actual.iter().zip(&row.exact).enumerate() {
                let place = Place::Gradient(name, [a, b, c, column]);
                accuracy.record(Mismatch { place, got: got.into(), expected, allowed });
            }
        }
    }

    /// What `f32` scores allow, and with a softcap the hardware's `tanh`, which is good to 2⁻¹¹.
    /// This is far tighter than the output's bound, so it shows one key too many or too few.
    fn lse_bound(&self, exact: &Expected) -> f64 {
        let capped = self.softcap.map_or(0.0, |softcap| exact.largest_product.min(softcap.into()));
        1e-4 + 1e-5 * exact.lse.abs().max(exact.largest_product) + capped / 1024.0
    }
}

/// What one row may be off by, on top of the bound for 16 bits.
struct Slack {
    out: Vec<f64>,
    lse: f64,
}

/// How much worse than the unfused computation a result may be.
struct Margin {
    times: f64,
    floor: f64,
}

const OUTPUT: Margin = Margin { times: 2.0, floor: 1e-5 };
const GRADIENT: Margin = Margin { times: 3.0, floor: 2e-4 };

impl Margin {
    /// The error that passes, given each row in float64 and from the unfused computation.
    fn allowed<'a>(
        &self,
        element: Element,
        rows: impl Iterator<Item = (&'a Vec<f64>, &'a Vec<f64>)>,
    ) -> f64 {
        let (mut largest, mut unfused_error) = (0f64, 0f64);
        for (&exact, &unfused) in rows.flat_map(|(exact, unfused)| exact.iter().zip(unfused)) {
            largest = largest.max(exact.abs());
            unfused_error = unfused_error.max(error(unfused, exact));
        }
        let step = element.step(largest);
        self.floor
            + if unfused_error.is_finite() { self.times * unfused_error + step } else { 4.0 * step }
    }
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
        if let Place::Lse(_) = value.place {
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
        match self.place {
            Place::Out(row, column) => write!(f, "out at {row}, column {column}")?,
            Place::Lse(row) => write!(f, "lse at {row}")?,
            Place::Gradient(name, index) => write!(f, "{name} at {index:?}")?,
        }
        let (got, expected) = (self.got as f32, self.expected as f32);
        write!(f, ": got {got:?}, expected {expected:?} within {:.1e}", self.allowed)
    }
}
