//! Runs Nsight Compute on one launch, and reads its log.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

const DURATION: &str = "gpu__time_duration.sum";
const SM_BUSY: &str = "sm__instruction_throughput.avg.pct_of_peak_sustained_active";
const DRAM_USE: &str = "dram__throughput.avg.pct_of_peak_sustained_elapsed";
/// Cycles, not instructions: one `wgmma` keeps the tensor cores busy for many.
const TENSOR_ACTIVITY: &str = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active";
const OCCUPANCY: &str = "sm__warps_active.avg.pct_of_peak_sustained_active";
const ELIGIBLE_WARPS: &str = "smsp__warps_eligible.avg.per_cycle_active";
const ISSUE_SLOTS: &str = "smsp__issue_active.avg.pct_of_peak_sustained_active";
const BANK_CONFLICTS: &str = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum";
const METRICS: [&str; 8] = [
    DURATION,
    SM_BUSY,
    DRAM_USE,
    TENSOR_ACTIVITY,
    OCCUPANCY,
    ELIGIBLE_WARPS,
    ISSUE_SLOTS,
    BANK_CONFLICTS,
];

/// What the card counted in one launch.
#[derive(Debug, PartialEq, Serialize)]
pub struct Counters {
    /// With cold caches, so longer than `bench` measures.
    pub duration_us: f64,
    pub sm_busy_percent: f64,
    pub dram_use_percent: f64,
    pub tensor_activity_percent: f64,
    pub occupancy_percent: f64,
    /// For each scheduler, in an average cycle.
    pub eligible_warps: f64,
    pub issue_slots_percent: f64,
    pub bank_conflicts: f64,
}

/// The profiler.
pub struct Ncu(PathBuf);

impl Ncu {
    pub fn find(program: &Path) -> Result<Self> {
        match Command::new(program).arg("--version").output() {
            Ok(_) => Ok(Self(program.to_owned())),
            Err(error) if error.kind() == ErrorKind::NotFound => bail!(
                "Nsight Compute ({}) was not found; install it, and put it on PATH or name it with --ncu",
                program.display()
            ),
            Err(error) => Err(error).context(format!("cannot start {}", program.display())),
        }
    }

    /// The command that runs `program`, and logs the counters of its first launches of `kernels`,
    /// as many as there are kernels.
    pub fn command(&self, kernels: &[&str], log: &Path, program: &[OsString]) -> Command {
        let mut ncu = Command::new(&self.0);
        // It writes numbers as the locale does, and by default slows the card to its base clock.
        ncu.env("LC_ALL", "C").args(["--clock-control", "none", "--csv", "--print-units", "base"]);
        let (count, names) =
            (kernels.len().to_string(), format!("regex:^({})$", kernels.join("|")));
        ncu.args([
            "--launch-count",
            &count,
            "--kernel-name",
            &names,
            "--metrics",
            &METRICS.join(","),
        ]);
        ncu.arg("--log-file").arg(log).args(program);
        ncu
    }
}

impl Counters {
    /// Reads one kernel's part of a log of several.
    pub fn parse_one_of_many(log: &str, kernel: &str) -> Result<Self> {
        let is_other = |line: &&str| {
            let mut words = line.split(|c: char| !c.is_alphanumeric() && c != '_');
            line.starts_with('"') && !line.starts_with("\"ID\"") && !words.contains(&kernel)
        };
        Self::parse(&log.lines().filter(|line| !is_other(line)).join("\n"))
    }

