//! Takes each candidate through its gates: budgets, build, correctness, and only then time.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use flashcore::unstable::Usage;
use flashcore_kernels::occupancy::Sm;
use indicatif::ProgressBar;
use itertools::Itertools;

use super::config::Config;
use super::log::{Log, Row};
use super::pytorch::{SDPA, Times};
use super::search::{Laboratory, Outcome};
use super::shape::Shape;
use super::space::{Candidate, describe};
use super::store::Store;
use super::supervisor::{self, PATIENCE, Supervisor};
use super::worker::{Checked, Request};
use crate::output;
use crate::profile::{Counters, Ncu};
use crate::provenance::Provenance;

/// The name of the time of the kernel that dispatch picks.
pub const OWN_DEFAULT: &str = "flashcore_default";

pub struct Trials<'a> {
    pub config: &'a Config,
    pub machine: &'a Provenance,
    pub supervisor: &'a mut Supervisor,
    pub store: Store,
    pub log: Log,
    /// What the candidates are compared with; empty without a GPU.
    pub baselines: Times,
    pub default_kernel: String,
    pub bar: ProgressBar,
}

impl Trials<'_> {
    /// The shape that is really run.
    pub fn shape(&self) -> Shape {
        if self.machine.simulated { self.config.shape.for_simulator() } else { self.config.shape }
    }

    /// Finds the kernel that dispatch picks, and times it.
    pub fn measure_default(&mut self) -> Result<()> {
        self.load(&[])?;
        self.default_kernel = self.supervisor.ask(&Request::Prepare(self.shape()), PATIENCE)?;
        if !self.machine.simulated {
            let times = self.time(vec![self.default_kernel.clone()])?;
            self.baselines.insert(OWN_DEFAULT.into(), times[0]);
        }
        Ok(())
    }

    /// The name and the time of what fitness is measured against.
    pub fn baseline(&self) -> Option<(&'static str, f64)> {
        [SDPA, OWN_DEFAULT].into_iter().find_map(|name| Some((name, *self.baselines.get(name)?)))
    }

    /// Builds these candidates, and has this worker and any later one use them.
    pub fn load(&mut self, candidates: &[&Candidate]) -> Result<()> {
        self.store.build(candidates)?;
        let folder = self.store.folder().map(Path::to_owned);
        let setup = vec![Request::Open(folder), Request::Prepare(self.shape())];
        for request in &setup {
            self.supervisor.ask::<serde_json::Value>(request, PATIENCE)?;
        }
        self.supervisor.setup = setup;
        Ok(())
    }

    /// Times the finalists side by side with the default kernel and the rivals, whose times join
    /// the baselines.
    pub fn race(&mut self, finalists: &[&Candidate]) -> Result<()> {
        let rivals = self.config.rivals.iter().map(|name| (name.clone(), name.clone()));
        let default = (OWN_DEFAULT.to_owned(), self.default_kernel.clone());
        let others = rivals.chain([default]).collect_vec();
        let names = finalists.iter().map(|c| &c.name).chain(others.iter().map(|(_, name)| name));
        let mut times = self.time(names.cloned().collect())?.into_iter();
        for (finalist, time_us) in finalists.iter().zip(&mut times) {
            self.row_of(finalist).set_number("final_us", time_us);
        }
        self.baselines.extend(others.into_iter().map(|(label, _)| label).zip(times));
        self.log.save()
    }

    /// Fills in Nsight Compute's counters, from one launch of each candidate in one process.
    pub fn profile(&mut self, ncu: &Path, candidates: &[&Candidate]) -> Result<()> {
        let checks = candidates.iter().map(|candidate| self.check(candidate));
        let mut program = self.supervisor.command.clone();
        for request in self.supervisor.setup.iter().cloned().chain(checks) {
            program.push(serde_json::to_string(&request)?.into());
        }
        let scratch = tempfile::tempdir().context("cannot create a temporary folder")?;
        let path = scratch.path().join("ncu.log");
        let names = candidates.iter().map(|candidate| &*candidate.name).collect_vec();
        let mut command = Ncu::find(ncu)?.command(&names, &path, &program);
        let ran = supervisor::output_of(&mut command, PATIENCE);
        // Its log says more about a failure than its exit does.
        let log = fs::read_to_string(path).or(ran)?;
        for candidate in candidates {
            let counters = Counters::parse_one_of_many(&log, &candidate.name)?;
            let row = self.row_of(candidate);
            row.set_number("ncu_sm_busy", counters.sm_busy_percent);
            row.set_number("ncu_dram_util", counters.dram_use_percent);
            row.set_number("ncu_tensor_active", counters.tensor_activity_percent);
            row.set_number("ncu_occupancy", counters.occupancy_percent);
            row.set_number("ncu_eligible_warps", counters.eligible_warps);
        }
        self.log.save()
    }

    fn row_of(&mut self, candidate: &Candidate) -> &mut Row {
        self.log.find_mut(&candidate.name).expect("every candidate that was tried has a row")
    }

    fn check(&self, candidate: &Candidate) -> Request {
        Request::Check { kernel: candidate.name.clone(), tolerance: self.config.trial.tolerance }
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(self.config.trial.timeout_s.0.into())
    }

    fn time(&mut self, kernels: Vec<String>) -> Result<Vec<f64>> {
        let samples = self.config.trial.samples.0;
        // Each sample is at least four launches, and each may take a share of the time-out.
        let limit = self.timeout() * kernels.len() as u32 * samples.div_ceil(10);
        self.supervisor.ask(&Request::Time { kernels, samples: samples as u16 }, limit)
    }

    /// What is known of a candidate before it is tried.
    fn new_row(&self, candidate: &Candidate, generation: u32) -> Row {
        let mut row = Row::default();
        row.set("commit_sha", self.machine.commit.as_deref().unwrap_or(""));
        row.set("card", &self.machine.card);
        row.set("generation", generation);
        row.set("variant_id", &candidate.name);
        row.set("timestamp", timestamp());
        // Only `tiled` can do without tensor cores, and then says so in its parameters.
        row.set("USE_WMMA", true);
        row.set_parameters(&describe(&candidate.variant).1);
        if let Some((name, time_us)) = self.baseline() {
            row.set("baseline", name);
            row.set_number("baseline_us", time_us);
            if name == SDPA {
                row.set_number("sdpa_us", time_us);
            }
        }
        row
    }

    /// Fills in the row as far as the candidate gets. The error says what stopped it.
    fn pass_gates(&mut self, candidate: &Candidate, row: &mut Row) -> Result<()> {
        row.set("build_ok", false);
        candidate.variant.check_budgets()?;
        self.store.kernel(candidate).map_err(anyhow::Error::msg)?;
        let usage = self.supervisor.ask(&Request::Load(candidate.name.clone()), PATIENCE)?;
        row.set("build_ok", true);
        note_resources(row, candidate, usage, &self.machine.arch);

        row.set("correct", false);
        let Checked { max_error, mismatch } =
            self.supervisor.ask(&self.check(candidate), self.timeout())?;
        row.set("max_error", format!("{:.2e}", max_error.unwrap_or(f64::NAN)));
        mismatch.map_or(Ok(()), |mismatch| Err(anyhow::Error::msg(mismatch)))?;
        row.set("correct", true);

        if let Some((_, baseline_us)) = self.baseline() {
            let time_us = self.time(vec![candidate.name.clone()])?[0];
            row.set_number("time_us", time_us);
            row.set_number("speedup", baseline_us / time_us);
        }
        Ok(())
    }
}

