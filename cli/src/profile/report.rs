//! The profile of one kernel, as text and as JSON.

use std::fmt;

use serde::Serialize;

use super::gates::{Gate, Verdict};
use super::ncu::Counters;
use crate::output;

#[derive(Default, Serialize)]
pub struct Profile {
    pub kernel: String,
    /// The workload of the error and the latency.
    pub small_workload: Option<String>,
    /// The workload of the counters.
    pub counted_workload: Option<String>,
    /// In order. They end early if the kernel does not build or is wrong.
    pub gates: Vec<Gate>,
    pub counters: Option<Counters>,
    /// What kept the remaining gates from being judged.
    pub stopped_by: Option<String>,
}

impl Profile {
    pub fn has_miss(&self) -> bool {
        self.gates.iter().any(|gate| gate.verdict == Verdict::Miss)
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let judged = self.gates.iter().map(|gate| {
            let value = gate.value.map(number).unwrap_or_default();
            let verdict = format!("{:?}", gate.verdict).to_lowercase();
            vec![gate.name.into(), value, gate.thresholds.to_string(), verdict]
        });
        let unjudged = self.counters.iter().flat_map(|counters| {
            [
                ("SM busy, %", number(counters.sm_busy_percent)),
                ("DRAM use, %", number(counters.dram_use_percent)),
                ("bank conflicts", counters.bank_conflicts.to_string()),
            ]
        });
        judged
            .chain(
                unjudged
                    .map(|(name, value)| vec![name.into(), value, String::new(), String::new()]),
            )
            .collect()
    }
}

fn number(value: f64) -> String {
    if value != 0.0 && value < 0.1 { format!("{value:.1e}") } else { format!("{value:.2}") }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.kernel)?;
        for (label, text) in [
            ("error and latency on", &self.small_workload),
            ("counters on", &self.counted_workload),
            ("stopped:", &self.stopped_by),
        ] {
            text.iter().try_for_each(|text| writeln!(f, "{label} {text}"))?;
        }
        let header = ["", "measured", "pass / good / excellent", "verdict"];
        write!(f, "\n{}", output::table(&header, 1, &self.rows()))
    }
}
