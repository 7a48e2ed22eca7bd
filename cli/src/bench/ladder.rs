//! `bench --ladder` and `--sweep`: what each change to the `tiled` kernel gains, and what it costs.

use std::fmt;

use anyhow::{Context, Result, ensure};
use flashcore::{Arch, Device};
use flashcore_kernels::variants::Tiled;
use itertools::Itertools;
use serde::Serialize;

use super::report::{Measurement, Resources};
use super::timing::Method;
use crate::provenance::Provenance;
use crate::workload::{Operands, Workload};
use crate::{output, progress};

#[derive(clap::Args)]
#[group(id = "series", multiple = false, conflicts_with = "kernel")]
pub struct Series {
    /// Compare the rungs of the `tiled` kernel's ladder, and then `ampere` and `hopper`
    #[arg(long)]
    ladder: bool,
    /// Compare the `tiled` kernel's top rung at five tile shapes, with 4 and 8 warps
    #[arg(long)]
    sweep: bool,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    provenance: Provenance,
    #[serde(flatten)]
    method: Method,
    results: Vec<Rung>,
}

#[derive(Serialize)]
struct Rung {
    workload: String,
    rung: String,
    kernel: String,
    /// Only from a GPU, as is the gain.
    p50_us: Option<f64>,
    /// How many times as fast it is as the rung before.
    gain: Option<f64>,
    resources: Resources,
    max_error: f64,
    correct: bool,
}

impl Series {
    pub fn is_asked_for(&self) -> bool {
        self.ladder || self.sweep
    }

    pub fn measure(
        &self,
        device: &Device,
        workloads: &[Workload],
        method: Method,
    ) -> Result<Report> {
        let mut report = Report { provenance: Provenance::new(device), method, results: vec![] };
        for workload in progress::bar(workloads.len(), "shapes").wrap_iter(workloads.iter()) {
            let rungs = self.rungs(device, workload).context(workload.to_string())?;
            let names = rungs.iter().map(|(_, kernel)| Some(&**kernel)).collect_vec();
            let measured = super::measure(device, workload, &names, &method)?;
            report.extend(device, &rungs, measured)?;
        }
        Ok(report)
    }

    /// The label and the kernel of each rung, in order.
    fn rungs(&self, device: &Device, workload: &Workload) -> Result<Vec<(String, String)>> {
        let longest = workload.dim.max(workload.dim_v);
        let kernel = |config: Tiled| config.variant().to_string();
        let mut rungs = if self.sweep {
            ensure!(longest <= 64, "the kernels of --sweep take dims up to 64");
            let label = |c: Tiled| format!("{}×{}, {} warps", c.block_m, c.block_n, c.num_warps);
            Tiled::tile_sweep(64).map(|config| (label(config), kernel(config))).collect_vec()
        } else {
            let ladder = Tiled::ladder(if longest <= 64 { 64 } else { 128 });
            ladder.map(|(label, config)| (label.to_owned(), kernel(config))).into()
        };

        // What the first rung cannot run, none can.
        let operands = Operands::new(device, workload, &workload.inputs())?;
        operands.attention().kernel(&*rungs[0].1).plan(device)?;
        if self.ladder {
            let on_hopper = device.arch() == Arch::Sm90a;
            let older = device.with_arch(if on_hopper { Arch::Sm80 } else { device.arch() })?;
            let families = [Some(("ampere", &older)), on_hopper.then_some(("hopper", device))];
            for (family, device) in families.into_iter().flatten() {
                let plan = operands.attention().plan(device)?;
                rungs.extend(plan.kernel_name().map(|name| (family.into(), name.into())));
            }
        }
        Ok(rungs)
    }
}

impl Report {
    /// Adds the rungs that were measured; one that does not fit the card is not among them.
    fn extend(
        &mut self,
        device: &Device,
        rungs: &[(String, String)],
        measurements: Vec<Measurement>,
    ) -> Result<()> {
        let mut before_us = None;
        for Measurement { workload, kernel, accuracy, times, .. } in measurements {
            let label = rungs.iter().find(|(_, name)| *name == kernel).map(|(label, _)| label);
            let p50_us = times.map(|times| times.p50_us);
            self.results.push(Rung {
                workload: workload.to_string(),
                rung: label.unwrap_or(&kernel).clone(),
                p50_us,
                gain: before_us.zip(p50_us).map(|(before, now)| before / now),
                resources: Resources::new(device, &kernel)?,
                max_error: accuracy.out_error,
                correct: accuracy.mismatches == 0,
                kernel,
            });
            before_us = p50_us;
        }
        Ok(())
    }

    pub fn is_correct(&self) -> bool {
        self.results.iter().all(|rung| rung.correct)
    }
}

impl Rung {
    const HEADER: [&str; 8] =
        ["rung", "kernel", "p50 µs", "gain", "registers", "shared B", "spilled B", "error"];

    fn cells(&self) -> Vec<String> {
        let Resources { registers, shared_bytes, spill_bytes, .. } = self.resources;
        vec![
            self.rung.clone(),
            self.kernel.clone(),
            self.p50_us.map_or("-".into(), |time| format!("{time:.2}")),
            self.gain.map_or("-".into(), |gain| format!("{gain:.2}×")),
            registers.to_string(),
            shared_bytes.to_string(),
            spill_bytes.to_string(),
            format!("{:.1e}{}", self.max_error, if self.correct { "" } else { " WRONG" }),
        ]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.provenance)?;
        for rungs in self.results.chunk_by(|a, b| a.workload == b.workload) {
            let rows = rungs.iter().map(Rung::cells).collect_vec();
            write!(f, "\n\n{}\n{}", rungs[0].workload, output::table(&Rung::HEADER, 2, &rows))?;
        }
        if self.results.iter().all(|rung| rung.p50_us.is_none()) {
            f.write_str("\n\nThe simulator checks results. Times need a GPU.")?;
        }
        Ok(())
    }
}