    /// Reads a log: lines of CSV among the profiler's own messages.
    pub fn parse(log: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Row {
            #[serde(rename = "Metric Name")]
            name: String,
            #[serde(rename = "Metric Value")]
            value: String,
        }
        let table = log.lines().filter(|line| line.starts_with('"')).join("\n");
        let rows = csv::Reader::from_reader(table.as_bytes()).into_deserialize::<Row>();
        let values: HashMap<_, _> = rows
            .map_ok(|row| (row.name, row.value))
            .try_collect()
            .context("Nsight Compute's log is damaged")?;
        if values.is_empty() {
            return Err(failure(log));
        }
        let metric = |name: &str| {
            let number =
                values.get(name).and_then(|value| value.replace(',', "").parse::<f64>().ok());
            number
                .filter(|number| number.is_finite())
                .with_context(|| format!("Nsight Compute gave no value for {name}"))
        };
        Ok(Self {
            duration_us: metric(DURATION)? / 1e3,
            sm_busy_percent: metric(SM_BUSY)?,
            dram_use_percent: metric(DRAM_USE)?,
            tensor_activity_percent: metric(TENSOR_ACTIVITY)?,
            occupancy_percent: metric(OCCUPANCY)?,
            eligible_warps: metric(ELIGIBLE_WARPS)?,
            issue_slots_percent: metric(ISSUE_SLOTS)?,
            bank_conflicts: metric(BANK_CONFLICTS)?,
        })
    }
}

/// Why a log has no counters.
fn failure(log: &str) -> anyhow::Error {
    if log.contains("ERR_NVGPUCTRPERM") {
        return anyhow!(
            "the driver keeps its performance counters from this user; run as root (in a container, \
             with SYS_ADMIN), or load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0"
        );
    }
    let complaints = log
        .lines()
        .filter_map(|line| line.strip_prefix("==ERROR==").or(line.strip_prefix("==WARNING==")));
    // Every log has a note about the clocks.
    let complaints = complaints.filter(|line| !line.starts_with(" Note:"));
    anyhow!("Nsight Compute measured nothing:{}", complaints.format(""))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The logs are from Nsight Compute 2025.3 on an H200.
    const HOPPER: &str = include_str!("../../tests/data/ncu-hopper.log");

    #[test]
    fn a_log_gives_every_counter_with_or_without_separators_in_its_numbers() {
        let expected = Counters {
            duration_us: 870.752,
            sm_busy_percent: 73.37,
            dram_use_percent: 6.22,
            tensor_activity_percent: 73.37,
            occupancy_percent: 17.16,
            eligible_warps: 0.55,
            issue_slots_percent: 37.89,
            bank_conflicts: 57737.0,
        };
        assert_eq!(Counters::parse(HOPPER).unwrap(), expected);
        assert_eq!(Counters::parse(&HOPPER.replace("870752", "870,752")).unwrap(), expected);
    }

    #[test]
    fn each_kernel_of_a_log_has_its_own_counters() {
        let name = HOPPER.split('"').find(|cell| cell.starts_with("hopper_")).unwrap();
        let longer = format!("{name}_b2");
        let rows = HOPPER.lines().filter(|line| line.starts_with("\"0\"")).join("\n");
        let log = HOPPER.to_owned() + &rows.replace(name, &longer).replace("870752", "5000");
        let duration = |name| Counters::parse_one_of_many(&log, name).unwrap().duration_us;
        assert_eq!([duration(name), duration(&longer)], [870.752, 5.0]);
        assert!(Counters::parse_one_of_many(&log, "hopper").is_err());
    }

    #[test]
    fn what_was_not_measured_is_an_error_and_never_zero() {
        for (log, cause) in [
            (
                include_str!("../../tests/data/ncu-no-kernel.log"),
                "nothing: No kernels were profiled.",
            ),
            (include_str!("../../tests/data/ncu-two-metrics.log"), SM_BUSY),
            (&HOPPER.replace("6.22", "n/a"), DRAM_USE),
            (&HOPPER[..HOPPER.len() - 40], "damaged"),
        ] {
            let error = Counters::parse(log).unwrap_err().to_string();
            assert!(error.ends_with(cause), "{error}");
        }
    }

    #[test]
    fn a_missing_profiler_and_a_missing_permission_say_what_to_do() {
        let missing = Ncu::find(Path::new("no-such-profiler")).err().unwrap().to_string();
        assert!(missing.contains("(no-such-profiler) was not found; install it"), "{missing}");
        let denied =
            Counters::parse("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission");
        assert!(denied.unwrap_err().to_string().contains("run as root"));
    }
}
