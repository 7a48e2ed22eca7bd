//! What must hold of a result.

use anyhow::{Result, bail, ensure};
use flashcore_reference::{Accuracy, Actual, Bound, Expected, Fp8, Problem, Row, Tensor};

use crate::workload::{Inputs, Layout, Operands, Oracle, Results, side_by_side};

/// The expected rows that `keep` accepts are within `bound`.
pub fn accurate(
    oracle: &Oracle,
    results: &Results,
    bound: Bound,
    keep: impl Fn(&Expected) -> bool,
) -> Result<Accuracy> {
    let problem = &oracle.problem;
    let expected: Vec<Expected> = oracle.expected.iter().filter(|row| keep(row)).cloned().collect();
    let read = |expected: &Expected| results.row(problem.query_index(expected.row));
    let actual: Vec<Actual> = expected.iter().map(read).collect();
    let accuracy = oracle.compare_some(&expected, &actual, bound);
    match accuracy.first_mismatch {
        Some(first) => {
            bail!("{first} ({} values wrong in {} rows checked)", accuracy.mismatches, actual.len())
        }
        None => Ok(accuracy),
    }
}

/// Over all expected rows, the RMS of the error is at most `limit` times that of the output.
pub fn relative_rms(oracle: &Oracle, results: &Results, limit: f64) -> Result<()> {
    let (mut errors, mut values) = (0.0, 0.0);
    for expected in &oracle.expected {
        let actual = results.row(oracle.problem.query_index(expected.row));
        for (&got, exact) in actual.out.iter().zip(&expected.out) {
            errors += (f64::from(got) - exact).powi(2);
            values += exact.powi(2);
        }
    }
    let (error, limit) = (100.0 * f64::sqrt(errors / values), 100.0 * limit);
    ensure!(error <= limit, "the relative RMS error is {error:.2}%, and may be {limit}%");
    Ok(())
}

pub fn has_nan(expected: &Expected) -> bool {
    expected.out.iter().any(|value| value.is_nan())
}

/// The result is NaN in just the places where float64's is.
pub fn nan_spreads(oracle: &Oracle, results: &Results) -> Result<()> {
    ensure!(oracle.expected.iter().any(has_nan), "the case has no NaN to spread");
    for expected @ Expected { row, .. } in &oracle.expected {
        let actual = results.row(oracle.problem.query_index(*row));
        for (column, (got, exact)) in actual.out.iter().zip(&expected.out).enumerate() {
            let agree = got.is_nan() == exact.is_nan();
            ensure!(agree, "out at {row}, column {column}: got {got:?}, expected {exact:?}");
        }
        let (got, exact) = (actual.lse, expected.lse);
        ensure!(got.is_nan() == exact.is_nan(), "lse at {row}: got {got:?}, expected {exact:?}");
    }
    Ok(())
}

/// Two runs gave the same bits for each pair of rows.
pub fn same_bits(
    other_run: &str,
    (first, second): (&Results, &Results),
    mut rows: impl Iterator<Item = (Row, [usize; 3], [usize; 3])>,
) -> Result<()> {
    let Some((row, a, b)) = rows.find(|&(_, a, b)| first.row_bytes(a) != second.row_bytes(b))
    else {
        return Ok(());
    };
    let values = |actual: Actual| actual.out.into_iter().chain([actual.lse]);
    let mut pairs = values(first.row(a)).zip(values(second.row(b)));
    let (was, is) = pairs.find(|(was, is)| was.to_bits() != is.to_bits()).unwrap_or_default();
    bail!("{other_run} gives other bits at {row}: {is:?}, not {was:?}")
}

/// Every row of `problem`, paired with itself.
pub fn every_row(problem: &Problem) -> impl Iterator<Item = (Row, [usize; 3], [usize; 3])> {
    problem.rows().map(|row| (row, problem.query_index(row), problem.query_index(row)))
}

/// The caches hold the new rows, and nothing else has changed: not Q, and no byte around them.
pub fn appended(operands: &Operands, inputs: &Inputs) -> Result<()> {
    let attended = inputs.attended();
    let element = attended.element;
    let is_rotated = inputs.append.as_ref().is_some_and(|append| append.rotary.is_some());
    let holds = |name: &str, expected: &Tensor, steps: f64| {
        let bytes = operands.placed(name).read(name)?;
        let is_e4m3 = operands.workload.is_e4m3(name);
        let values = if is_e4m3 { Fp8::decode(&bytes) } else { element.decode(&bytes) };
        for (index, row) in expected.row_indices().zip(values.chunks(expected.shape()[3])) {
            for (column, (&got, &exact)) in row.iter().zip(expected.row(index)).enumerate() {
                let agree = got == exact
                    || got.is_nan() && exact.is_nan()
                    || f64::from((got - exact).abs()) <= steps * element.step(exact.into());
                ensure!(
                    agree,
                    "`{name}` at {index:?}, column {column}: got {got:?}, expected {exact:?}"
                );
            }
        }
        Ok(())
    };
    holds("q", &inputs.problem.q, 0.0)?;
    let key_steps = if is_rotated { 1.0 } else { 0.0 };
    if operands.workload.layout == Layout::SideBySide {
        return holds("kv", &side_by_side(&attended.k, &attended.v), key_steps);
    }
    holds("k", &attended.k, key_steps)?;
    holds("v", &attended.v, 0.0)
}
