//! `flashcore check`: the correctness suite.

mod agreement;
mod cases;
mod gradients;
mod report;
mod select;
mod trial;
mod verify;

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use flashcore::{Device, unstable};
use rayon::prelude::*;

use self::cases::Case;
use self::report::{Outcome, Report, Verdict};
use self::trial::Prepared;
use crate::device::{self, is_simulated};
use crate::{output, progress};

/// Float64's answers are computed on all cores, for this many cases at a time.
const CASES_AT_A_TIME: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose name contains one of these
    filter: Vec<String>,
    /// Leave out the cases whose name contains one of these
    #[arg(long, value_delimiter = ',', value_name = "FILTER")]
    skip: Vec<String>,
    /// Force these kernels (a name, a part of names, or `all`) on every case that they can run
    #[arg(long, value_delimiter = ',', value_name = "VARIANT")]
    kernel: Vec<String>,
    /// Run the covering subset: every kernel and every kind of case once [default in the simulator]
    #[arg(long, conflicts_with = "full")]
    quick: bool,
    /// Run the full list [default on a GPU]
    #[arg(long)]
    full: bool,
    /// How many random combinations of options the full list has; as many more are serving steps or have gradients
    #[arg(long, default_value = "400", value_name = "N", value_parser = clap::value_parser!(u64).range(..=1_000_000))]
    random: u64,
    /// Changes the inputs' values, and the order of warps in the simulator
    #[arg(long, default_value = "0")]
    seed: u32,
    /// How often a deterministic backward pass is repeated at most [default: 200, and 2 in the simulator]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    repeats: Option<u64>,
    /// Also run each case in the simulator, and report how closely the GPU agrees with it
    #[arg(long)]
    compare_sim: bool,
    /// On a GPU, stop at a case that takes longer than this
    #[arg(long, default_value = "30", value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// List the cases, and run none
    #[arg(long, conflicts_with = "json")]
    list: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

/// What the thread that runs the cases tells the one that watches it.
enum Event {
    Started,
    Finished(Outcome),
}

/// Returns whether every case passed.
pub fn check(args: &Args, options: &device::Options) -> Result<bool> {
    let device = options.open()?;
    ensure!(
        !(args.compare_sim && is_simulated(&device)),
        "--compare-sim needs a GPU to compare the simulator with"
    );
    let mut cases = select::select(args, options, &device)?;
    cases.iter_mut().for_each(|case| case.repeats = args.repeats);
    if args.list {
        let rows: Vec<_> =
            cases.iter().map(|c| vec![c.name.clone(), c.workload.to_string()]).collect();
        output::print(&output::table(&["case", "workload"], 2, &rows))?;
        return Ok(true);
    }
    options.announce(&device);

    let start = Instant::now();
    let (events, inbox) = mpsc::channel();
    let runner = Runner {
        device: device.clone(),
        simulator: args.compare_sim.then(|| options.clone()),
        skips_unsuitable: !args.kernel.is_empty(),
    };
    let to_run = cases.clone();
    let worker = thread::spawn(move || runner.run(&to_run, &events));

    let timeout = (!is_simulated(&device)).then(|| Duration::from_secs(args.timeout.into()));
    let outcomes = watch(&cases, &inbox, timeout);
    // A kernel that hangs keeps the worker for good, and only the end of the process stops it.
    if !outcomes.last().is_some_and(Outcome::is_fatal) {
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }
    let report = Report::new(&device, &cases, &outcomes, start.elapsed());
    if args.json {
        output::print_json(&report)?;
    } else {
        output::print(&report.to_string())?;
    }
    Ok(report.is_success())
}

