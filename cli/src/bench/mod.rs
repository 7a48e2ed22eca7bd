//! `flashcore bench`: checks kernels on a shape, then times them side by side.

mod ladder;
mod race;
mod report;
mod rig;
mod shapes;
mod timing;
mod work;

use anyhow::Result;
use flashcore::Error;
use itertools::Itertools;

pub use self::race::measure;
pub use self::report::Measurement;
use self::report::Report;
pub use self::rig::Rig;
pub use self::shapes::check_size;
pub use self::timing::Method;
use crate::kernels::KernelInfo;
use crate::{device, kernels, output, progress};

/// Stands for the kernel that dispatch picks.
const AUTO: &str = "auto";

#[derive(clap::Args)]
pub struct Args {
    /// Kernels to compare: a name, a part of names, `all`, or `auto` for dispatch's choice. Those
    /// that cannot run a shape are left out
    #[arg(long, value_delimiter = ',', default_value = AUTO, value_name = "VARIANT")]
    kernel: Vec<String>,
    /// Time the backward pass, with its first and last kernel; --kernel then names backward kernels
    #[arg(long, conflicts_with = "series")]
    backward: bool,
    /// Add up dQ in a fixed order
    #[arg(long, requires = "backward")]
    deterministic: bool,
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
    let names_one = |pattern: &String| device.backward_kernel_names().any(|name| name == pattern);
    let backward = args.backward || patterns.iter().any(names_one);
    let forced = match backward {
        true => kernels::matching(&device, device.backward_kernel_names(), &patterns),
        false => kernels::matching(&device, device.kernel_names(), &patterns),
    }?;
    let mut contenders: Vec<Option<&str>> = forced.iter().map(|name| Some(&**name)).collect();
    if patterns.len() < args.kernel.len() {
        contenders.insert(0, None);
    }

    let infos: Vec<_> = forced.iter().map(|name| KernelInfo::new(&device, name)).try_collect()?;
    let agree = infos.iter().map(|kernel| (kernel.element, kernel.dim, kernel.dim_v)).all_equal();
    let mut workloads = args.shapes.workloads(infos.first().filter(|_| agree))?;
    let same_scores = infos.first().filter(|_| infos.iter().map(|info| info.scores).all_equal());
    for workload in &mut workloads {
        if let Some(kernel) = same_scores {
            *workload = kernel.with_own_modifier(workload.clone());
        }
        (workload.backward, workload.deterministic) = (backward, args.deterministic);
    }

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
