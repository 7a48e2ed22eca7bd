//! Running the backward pass of a case.

use anyhow::{Context, Result, bail};
use flashcore::Device;
use flashcore::unstable::Stream;
use flashcore_reference::{Accuracy, Problem};

use super::cases::{Case, Trial};
use super::trial::reorder_warps;
use crate::device::is_simulated;
use crate::workload::{Call, GradientOracle, GradientOutputs, GradientResults};

const REPEATS_ON_A_GPU: u64 = 200;
const SIMULATED_REPEATS: u64 = 2;

/// A case is repeated less often if its runs would read back more values of Q and K than this.
const MOST_VALUES: u64 = 1 << 27;

/// Runs the backward pass after the forward one.
pub fn attempt(
    device: &Device,
    case: &Case,
    (problem, oracle): (&Problem, &GradientOracle),
    (call, gradients): (&Call, &GradientOutputs),
) -> Result<Accuracy> {
    call.run()?;
    call.renew_workspace()?;
    let first = gradients.read()?;
    first.check_complete(problem)?;
    if matches!(case.trial, Trial::FiniteGradients) {
        return Ok(Accuracy::default());
    }
    let accuracy = accurate(problem, oracle, &first)?;

    // The workspace stays as the last run left it.
    let is_deterministic = case.workload.deterministic;
    let again = |run: &dyn Fn() -> Result<()>| {
        gradients.poison()?;
        device.synchronize()?;
        run()?;
        let other = gradients.read()?;
        first.check_same_bits(&other, is_deterministic)?;
        if is_deterministic { Ok(()) } else { accurate(problem, oracle, &other).map(drop) }
    };
    match case.trial {
        Trial::Repeated => {
            let usual = if is_simulated(device) { SIMULATED_REPEATS } else { REPEATS_ON_A_GPU };
            let repeats = case.repeats.unwrap_or(usual);
            let values: usize = [&problem.q, &problem.k]
                .map(|input| input.shape().iter().product::<usize>())
                .iter()
                .sum();
            for repeat in 1..=repeats.min(MOST_VALUES.div_ceil(values.max(1) as u64)) {
                reorder_warps(device, case.workload.seed + repeat);
                again(&|| call.run()).with_context(|| format!("in repeat {repeat}"))?;
            }
        }
        Trial::Replayed { .. } => {
            let stream = Stream::new(device)?;
            // SAFETY: the stream is live, and each replay ends before anything else happens.
            let graph = stream.capture(|| unsafe { call.enqueue(stream.as_raw()) })?;
            // SAFETY: `call` and its tensors outlive the wait that follows.
            let replay =
                || Ok(unsafe { stream.replay(&graph) }.and_then(|()| stream.synchronize())?);
            (0..2).try_for_each(|_| again(&replay)).context("in a replayed graph")?;
        }
        _ => {}
    }
    Ok(accuracy)
}

fn accurate(
    problem: &Problem,
    oracle: &GradientOracle,
    results: &GradientResults,
) -> Result<Accuracy> {
    let accuracy = oracle.compare(problem, |gradient, index| Ok(results.row(gradient, index)))?;
    match accuracy.first_mismatch {
        Some(first) => bail!("{first} ({} values wrong)", accuracy.mismatches),
        None => Ok(accuracy),
    }
}