/// Collects outcomes until the cases run out, or one leaves the GPU unusable.
fn watch(cases: &[Case], inbox: &mpsc::Receiver<Event>, timeout: Option<Duration>) -> Vec<Outcome> {
    let bar = progress::bar(cases.len(), "cases");
    let mut outcomes: Vec<Outcome> = Vec::new();
    let mut limit = None;
    while !outcomes.last().is_some_and(Outcome::is_fatal) {
        match inbox.recv_timeout(limit.take().unwrap_or(Duration::MAX)) {
            Ok(Event::Started) => {
                bar.set_message(cases[outcomes.len()].name.clone());
                limit = timeout;
            }
            Ok(Event::Finished(outcome)) => {
                outcomes.push(outcome);
                bar.inc(1);
            }
            Err(RecvTimeoutError::Timeout) => {
                let verdict = Verdict::Fatal("it hangs, or needs a longer --timeout".into());
                outcomes.push(Outcome { kernel: cases[outcomes.len()].kernel.clone(), verdict });
            }
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    outcomes
}

struct Runner {
    device: Device,
    /// How to open the simulators that the GPU is compared with.
    simulator: Option<device::Options>,
    /// Whether kernels were forced on cases that were not made for them.
    skips_unsuitable: bool,
}

impl Runner {
    fn run(&self, cases: &[Case], events: &Sender<Event>) {
        for batch in cases.chunks(CASES_AT_A_TIME) {
            let prepared: Vec<_> = batch.par_iter().map(|case| self.prepare(case)).collect();
            for (prepared, simulated) in prepared {
                let _ = events.send(Event::Started);
                let outcome = self.attempt(&prepared, simulated);
                let is_fatal = outcome.is_fatal();
                if events.send(Event::Finished(outcome)).is_err() || is_fatal {
                    return;
                }
            }
        }
    }

    fn prepare<'a>(&self, case: &'a Case) -> (Prepared<'a>, Option<Result<trial::Passed>>) {
        let prepared = Prepared::new(case);
        let simulate = |options: &device::Options| {
            let simulator = options.simulator()?.with_arch(self.device.arch())?;
            prepared
                .attempt(&unstable::with_sm_count(&simulator, self.device.sm_count()), &mut None)
        };
        let simulated = self.simulator.as_ref().map(simulate);
        (prepared, simulated)
    }

    fn attempt(&self, prepared: &Prepared, simulated: Option<Result<trial::Passed>>) -> Outcome {
        let mut kernel = prepared.case.kernel.clone();
        let result = prepared.attempt(&self.device, &mut kernel).and_then(|passed| {
            let compare = |simulated| agreement::compare(prepared, &passed, simulated);
            Ok((simulated.map(compare).transpose()?, passed))
        });
        let verdict = match result {
            Ok((agreement, passed)) => Verdict::Passed { accuracy: passed.accuracy, agreement },
            Err(error) => match error.downcast_ref::<flashcore::Error>() {
                Some(cause) if cause.is_sticky() => Verdict::Fatal(output::one_line(&error)),
                Some(flashcore::Error::UnsuitableKernel { .. }) if self.skips_unsuitable => {
                    Verdict::Skipped
                }
                _ => Verdict::Failed(output::one_line(&error)),
            },
        };
        Outcome { kernel, verdict }
    }
}

#[cfg(test)]
mod tests {
    use flashcore::Arch;

    use super::*;

    /// The report on three cases, of which the first fails and the second ends with `last`.
    fn report_after(last: Option<Verdict>) -> String {
        let cases: Vec<Case> = (0..3).map(cases::random).collect();
        let (events, inbox) = mpsc::channel();
        for verdict in [Some(Verdict::Failed("wrong".into())), last] {
            events.send(Event::Started).unwrap();
            if let Some(verdict) = verdict {
                events.send(Event::Finished(Outcome { kernel: None, verdict })).unwrap();
            }
        }
        let outcomes = watch(&cases, &inbox, Some(Duration::from_millis(1)));
        Report::new(&Device::simulator(Arch::Sm90a), &cases, &outcomes, Duration::ZERO).to_string()
    }

    #[test]
    fn a_fault_or_a_hang_stops_the_check_and_names_its_case() {
        let fault = Verdict::Fatal("illegal address".into());
        for (last, cause) in [(Some(fault), "illegal address"), (None, "it hangs")] {
            let report = report_after(last);
            assert!(report.contains(&format!("STOPPED at random/0001: {cause}")), "{report}");
            assert!(report.contains("0 passed, 2 failed"), "{report}");
        }
    }
}
