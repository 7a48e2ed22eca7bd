//! The summary of a check, as text and as JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use flashcore::Device;
use flashcore_reference::Accuracy;
use itertools::Itertools;
use serde::Serialize;

use super::agreement::Agreement;
use super::cases::Case;
use crate::output;
use crate::provenance::Provenance;

/// The text spells out this many failures, and names this many more.
const DETAILED_FAILURES: usize = 10;
const NAMED_FAILURES: usize = 20;

pub struct Outcome {
    pub kernel: Option<String>,
    pub verdict: Verdict,
}

pub enum Verdict {
    Passed {
        accuracy: Accuracy,
        agreement: Option<Agreement>,
    },
    /// The forced kernel cannot run the case.
    Skipped,
    Failed(String),
    /// It failed, and left the GPU unusable.
    Fatal(String),
}

impl Outcome {
    pub fn is_fatal(&self) -> bool {
        matches!(self.verdict, Verdict::Fatal(_))
    }
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    provenance: Provenance,
    seconds: f64,
    total: Tally,
    /// The cases after one that left the GPU unusable.
    not_run: usize,
    stopped_at: Option<String>,
    groups: BTreeMap<String, Tally>,
    kernels: BTreeMap<String, Tally>,
    failures: Vec<Failure>,
}

#[derive(Default, Serialize)]
struct Tally {
    passed: usize,
    failed: usize,
    skipped: usize,
    /// Of the cases that passed, the largest error as a share of what the accuracy bound allows.
    share_of_bound: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    agreement: Option<Agreement>,
}

#[derive(Serialize)]
struct Failure {
    case: String,
    workload: String,
    kernel: Option<String>,
    cause: String,
}

impl Tally {
    fn add(&mut self, verdict: &Verdict) {
        match verdict {
            Verdict::Passed { accuracy, agreement } => {
                self.passed += 1;
                self.share_of_bound = self.share_of_bound.max(accuracy.share_of_bound);
                if let Some(agreement) = agreement {
                    self.agreement.get_or_insert_default().add(agreement);
                }
            }
            Verdict::Skipped => self.skipped += 1,
            Verdict::Failed(_) | Verdict::Fatal(_) => self.failed += 1,
        }
    }

    fn cells(&self, group: &str) -> Vec<String> {
        let mut cells = vec![group.to_owned()];
        cells.extend([self.passed, self.failed, self.skipped].map(|count| count.to_string()));
        cells.push(format!("{:.2}", self.share_of_bound));
        let agreement = self.agreement.unwrap_or_default();
        let bit_equal = 100.0 * agreement.bit_equal as f64 / agreement.values.max(1) as f64;
        cells.extend([
            format!("{bit_equal:.2}%"),
            format!("{:.2}", agreement.out_steps),
            format!("{:.1e}", agreement.lse_difference),
        ]);
        cells
    }
}

impl Report {
    pub fn new(device: &Device, cases: &[Case], outcomes: &[Outcome], time: Duration) -> Self {
        let mut report = Self {
            provenance: Provenance::new(device),
            seconds: time.as_secs_f64(),
            total: Tally::default(),
            not_run: cases.len() - outcomes.len(),
            stopped_at: None,
            groups: BTreeMap::new(),
            kernels: BTreeMap::new(),
            failures: Vec::new(),
        };
        for (case, Outcome { kernel, verdict }) in cases.iter().zip(outcomes) {
            let group = case.name.split('/').next().unwrap_or_default();
            report.total.add(verdict);
            report.groups.entry(group.to_owned()).or_default().add(verdict);
            if let Some(kernel) = kernel {
                report.kernels.entry(kernel.clone()).or_default().add(verdict);
            }
            if let Verdict::Failed(cause) | Verdict::Fatal(cause) = verdict {
                report.failures.push(Failure {
                    case: case.name.clone(),
                    workload: case.workload.to_string(),
                    kernel: kernel.clone(),
                    cause: cause.clone(),
                });
            }
            if let Verdict::Fatal(cause) = verdict {
                report.stopped_at = Some(format!("{}: {cause}", case.name));
            }
        }
        report
    }

    /// Whether nothing failed, and something passed.
    pub fn is_success(&self) -> bool {
        self.total.failed == 0 && self.total.passed > 0
    }

    fn write_failures(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Failures of one kernel in one group tend to have one cause, so each such kind comes first.
        let kind = |failure: &Failure| {
            (failure.kernel.clone(), failure.case.split('/').next().map(str::to_owned))
        };
        let firsts = self.failures.iter().unique_by(|failure| kind(failure));
        let mut ordered = firsts.chain(&self.failures).unique_by(|failure| &failure.case);
        for Failure { case, workload, kernel, cause } in ordered.by_ref().take(DETAILED_FAILURES) {
            let kernel = kernel.as_deref().unwrap_or("no kernel");
            writeln!(f, "\nFAILED {case}\n  {workload}, on {kernel}\n  {cause}")?;
        }
        let named = ordered.by_ref().take(NAMED_FAILURES).map(|failure| &failure.case).join(", ");
        match ordered.count() {
            _ if named.is_empty() => {}
            0 => writeln!(f, "\nAlso failed: {named}")?,
            more => writeln!(f, "\nAlso failed: {named}, and {more} that --json lists")?,
        }
        let failing = self.kernels.iter().filter(|(_, tally)| tally.failed > 0);
        let failing =
            failing.map(|(name, t)| format!("{name} {}/{}", t.failed, t.failed + t.passed));
        match failing.collect::<Vec<_>>().join(", ") {
            failing if failing.is_empty() => Ok(()),
            failing => writeln!(f, "\nFailures by kernel: {failing}"),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = [
            "group",
            "passed",
            "failed",
            "skipped",
            "error/bound",
            "bit-equal",
            "steps apart",
            "LSE apart",
        ];
        let columns = if self.total.agreement.is_some() { header.len() } else { 5 };
        let rows: Vec<_> = self.groups.iter().map(|(group, tally)| tally.cells(group)).collect();
        writeln!(f, "{}\n\n{}", self.provenance, output::table(&header[..columns], 1, &rows))?;
        self.write_failures(f)?;
        if let Some(stop) = &self.stopped_at {
            writeln!(f, "\nSTOPPED at {stop}")?;
            writeln!(
                f,
                "The GPU is unusable after that, so {} cases did not run; --skip leaves it out.",
                self.not_run
            )?;
        }
        let Tally { passed, failed, skipped, .. } = self.total;
        write!(f, "\n{passed} passed, {failed} failed, {skipped} skipped in {:.1} s", self.seconds)
    }
}
