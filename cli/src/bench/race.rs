//! One workload, on which each contender is first checked and then timed.

use anyhow::{Context, Result, ensure};
use flashcore::{Device, unstable};
use flashcore_reference::{Accuracy, Bound, Problem, Serving};
use itertools::Itertools;

use super::report::Measurement;
use super::rig::{MULTIPLICATIONS, Rig};
use super::{is_unsuitable, timing, work};
use crate::device::is_simulated;
use crate::workload::{Call, GradientOracle, GradientOutputs, Inputs, Operands, Outputs, Workload};
use crate::{kernels, progress};

/// Checks and times those of the contenders that can run `workload`; `None` is dispatch's choice.
pub fn measure(
    device: &Device,
    workload: &Workload,
    contenders: &[Option<&str>],
    method: &timing::Method,
) -> Result<Vec<Measurement>> {
    if workload.backward {
        let inputs = workload.inputs();
        let operands = Operands::new(device, workload, &inputs)?;
        let outputs = Outputs::new(device, &operands)?;
        let race = Race {
            device,
            workload,
            method,
            problem: &inputs.attended(),
            serving: &inputs.serving,
        };
        return race.backward(contenders, &inputs, (&operands, &outputs));
    }
    let rig = Rig::new(device, workload)?;
    let race = Race {
        device,
        workload,
        method,
        problem: &rig.oracle.problem,
        serving: &rig.oracle.serving,
    };
    let calls = suitable(contenders, |kernel| Ok((kernel, rig.calls(device, kernel)?)))?;
    let verify = |call: &Call| {
        let bound =
            call.kernel_name().map_or(Ok(Bound::Unfused), |name| kernels::bound(device, name))?;
        rig.verify(device, call, bound)
    };
    race.time(race.check(&calls, verify)?, calls)
}

/// A kernel's name, unless it is dispatch's choice, and its calls, which take turns.
type Contender<'a> = (Option<&'a str>, Vec<Call<'a>>);

struct Race<'a> {
    device: &'a Device,
    workload: &'a Workload,
    method: &'a timing::Method,
    problem: &'a Problem,
    serving: &'a Serving,
}

impl Race<'_> {
    fn backward(
        &self,
        contenders: &[Option<&str>],
        inputs: &Inputs,
        (operands, outputs): (&Operands, &Outputs),
    ) -> Result<Vec<Measurement>> {
        let device = self.device;
        let gradients = GradientOutputs::new(device, operands)?;
        let calls = suitable(contenders, |kernel| {
            Ok((kernel, vec![Call::backward(device, operands, (outputs, &gradients), kernel)?]))
        })?;
        let forward = Call::new(device, operands, outputs, None)?;
        progress::while_simulating(device, || forward.run())?;

        // The oracle may thin `dout` out, and zeros would flatter the timing.
        let mut checked = inputs.clone();
        let oracle =
            GradientOracle::new(self.workload, self.problem, &mut checked, MULTIPLICATIONS)
                .expect("a backward workload has a `dout`");
        operands.overwrite(&checked)?;
        let measurements = self.check(&calls, |call| {
            gradients.poison()?;
            progress::while_simulating(device, || call.run())?;
            oracle.compare(self.problem, |gradient, index| gradients.read_row(gradient, index))
        })?;
        operands.overwrite(inputs)?;
        self.time(measurements, calls)
    }

    fn check(
        &self,
        contenders: &[Contender],
        verify: impl Fn(&Call) -> Result<Accuracy>,
    ) -> Result<Vec<Measurement>> {
        let Self { device, workload, problem, serving, .. } = self;
        let take_counters =
            || unstable::simulator(device).map(|simulator| simulator.take_counters());
        take_counters();
        let (flops, bytes) = match workload.backward {
            true => (work::backward_flops(problem), work::backward_bytes(problem, workload)),
            false => (work::flops(problem, serving), work::bytes(problem, serving, workload)),
        };
        let flops = flops * workload.pattern.map_or(1.0, |_| work::kept_share(problem, serving));
        let check = |(forced, calls): &Contender| {
            let kernel = calls[0].kernel_name().context("the problem is empty")?;
            Ok(Measurement {
                workload: (*workload).clone(),
                kernel: kernel.to_owned(),
                dispatched: forced.is_none(),
                splits: calls[0].splits(),
                flops,
                bytes,
                accuracy: verify(&calls[0]).context(kernel.to_owned())?,
                counters: take_counters(),
                times: None,
            })
        };
        contenders.iter().map(check).collect()
    }

    fn time(
        &self,
        mut measurements: Vec<Measurement>,
        contenders: Vec<Contender>,
    ) -> Result<Vec<Measurement>> {
        if !is_simulated(self.device) {
            let calls: Vec<_> = contenders.into_iter().map(|(_, calls)| calls).collect();
            let times = self.method.race(self.device, &calls)?;
            measurements
                .iter_mut()
                .zip(times)
                .for_each(|(measured, times)| measured.times = Some(times));
        }
        Ok(measurements)
    }
}

/// What `prepare` makes of the contenders that can run the problem. If none can, the first one's
/// reason is the error.
fn suitable<'a, T>(
    contenders: &[Option<&'a str>],
    prepare: impl Fn(Option<&'a str>) -> Result<T>,
) -> Result<Vec<T>> {
    ensure!(!contenders.is_empty(), "--kernel names no kernel");
    let (suitable, mut refusals): (Vec<_>, Vec<_>) =
        contenders.iter().copied().map(prepare).partition_result();
    let is_real = |error| !is_unsuitable(error);
    match refusals.iter().position(is_real).or(suitable.is_empty().then_some(0)) {
        Some(index) => Err(refusals.swap_remove(index)),
        None => Ok(suitable),
    }
}
