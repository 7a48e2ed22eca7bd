//! How closely the GPU and the simulator agree.

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::trial::{Passed, Prepared};

/// Both run the same instructions, but round `ex2`, `tanh` and the tensor cores' sums differently.
/// That can flip the rounding of a weight, and then that of an output.
const MOST_STEPS: f64 = 2.0;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Agreement {
    /// Outputs compared.
    pub values: u64,
    /// Those with the same bits.
    pub bit_equal: u64,
    /// The largest difference, in rounding steps of the case's largest output.
    pub out_steps: f64,
    /// The largest difference of an LSE, relative to the LSE where that is above 1.
    pub lse_difference: f64,
}

impl Agreement {
    pub fn add(&mut self, other: &Self) {
        self.values += other.values;
        self.bit_equal += other.bit_equal;
        self.out_steps = self.out_steps.max(other.out_steps);
        self.lse_difference = self.lse_difference.max(other.lse_difference);
    }
}

/// Compares two results that both passed, and so have their NaNs and infinities in the same places.
pub fn compare(prepared: &Prepared, gpu: &Passed, simulated: Result<Passed>) -> Result<Agreement> {
    let simulated = simulated.context("passes on the GPU, but not in the simulator")?;
    let mut agreement = Agreement::default();
    let (Some(gpu), Some(simulated)) = (&gpu.results, &simulated.results) else {
        return Ok(agreement);
    };
    let problem = &prepared.oracle.problem;
    let (mut largest, mut difference) = (0f32, 0f32);
    for index in problem.rows().map(|row| problem.query_index(row)) {
        let (gpu, simulated) = (gpu.row(index), simulated.row(index));
        for (a, b) in gpu.out.iter().zip(&simulated.out) {
            agreement.values += 1;
            agreement.bit_equal += u64::from(a.to_bits() == b.to_bits());
            (largest, difference) = (largest.max(a.abs()), difference.max((a - b).abs()));
        }
        let lse_difference = (gpu.lse - simulated.lse).abs() / gpu.lse.abs().max(1.0);
        agreement.lse_difference = agreement.lse_difference.max(lse_difference.into());
    }
    let steps = f64::from(difference) / problem.element.step(largest.into());
    ensure!(steps <= MOST_STEPS, "the GPU and the simulator differ by {steps:.1} rounding steps");
    Ok(Agreement { out_steps: steps, ..agreement })
}