impl Laboratory for Trials<'_> {
    fn offers(&self, candidate: &Candidate) -> bool {
        self.store.offers(candidate)
    }

    fn prepare(&mut self, generation: &[&Candidate]) -> Result<()> {
        let is_due = |c: &&Candidate| c.refusal.is_none() && self.log.find(&c.name).is_none();
        let due = generation.iter().copied().filter(is_due).collect_vec();
        self.bar.set_message(format!("building {} candidates", due.len()));
        self.load(&due)?;
        if !self.machine.simulated {
            let names = due.iter().map(|candidate| candidate.name.clone()).collect_vec();
            self.supervisor.compile_side_by_side(self.store.folder(), &names);
        }
        Ok(())
    }

    fn try_out(&mut self, candidate: &Candidate, generation: u32) -> Result<Outcome> {
        if self.log.find(&candidate.name).is_none() {
            self.bar.set_message(format!("generation {generation}: {}", candidate.name));
            self.supervisor.start()?;
            let mut row = self.new_row(candidate, generation);
            if let Err(error) = self.pass_gates(candidate, &mut row) {
                row.set("failure", output::one_line(&error));
            }
            self.log.push(row)?;
        }
        self.bar.inc(1);
        // A resumed search reads the same rounded times, and so takes the same turns.
        let row = self.row_of(candidate);
        let passed = row.is_true("correct") && row.text("failure").is_empty();
        Ok(if passed { Outcome::Correct(row.number("time_us")) } else { Outcome::Failed })
    }
}

fn note_resources(row: &mut Row, candidate: &Candidate, usage: Usage, arch: &str) {
    let resources = candidate.variant.resources();
    row.set("NUM_WARPS", resources.threads / 32);
    row.set("registers", usage.registers);
    row.set("spill_bytes", usage.local_bytes);
    row.set("shared_bytes", resources.shared_bytes);
    if let Some(sm) = Sm::ALL.iter().find(|sm| arch.starts_with(sm.name)) {
        row.set_number("occupancy", sm.occupancy(resources, usage.registers).percent.into());
    }
}

pub fn timestamp() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}
