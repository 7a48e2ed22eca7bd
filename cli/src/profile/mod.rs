//! `flashcore profile`: judges kernels by their error, their latency and the card's counters.
//!
//! Each measurement is a run of `flashcore bench` in a process of its own: once as it is, and once
//! under Nsight Compute, which would distort its times.

mod gates;
mod ncu;
mod report;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use flashcore::unstable;
use flashcore_reference::Bound;
use serde::{Deserialize, Serialize};

use self::gates::{Gate, Thresholds};
pub use self::ncu::{Counters, Ncu};
use self::report::Profile;
use crate::device::{self, is_simulated};
use crate::files::Destination;
use crate::kernels;
use crate::output;
use crate::provenance::Provenance;

#[derive(clap::Args)]
pub struct Args {
    /// Kernels to profile: a name, a part of names, or `all`
    #[arg(required = true, value_name = "VARIANT")]
    variants: Vec<String>,
    /// Exit with 1 if any gate is missed, and not only if a kernel is broken or wrong
    #[arg(long)]
    strict: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// The folder for each kernel's log and verdicts
    #[arg(long, value_name = "DIR", default_value = "evidence/profile")]
    out: PathBuf,
    /// Nsight Compute's command
    #[arg(long, value_name = "PATH", default_value = "ncu")]
    ncu: PathBuf,
    /// Flags of `bench` for the shape that the counters are taken on [default: the small shape]
    #[arg(last = true, value_name = "SHAPE")]
    shape: Vec<OsString>,
    #[command(flatten)]
    thresholds: Thresholds,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    provenance: &'a Provenance,
    results: &'a [Profile],
}

/// A kernel to profile.
struct Subject {
    name: String,
    /// Gradients and f16 scores are held to their own accuracy bounds alone.
    has_wider_bound: bool,
    load_error: Option<String>,
}

/// The part of a line of `bench --json` that the gates need.
#[derive(Deserialize)]
struct Benched {
    workload: String,
    correct: bool,
    max_error: Option<f64>,
    p50_us: f64,
}

struct Profiler<'a> {
    args: &'a Args,
    options: &'a device::Options,
    ncu: Ncu,
}

/// Returns whether every kernel was right, and under `--strict` whether it met every gate.
pub fn profile(args: &Args, options: &device::Options) -> Result<bool> {
    let (provenance, subjects) = survey(args, options)?;
    let profiler = Profiler { args, options, ncu: Ncu::find(&args.ncu)? };
    fs::create_dir_all(&args.out)
        .with_context(|| format!("cannot create {}", args.out.display()))?;
    let print = |text: String| if args.json { Ok(()) } else { output::print(&text) };
    print(provenance.to_string())?;

    let mut profiles = Vec::new();
    for subject in &subjects {
        let profile = profiler.judge(subject).context(subject.name.clone())?;
        let alone = Report { provenance: &provenance, results: std::slice::from_ref(&profile) };
        profiler.keep(subject, "json", &(serde_json::to_string_pretty(&alone)? + "\n"))?;
        print(format!("\n{profile}"))?;
        profiles.push(profile);
    }
    if args.json {
        output::print_json(&Report { provenance: &provenance, results: &profiles })?;
    }
    Ok(profiles
        .iter()
        .all(|profile| profile.stopped_by.is_none() && !(args.strict && profile.has_miss())))
}

/// Finds and loads the kernels, and lets go of the card again.
fn survey(args: &Args, options: &device::Options) -> Result<(Provenance, Vec<Subject>)> {
    let device = options.open()?;
    let names = kernels::matching(&device, kernels::names(&device), &args.variants)?;
    ensure!(
        !is_simulated(&device),
        "profiling needs a GPU; `cargo xtask inspect` shows what can be known without one"
    );
    let subject = |name: String| {
        let is_backward = device.backward_kernel_names().any(|backward| backward == name);
        let has_wider_bound = is_backward || kernels::bound(&device, &name)? != Bound::Unfused;
        let load_error = unstable::load(&device, &name).err().map(|error| output::one_line(&error));
        Ok(Subject { name, has_wider_bound, load_error })
    };
    Ok((Provenance::new(&device), names.into_iter().map(subject).collect::<Result<_>>()?))
}

