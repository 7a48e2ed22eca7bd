//! `flashcore bench`: checks kernels on a shape, then times them side by side.

mod ladder;
mod report;
mod shapes;
mod timing;
mod work;

use anyhow::{Context, Result, ensure};
use flashcore::{Device, Error, unstable};
use flashcore_reference::{Accuracy, Bound};
use itertools::Itertools;

use self::report::{Measurement, Report};
use crate::device::{self, is_simulated};
use crate::kernels::KernelInfo;
use crate::workload::{Call, Operands, Oracle, Outputs, Workload};
use crate::{kernels, output, progress};

/// Results are checked on as many rows as take this many multiplications in float64.
const MULTIPLICATIONS: usize = 1 << 24;

/// With no more queries than this, a call is bound by reading its cache, which must then be cold.
const DECODE_QUERIES: usize = 16;

/// Rotated caches add up to this many times L2, within [`MOST_CACHES`].
const TIMES_L2: usize = 4;
const MOST_CACHES: usize = 200;

/// Stands for the kernel that dispatch picks.
const AUTO: &str = "auto";

#[derive(clap::Args)]
pub struct Args {
    /// Kernels to compare: a name, a part of names, `all`, or `auto` for dispatch's choice. Those
    /// that cannot run a shape are left out
    #[arg(long, value_delimiter = ',', default_value = AUTO, value_name = "VARIANT")]
    kernel: Vec<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    series: ladder::Series,
    #[command(flatten)]
    shapes: shapes::Shapes,
    #[command(flatten)]
    method: timing::Method,
}

/// Returns whether every result was correct.
pub fn bench(args: &Args, options: &device::Options) -> Result<bool> {
    let device = options.open()?;
    if args.series.is_asked_for() {
        let report = args.series.measure(&device, &args.shapes.workloads(None)?, args.method)?;
        options.announce(&device);
        output::print_report(&report, args.json)?;
        return Ok(report.is_correct());
    }
    let patterns: Vec<String> = args.kernel.iter().filter(|&name| name != AUTO).cloned().collect();
    let forced = kernels::matching(&device, &patterns)?;
    let mut contenders: Vec<Option<&str>> = forced.iter().map(|name| Some(&**name)).collect();
    if patterns.len() < args.kernel.len() {
        contenders.insert(0, None);
    }

    let only_kernel = match &forced[..] {
        [name] => Some(KernelInfo::new(&device, name)?),
        _ => None,
    };
    let workloads = args.shapes.workloads(only_kernel.as_ref())?;

    let mut report = Report::new(&device, args.method);
    let mut refusal = None;
    let bar = progress::bar(workloads.len(), "shapes");
    for workload in &workloads {
        bar.set_message(workload.to_string());
        match measure(&device, workload, &contenders, &args.method) {
            Ok(measurements) => report.extend(&device, measurements)?,
            Err(error) => {
                let goes_on = is_unsuitable(&error);
                refusal = Some(error.context(workload.to_string()));
                if !goes_on {
                    break;
                }
            }
        }
        bar.inc(1);
    }
    bar.finish_and_clear();

    // What was measured before a failure is worth printing.
    if !report.is_empty() {
        options.announce(&device);
        output::print_report(&report, args.json)?;
    }
    match refusal {
        Some(error) if report.is_empty() || !is_unsuitable(&error) => Err(error),
        _ => Ok(report.is_correct()),
    }
}

fn is_unsuitable(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::UnsuitableKernel { .. }))
}

/// Checks and times those of the contenders that can run `workload`; `None` is dispatch's choice.
fn measure(
    device: &Device,
    workload: &Workload,
    contenders: &[Option<&str>],
    method: &timing::Method,
) -> Result<Vec<Measurement>> {
    let inputs = workload.inputs();
    let first = Operands::new(device, workload, &inputs)?;
    let contenders = suitable(device, &first, contenders)?;
    let others = (1..cache_count(device, &first)).map(|_| Operands::new(device, workload, &inputs));
    let copies: Vec<Operands> = [Ok(first)].into_iter().chain(others).try_collect()?;
    let outputs = Outputs::new(device, &copies[0])?;
    let oracle = Oracle::new(inputs.attended(), MULTIPLICATIONS);

    let on_each_copy = |&kernel: &Option<&str>| -> Result<Vec<Call>> {
        copies.iter().map(|operands| Call::new(device, operands, &outputs, kernel)).collect()
    };
    let calls: Vec<Vec<Call>> = contenders.iter().map(on_each_copy).try_collect()?;

    let mut measurements = Vec::new();
    for (call, forced) in calls.iter().map(|calls| &calls[0]).zip(&contenders) {
        let kernel = call.plan.kernel_name().context("the problem is empty")?;
        let bound = kernels::bound(device, kernel)?;
        let accuracy = verify(device, call, &outputs, &oracle, bound).context(kernel.to_owned())?;
        measurements.push(Measurement {
            workload: workload.clone(),
            kernel: kernel.to_owned(),
            dispatched: forced.is_none(),
            splits: call.plan.splits(),
            flops: work::flops(&oracle.problem),
            bytes: work::bytes(&oracle.problem, workload.f32_bias),
            accuracy,
            counters: unstable::simulator(device).map(|simulator| simulator.take_counters()),
            times: None,
        });
    }
    if !is_simulated(device) {
        for (measurement, times) in measurements.iter_mut().zip(method.race(device, &calls)?) {
            measurement.times = Some(times);
        }
    }
    Ok(measurements)
}

/// The contenders that can run the problem. If none can, the first one's reason is the error.
fn suitable<'a>(
    device: &Device,
    operands: &Operands,
    contenders: &[Option<&'a str>],
) -> Result<Vec<Option<&'a str>>> {
    ensure!(!contenders.is_empty(), "--kernel names no kernel");
    let plan = |&kernel: &Option<&'a str>| {
        operands.attention().kernel(kernel).plan(device).map(|_| kernel)
    };
    let (suitable, mut refusals): (Vec<_>, Vec<_>) = contenders.iter().map(plan).partition_result();
    let is_real = |error: &Error| !matches!(error, Error::UnsuitableKernel { .. });
    match refusals.iter().position(is_real).or(suitable.is_empty().then_some(0)) {
        Some(index) => Err(refusals.swap_remove(index).into()),
        None => Ok(suitable),
    }
}

/// How many copies of the inputs the calls take turns on.
fn cache_count(device: &Device, operands: &Operands) -> usize {
    if is_simulated(device) || operands.workload.seq_q > DECODE_QUERIES {
        return 1;
    }
    let bytes = |name| 2 * operands.placed(name).shape().iter().product::<usize>();
    (TIMES_L2 * unstable::l2_bytes(device)).div_ceil(bytes("k") + bytes("v")).min(MOST_CACHES)
}

fn verify(
    device: &Device,
    call: &Call,
    outputs: &Outputs,
    oracle: &Oracle,
    bound: Bound,
) -> Result<Accuracy> {
    outputs.poison()?;
    progress::while_simulating(device, || call.run())?;
    let actual: Vec<_> = oracle.indices().map(|index| outputs.read_row(index)).try_collect()?;
    Ok(oracle.compare(&actual, bound))
}
