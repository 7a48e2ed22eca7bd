//! Judges measurements against thresholds.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::Serialize;

use super::ncu::Counters;

#[derive(clap::Args)]
#[command(next_help_heading = "Thresholds (pass/good/excellent; - for none)")]
pub struct Thresholds {
    /// The largest error against float64; gradients and f16 scores are held to their own bounds
    #[arg(long, value_name = "X", default_value = "2e-3")]
    max_error: f64,
    /// The most microseconds on the small shape
    #[arg(long, value_name = "P/G/E", default_value = "30/24/20", allow_hyphen_values = true)]
    latency: Levels,
    /// The least achieved occupancy, in percent
    #[arg(long, value_name = "P/G/E", default_value = "20/25/30", allow_hyphen_values = true)]
    occupancy: Levels,
    /// The fewest eligible warps for each scheduler
    #[arg(long, value_name = "P/G/E", default_value = "2/3/4", allow_hyphen_values = true)]
    eligible_warps: Levels,
    /// The least use of issue slots, in percent
    #[arg(long, value_name = "P/G/E", default_value = "-/60/70", allow_hyphen_values = true)]
    issue_slots: Levels,
    /// The least activity of the tensor cores, in percent
    #[arg(long, value_name = "P/G/E", default_value = "-/65/70", allow_hyphen_values = true)]
    tensor_activity: Levels,
}

/// The thresholds for pass, good and excellent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Levels([Option<f64>; 3]);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Miss,
    /// Short of every threshold, of a gate that has none for passing.
    Low,
    Pass,
    Good,
    Excellent,
}

#[derive(Serialize)]
pub struct Gate {
    pub name: &'static str,
    pub value: Option<f64>,
    pub thresholds: Levels,
    pub verdict: Verdict,
}

impl Gate {
    pub fn builds(loaded: bool) -> Self {
        let verdict = if loaded { Verdict::Pass } else { Verdict::Miss };
        Self { name: "builds", value: None, thresholds: Levels::default(), verdict }
    }

    fn new(
        name: &'static str,
        value: f64,
        thresholds: Levels,
        meets: fn(&f64, &f64) -> bool,
    ) -> Self {
        let levels =
            thresholds.0.into_iter().zip([Verdict::Pass, Verdict::Good, Verdict::Excellent]);
        let met = levels.rev().find(|(threshold, _)| threshold.is_some_and(|t| meets(&value, &t)));
        let short = if thresholds.0[0].is_some() { Verdict::Miss } else { Verdict::Low };
        Self {
            name,
            value: Some(value),
            thresholds,
            verdict: met.map_or(short, |(_, verdict)| verdict),
        }
    }
}

impl Thresholds {
    /// `within_bound` says whether the result met the accuracy bound of its kernel.
    pub fn correctness(&self, error: f64, within_bound: bool, has_wider_bound: bool) -> Gate {
        let limit = (!has_wider_bound).then_some(self.max_error);
        let passes = within_bound && limit.is_none_or(|limit| error <= limit);
        let verdict = if passes { Verdict::Pass } else { Verdict::Miss };
        Gate {
            name: "largest error",
            value: Some(error),
            thresholds: Levels([limit, None, None]),
            verdict,
        }
    }

    pub fn latency(&self, p50_us: f64) -> Gate {
        Gate::new("latency, µs", p50_us, self.latency, f64::le)
    }

    pub fn counters(&self, counters: &Counters) -> [Gate; 4] {
        [
            ("achieved occupancy, %", counters.occupancy_percent, self.occupancy),
            ("eligible warps", counters.eligible_warps, self.eligible_warps),
            ("issue slots, %", counters.issue_slots_percent, self.issue_slots),
            ("tensor activity, %", counters.tensor_activity_percent, self.tensor_activity),
        ]
        .map(|(name, value, thresholds)| Gate::new(name, value, thresholds, f64::ge))
    }
}

impl FromStr for Levels {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let level = |word: &str| match word.trim() {
            "-" => Some(None),
            number => number.parse().ok().filter(|number: &f64| number.is_finite()).map(Some),
        };
        let levels: Option<Vec<_>> = text.split('/').map(level).collect();
        let levels = levels.and_then(|levels| levels.try_into().ok());
        levels.map(Self).ok_or("expected pass/good/excellent, as in 20/25/30 or -/60/70")
    }
}

impl fmt::Display for Levels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.0.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let words = self.0[..count].iter().map(|level| level.map_or("-".into(), |n| n.to_string()));
        write!(f, "{}", words.format(" / "))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::Verdict::*;
    use super::*;

    fn thresholds(flags: &[&str]) -> Result<Thresholds, clap::Error> {
        #[derive(Parser)]
        #[command(no_binary_name = true)]
        struct Flags {
            #[command(flatten)]
            thresholds: Thresholds,
        }
        Flags::try_parse_from(flags).map(|flags| flags.thresholds)
    }

    #[test]
    fn lower_latency_is_better_and_a_threshold_counts_as_met() {
        let defaults = thresholds(&[]).unwrap();
        let verdicts = [30.1, 30.0, 24.0, 5.4, f64::NAN].map(|us| defaults.latency(us).verdict);
        assert_eq!(verdicts, [Miss, Pass, Good, Excellent, Miss]);
    }

    #[test]
    fn higher_counters_are_better_and_miss_only_where_there_is_a_pass_mark() {
        let counters = Counters {
            duration_us: 400.0,
            sm_busy_percent: 85.0,
            dram_use_percent: 9.0,
            tensor_activity_percent: 85.0,
            occupancy_percent: 14.0,
            eligible_warps: 0.6,
            issue_slots_percent: 41.0,
            bank_conflicts: 0.0,
        };
        let verdicts =
            |flags| thresholds(flags).unwrap().counters(&counters).map(|gate| gate.verdict);
        assert_eq!(verdicts(&[]), [Miss, Miss, Low, Excellent]);
        assert_eq!(
            verdicts(&["--occupancy", "-/14/15", "--issue-slots", "50/60/70"]),
            [Good, Miss, Miss, Excellent]
        );
    }

    #[test]
    fn a_result_must_meet_its_own_bound_and_the_limit() {
        let defaults = thresholds(&[]).unwrap();
        for (error, within_bound, has_wider_bound, verdict) in [
            (2e-3, true, false, Pass),
            (3e-3, true, false, Miss),
            (1e-4, false, false, Miss),
            (f64::NAN, true, false, Miss),
            (3e-3, true, true, Pass),
            (3e-2, false, true, Miss),
        ] {
            assert_eq!(defaults.correctness(error, within_bound, has_wider_bound).verdict, verdict);
        }
    }

    #[test]
    fn thresholds_are_three_numbers() {
        for bad in ["30", "30/24/20/10", "30/x/20", "nan/1/2", ""] {
            assert!(thresholds(&["--latency", bad]).is_err(), "{bad}");
        }
    }
}
