//! The results of a benchmark, as text and as JSON.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use flashcore::Device;
use flashcore::unstable::{self, Usage};
use flashcore_reference::Accuracy;
use itertools::Itertools;
use serde::Serialize;

use super::timing::{Method, Times};
use crate::provenance::Provenance;
use crate::workload::Workload;
use crate::{kernels, output};

/// One kernel on one workload.
pub struct Measurement {
    pub workload: Workload,
    pub kernel: String,
    /// Whether dispatch chose the kernel.
    pub dispatched: bool,
    pub splits: usize,
    pub flops: f64,
    pub bytes: f64,
    pub accuracy: Accuracy,
    /// Only from a GPU.
    pub times: Option<Times>,
    /// Only from the simulator.
    pub counters: Option<flashcore_sim::Counters>,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    provenance: Provenance,
    #[serde(flatten)]
    method: Method,
    results: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    workload: String,
    kernel: String,
    dispatched: bool,
    splits: usize,
    correct: bool,
    /// Null in JSON if an output is not finite.
    max_error: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    mismatch: Option<String>,
    #[serde(flatten)]
    speed: Option<Speed>,
    resources: Resources,
    #[serde(skip_serializing_if = "Option::is_none")]
    counters: Option<Counters>,
}

#[derive(Serialize)]
struct Speed {
    p50_us: f64,
    p90_us: f64,
    tflops: f64,
    tb_per_s: f64,
}

#[derive(Serialize)]
pub struct Resources {
    pub threads: u32,
    pub registers: u32,
    pub shared_bytes: u32,
    pub spill_bytes: u32,
}

#[derive(Serialize)]
struct Counters {
    blocks: u64,
    tensor_flops: u64,
    shared_wavefronts: u64,
    bank_conflicts: u64,
    sectors_read: u64,
    sectors_written: u64,
    instructions: BTreeMap<&'static str, u64>,
}

impl Report {
    pub fn new(device: &Device, method: Method) -> Self {
        Self { provenance: Provenance::new(device), method, results: Vec::new() }
    }

    pub fn extend(&mut self, device: &Device, measurements: Vec<Measurement>) -> Result<()> {
        for measured in measurements {
            let speed = |Times { p50_us, p90_us }| Speed {
                p50_us,
                p90_us,
                tflops: measured.flops / p50_us / 1e6,
                tb_per_s: measured.bytes / p50_us / 1e6,
            };
            self.results.push(Line {
                workload: measured.workload.to_string(),
                dispatched: measured.dispatched,
                splits: measured.splits,
                correct: measured.accuracy.mismatches == 0,
                max_error: measured.accuracy.out_error,
                mismatch: measured.accuracy.first_mismatch.map(|mismatch| mismatch.to_string()),
                speed: measured.times.map(speed),
                resources: Resources::new(device, &measured.kernel)?,
                counters: measured.counters.map(Counters::new),
                kernel: measured.kernel,
            });
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.results.is_empty()
    }

    pub fn is_correct(&self) -> bool {
        self.results.iter().all(|line| line.correct)
    }

    /// One line for each kernel, the fastest first, under the name of their workload.
    fn timing_table(&self) -> String {
        let mut rows = Vec::new();
        for lines in self.results.chunk_by(|a, b| a.workload == b.workload) {
            let timed = lines.iter().filter_map(|line| Some((line, line.speed.as_ref()?)));
            let by_time = timed.sorted_by(|(_, a), (_, b)| a.p50_us.total_cmp(&b.p50_us));
            rows.extend(by_time.enumerate().map(|(place, (line, speed))| {
                vec![
                    if place == 0 { line.workload.clone() } else { String::new() },
                    line.label(lines.len() > 1),
                    format!("{:.2}", speed.p50_us),
                    format!("{:.2}", speed.p90_us),
                    format!("{:.1}", speed.tflops),
                    format!("{:.2}", speed.tb_per_s),
                    line.error(),
                ]
            }));
        }
        let header = ["shape", "kernel", "p50 µs", "p90 µs", "TFLOP/s", "TB/s", "error"];
        output::table(&header, 2, &rows)
    }
}

impl Resources {
    pub fn new(device: &Device, kernel: &str) -> Result<Self> {
        let block = kernels::compiled(device, kernel)?.variant.resources();
        let Usage { registers, local_bytes: spill_bytes } = unstable::usage(device, kernel)?;
        Ok(Self {
            threads: block.threads,
            registers,
            shared_bytes: block.shared_bytes,
            spill_bytes,
        })
    }
}

impl Counters {
    fn new(counted: flashcore_sim::Counters) -> Self {
        Self {
            blocks: counted.blocks,
            tensor_flops: counted.tensor_flops,
            shared_wavefronts: counted.shared_wavefronts,
            bank_conflicts: counted.bank_conflicts,
            sectors_read: counted.sectors_read,
            sectors_written: counted.sectors_written,
            instructions: counted
                .instructions()
                .map(|(class, count)| (class.name(), count))
                .collect(),
        }
    }
}

impl Line {
    fn label(&self, among_others: bool) -> String {
        let splits =
            if self.splits > 1 { format!(", {} splits", self.splits) } else { String::new() };
        let auto = if self.dispatched && among_others { " (auto)" } else { "" };
        format!("{}{splits}{auto}", self.kernel)
    }

    fn error(&self) -> String {
        format!("{:.1e}{}", self.max_error, if self.correct { "" } else { " WRONG" })
    }

    fn write_simulated(&self, f: &mut fmt::Formatter<'_>, counters: &Counters) -> fmt::Result {
        let Resources { threads, registers, shared_bytes, spill_bytes } = self.resources;
        let Counters {
            blocks,
            shared_wavefronts,
            bank_conflicts,
            sectors_read,
            sectors_written,
            ..
        } = counters;
        let instructions =
            counters.instructions.iter().map(|(class, count)| format!("{class} {count}"));
        writeln!(f, "{}, on {}", self.workload, self.label(false))?;
        writeln!(f, "  error          {} against float64", self.error())?;
        writeln!(
            f,
            "  a block        {threads} threads, {registers} registers each, {shared_bytes} shared bytes, {spill_bytes} spilled"
        )?;
        writeln!(
            f,
            "  work           {blocks} blocks, {} tensor-core FLOPs",
            counters.tensor_flops
        )?;
        writeln!(
            f,
            "  shared memory  {shared_wavefronts} wavefronts, {bank_conflicts} bank conflicts"
        )?;
        writeln!(f, "  global memory  {sectors_read} sectors read, {sectors_written} written")?;
        writeln!(f, "  instructions   {}\n", instructions.format(", "))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", self.provenance)?;
        if self.results.iter().any(|line| line.speed.is_some()) {
            f.write_str(&self.timing_table())?;
        } else {
            let mut counted =
                self.results.iter().filter_map(|line| Some((line, line.counters.as_ref()?)));
            counted.try_for_each(|(line, counters)| line.write_simulated(f, counters))?;
            f.write_str("These are counts from the simulator. They are no GPU timings.")?;
        }
        for Line { workload, kernel, mismatch, .. } in &self.results {
            if let Some(mismatch) = mismatch {
                write!(f, "\nWRONG: {kernel} on {workload}: {mismatch}")?;
            }
        }
        Ok(())
    }
}
