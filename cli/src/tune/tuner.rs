//! One or more searches on one device, each from its log to its report.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::json;

use super::config::{Config, Profiled};
use super::log::Log;
use super::pytorch::PyTorch;
use super::report::Report;
use super::search::Search;
use super::space::{Candidate, describe};
use super::store::Store;
use super::supervisor::{PATIENCE, Supervisor};
use super::trials::Trials;
use super::worker::Request;
use super::{Args, chart};
use crate::files::Destination;
use crate::provenance::Provenance;
use crate::{device, output, progress};

pub struct Tuner<'a> {
    args: &'a Args,
    pub machine: Provenance,
    supervisor: Supervisor,
    pytorch: PyTorch,
}

impl<'a> Tuner<'a> {
    pub fn start(args: &'a Args, options: &device::Options, configs: &[Config]) -> Result<Self> {
        let mut supervisor = Supervisor::new(options)?;
        let machine = supervisor.ask::<Provenance>(&Request::Describe, PATIENCE)?.of_this_command();
        let mut pytorch = PyTorch::default();
        if !machine.simulated {
            let shapes = configs.iter().map(|config| config.shape).collect();
            pytorch = or_note(PyTorch::measure(&args.python, shapes), "PyTorch was not measured");
        }
        Ok(Self { args, machine, supervisor, pytorch })
    }

    pub fn search(&mut self, config: &Config, store: Store) -> Result<Report> {
        let files = Files::of(self.args, config, self.machine.simulated)?;
        let log = self.open_log(config, &store, files.as_ref())?;
        let planned = config.budget.generations.0 as usize * config.budget.population.0 as usize;
        let mut trials = Trials {
            config,
            machine: &self.machine,
            supervisor: &mut self.supervisor,
            store,
            log,
            baselines: self.pytorch.times_on(config.shape),
            default_kernel: String::new(),
            bar: progress::bar(planned.min(config.space.candidates.len()), "candidates"),
        };
        trials.measure_default()?;
        let mut search = Search::new(&config.space, &config.budget, config.seed);
        let ending = search.run(&mut trials)?;

        let ranking = search.ranking().collect_vec();
        let finalists = &ranking[..ranking.len().min(config.trial.finalists.0 as usize)];
        if !self.machine.simulated && !finalists.is_empty() {
            let profiled = match config.trial.profile {
                Profiled::None => &[],
                Profiled::Finalists => finalists,
                Profiled::All => &ranking[..],
            };
            finish(&mut trials, self.args, finalists, profiled)?;
        }
        let report = Report::new(trials, ending, finalists, self.pytorch.version.clone());
        if let Some(files) = files {
            let title = format!("{} on {}", config.shape.workload(), self.machine.card);
            files.write("best.json", Some(serde_json::to_string_pretty(&report)? + "\n"))?;
            files.write("chart.svg", chart::progress(&title, &report.rows)?)?;
        }
        Ok(report)
    }

    fn open_log(&self, config: &Config, store: &Store, files: Option<&Files>) -> Result<Log> {
        let offered = config.space.candidates.iter().map(|c| (&c.name, store.offers(c)));
        let at_first = config.space.axes.iter().map(|axis| &axis.at_first).collect_vec();
        let Provenance { card, arch, commit, .. } = &self.machine;
        // More generations only add to a search, so they are no part of what identifies it.
        let mut budget = json!(config.budget);
        budget["generations"].take();
        let search = json!([config.shape, config.seed, budget, config.trial.tolerance, at_first]);
        let mut hasher = DefaultHasher::new();
        (search.to_string(), offered.collect_vec(), card, arch, commit).hash(&mut hasher);

        // The letter keeps a spreadsheet from taking it for a number.
        let mut log = Log::in_memory(&describe(&config.base).1, format!("s{:x}", hasher.finish()));
        let Some(path) = files.map(|files| files.path("log.csv")) else { return Ok(log) };
        if let Some(moved) = log.keep_in(&path, self.args.restart)? {
            eprintln!("note: the log of an earlier search is now {}", moved.display());
        } else if !log.rows.is_empty() {
            eprintln!("note: resuming after the {} rows of {}", log.rows.len(), path.display());
        }
        Ok(log)
    }
}

/// Races the finalists, and profiles some candidates.
fn finish(
    trials: &mut Trials,
    args: &Args,
    finalists: &[&Candidate],
    profiled: &[&Candidate],
) -> Result<()> {
    trials.bar.set_message("timing the finalists side by side");
    trials.load(if profiled.len() > finalists.len() { profiled } else { finalists })?;
    trials.race(finalists).context("in the race between the finalists")?;
    if !profiled.is_empty() {
        trials.bar.set_message("profiling");
        let profiling = trials.profile(&args.ncu, profiled);
        trials.bar.suspend(|| or_note(profiling, "the ncu columns stay empty"));
    }
    Ok(())
}

/// For what a search can do without.
fn or_note<T: Default>(result: Result<T>, consequence: &str) -> T {
    result.unwrap_or_else(|error| {
        eprintln!("note: {consequence}: {}", output::one_line(&error));
        T::default()
    })
}

/// The files of one search.
struct Files {
    folder: PathBuf,
    prefix: String,
}

impl Files {
    /// A lone candidate has none, and the simulator's never replace those from a GPU.
    fn of(args: &Args, config: &Config, simulated: bool) -> Result<Option<Self>> {
        if !args.only.is_empty() {
            return Ok(None);
        }
        let folder = args.out.clone();
        ensure!(!folder.is_file(), "--out {} is a file, not a folder", folder.display());
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        let prefix = format!("{}{}", config.name, if simulated { "_sim" } else { "" });
        Ok(Some(Self { folder, prefix }))
    }

    fn path(&self, suffix: &str) -> PathBuf {
        self.folder.join(format!("{}_{suffix}", self.prefix))
    }

    fn write(&self, suffix: &str, text: Option<String>) -> Result<()> {
        text.map_or(Ok(()), |text| Destination::new(&self.path(suffix))?.write(text.as_bytes()))
    }
}
