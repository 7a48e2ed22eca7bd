//! What a search found, as text and as JSON.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use super::log::Row;
use super::pytorch::{SDPA, Times};
use super::search::Ending;
use super::shape::Shape;
use super::space::{Candidate, Parameters, describe};
use super::trials::{OWN_DEFAULT, Trials, timestamp};
use crate::output;
use crate::provenance::Provenance;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    machine: Provenance,
    commit_sha: Option<String>,
    timestamp: String,
    shape: Shape,
    seed: u64,
    pub ending: Ending,
    /// The finalists, the fastest first; none without a GPU.
    pub top_k: Vec<Finalist>,
    /// The one of the baselines that speedups are over.
    baseline: Option<&'static str>,
    pub baselines: Times,
    pub default_kernel: String,
    pytorch: Option<String>,
    candidates: Vec<Tried>,
    #[serde(skip)]
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Finalist {
    pub variant_id: String,
    params: Parameters,
    /// From the race between the finalists.
    pub time_us: f64,
    sdpa_us: Option<f64>,
    speedup: f64,
    generation: u32,
}

#[derive(Serialize)]
struct Tried {
    variant_id: String,
    time_us: Option<f64>,
    failure: Option<String>,
}

impl Report {
    pub fn new(
        trials: Trials,
        ending: Ending,
        finalists: &[&Candidate],
        pytorch: Option<String>,
    ) -> Self {
        let baseline = trials.baseline();
        let finalist = |candidate: &&Candidate| {
            let row = trials.log.find(&candidate.name)?;
            let time_us = row.number("final_us")?;
            Some(Finalist {
                variant_id: candidate.name.clone(),
                params: describe(&candidate.variant).1,
                time_us,
                sdpa_us: trials.baselines.get(SDPA).copied(),
                speedup: baseline?.1 / time_us,
                generation: row.number("generation")? as u32,
            })
        };
        let tried = |row: &Row| Tried {
            variant_id: row.text("variant_id").to_owned(),
            time_us: row.number("time_us"),
            failure: Some(row.text("failure").to_owned()).filter(|cause| !cause.is_empty()),
        };
        let timed = finalists.iter().filter_map(finalist);
        Self {
            machine: trials.machine.clone(),
            commit_sha: trials.machine.commit.clone(),
            timestamp: timestamp(),
            shape: trials.shape(),
            seed: trials.config.seed,
            ending,
            top_k: timed.sorted_by(|a, b| a.time_us.total_cmp(&b.time_us)).collect(),
            baseline: baseline.map(|(name, _)| name),
            pytorch,
            candidates: trials.log.rows.iter().map(tried).collect(),
            baselines: trials.baselines,
            default_kernel: trials.default_kernel,
            rows: trials.log.rows,
        }
    }

    /// Whether the search ran its course, and found a correct kernel.
    pub fn succeeded(&self) -> bool {
        self.ending != Ending::FailuresInARow && self.candidates.iter().any(|c| c.failure.is_none())
    }

    fn candidate_table(&self) -> String {
        const COLUMNS: [(&str, &str); 10] = [
            ("variant_id", "candidate"),
            ("generation", "gen"),
            ("registers", "registers"),
            ("spill_bytes", "spilled B"),
            ("occupancy", "occupancy %"),
            ("ncu_eligible_warps", "eligible warps"),
            ("time_us", "p50 µs"),
            ("speedup", "speedup"),
            ("max_error", "error"),
            ("correct", "correct"),
        ];
        let cell = |text: &str| if text.is_empty() { "-".into() } else { text.to_owned() };
        let cells = |row: &Row| COLUMNS.map(|(column, _)| cell(row.text(column))).into();
        let rows = self.rows.iter().map(cells).collect_vec();
        output::table(&COLUMNS.map(|(_, title)| title), 1, &rows)
    }

    /// The finalists and the baselines, the fastest first.
    fn final_table(&self, baseline_us: f64) -> String {
        let finalists = self.top_k.iter().map(|top| (top.variant_id.clone(), top.time_us));
        let label = |name: &String| match name.as_str() {
            OWN_DEFAULT => format!("({name}: {})", self.default_kernel),
            _ => format!("({name})"),
        };
        let baselines = self.baselines.iter().map(|(name, &time_us)| (label(name), time_us));
        let by_time = finalists.chain(baselines).sorted_by(|a, b| a.1.total_cmp(&b.1));
        let cells = |(name, us): (_, f64)| {
            vec![name, format!("{us:.2}"), format!("{:.2}×", baseline_us / us)]
        };
        output::table(
            &["finalist (baseline)", "p50 µs", "speedup"],
            1,
            &by_time.map(cells).collect_vec(),
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n{}\n\n{}\n", self.machine, self.shape.workload(), self.candidate_table())?;
        for Tried { variant_id, failure, .. } in &self.candidates {
            failure.iter().try_for_each(|cause| writeln!(f, "FAILED {variant_id}: {cause}"))?;
        }
        if self.ending == Ending::FailuresInARow {
            writeln!(f, "Too many failures in a row ended the search.")?;
        }
        let Some(baseline) = self.baseline else {
            return write!(f, "The simulator checked the candidates. Times need a GPU.");
        };
        let meaning = match baseline {
            SDPA => "PyTorch's scaled_dot_product_attention",
            _ => "FlashCore's default kernel, since PyTorch was not measured",
        };
        write!(f, "{}\n\nSpeedups are over {meaning}.", self.final_table(self.baselines[baseline]))
    }
}