impl Profiler<'_> {
    /// Takes a kernel through the gates. An error means that no kernel can be profiled.
    fn judge(&self, subject: &Subject) -> Result<Profile> {
        let thresholds = &self.args.thresholds;
        let mut profile = Profile { kernel: subject.name.clone(), ..Profile::default() };
        profile.gates.push(Gate::builds(subject.load_error.is_none()));
        if let Some(error) = &subject.load_error {
            return Ok(Profile { stopped_by: Some(error.clone()), ..profile });
        }

        let bench = self.bench_command(subject)?;
        let small = match Benched::read(&run(Command::new(&bench[0]).args(&bench[1..]))?) {
            Ok(small) => small,
            Err(error) => {
                return Ok(Profile { stopped_by: Some(output::one_line(&error)), ..profile });
            }
        };
        let error = small.max_error.unwrap_or(f64::NAN);
        profile.small_workload = Some(small.workload);
        profile.gates.push(thresholds.correctness(error, small.correct, subject.has_wider_bound));
        if profile.has_miss() {
            return Ok(Profile { stopped_by: Some("the result is wrong".into()), ..profile });
        }
        profile.gates.push(thresholds.latency(small.p50_us));

        let (workload, counters) = self.count(subject, bench)?;
        profile.gates.extend(thresholds.counters(&counters));
        Ok(Profile { counted_workload: Some(workload), counters: Some(counters), ..profile })
    }

    /// Runs `bench` under Nsight Compute, and returns the workload and its counters.
    fn count(&self, subject: &Subject, mut bench: Vec<OsString>) -> Result<(String, Counters)> {
        bench.extend(["--rounds=1", "--replay-ms=1"].map(OsString::from));
        bench.extend(self.args.shape.iter().cloned());
        let scratch = tempfile::tempdir().context("cannot create a temporary folder")?;
        let path = scratch.path().join("ncu.log");
        let printed = run(&mut self.ncu.command(&[&subject.name], &path, &bench))?;
        let log = fs::read_to_string(path).unwrap_or_default();
        // A shape that `bench` refused explains an empty log better than the log does.
        let benched = Benched::read(&printed);
        let counters = match Counters::parse(&log) {
            Err(_) if printed.stderr.starts_with(b"error: ") => return Err(complaint(&printed)),
            counters => counters?,
        };
        // Logs get published, and where the binary was is no part of the result.
        self.keep(subject, "ncu.log", &log.replace(&*bench[0].to_string_lossy(), "flashcore"))?;
        Ok((benched?.workload, counters))
    }

    fn bench_command(&self, subject: &Subject) -> Result<Vec<OsString>> {
        let program = env::current_exe().context("cannot find this program's own file")?;
        let arguments = ["bench", "--json", "--kernel", &subject.name].map(OsString::from);
        Ok([program.into()].into_iter().chain(arguments).chain(self.options.arguments()).collect())
    }

    fn keep(&self, subject: &Subject, extension: &str, text: &str) -> Result<()> {
        let path = self.args.out.join(Path::new(&subject.name).with_extension(extension));
        Destination::new(&path)?.write(text.as_bytes())
    }
}

impl Benched {
    fn read(printed: &Output) -> Result<Self> {
        #[derive(Deserialize)]
        struct Report {
            results: Vec<Benched>,
        }
        let report = serde_json::from_slice::<Report>(&printed.stdout).ok();
        report
            .and_then(|report| report.results.into_iter().next())
            .ok_or_else(|| complaint(printed))
    }
}

fn run(command: &mut Command) -> Result<Output> {
    command.output().with_context(|| format!("cannot start {}", command.get_program().display()))
}

fn complaint(printed: &Output) -> anyhow::Error {
    match String::from_utf8_lossy(&printed.stderr).trim().trim_start_matches("error: ") {
        "" => anyhow!("`flashcore bench` gave no result ({})", printed.status),
        text => anyhow!("{text}"),
    }
}
