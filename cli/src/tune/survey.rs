//! Races the shipped kernels on many shapes: to write the library's tuning table, and to audit
//! dispatch on shapes that are not in it.

use std::fmt;

use anyhow::{Context, Result, ensure};
use flashcore::Device;
use flashcore::unstable::TunedShape;
use flashcore_kernels::variants::{Element, Scores, Variant};
use itertools::{Itertools, iproduct};
use serde::Serialize;

use super::shape::Shape;
use super::supervisor::Supervisor;
use crate::bench::{self, Measurement, Method};
use crate::device::{self, is_simulated};
use crate::kernels::{self, KernelInfo};
use crate::provenance::Provenance;
use crate::{output, progress};

const METHOD: Method = Method::new(7, 1);
/// Parameters whose worth depends on what holds the clock down, which so short a race cannot tell.
pub const UNDECIDED: &[&str] = &["cluster_blocks"];

/// Batch, heads, KV heads, queries, keys and dim.
type Sizes = [u32; 6];

/// Shapes of common models, none of which is among the [`tuned`] ones. Every second is causal.
const HELD_OUT: [Sizes; 20] = [
    [32, 12, 12, 197, 197, 64],
    [8, 12, 12, 1024, 1024, 64],
    [4, 20, 20, 1500, 1500, 64],
    [1, 14, 2, 3000, 3000, 64],
    [2, 10, 10, 4096, 77, 64],
    [1, 32, 4, 700, 700, 64],
    [1, 48, 48, 6000, 6000, 64],
    [2, 32, 32, 1536, 1536, 96],
    [8, 16, 16, 729, 729, 72],
    [1, 32, 8, 300, 300, 128],
    [1, 24, 24, 4608, 4608, 128],
    [2, 32, 8, 3000, 3000, 128],
    [3, 16, 16, 640, 640, 128],
    [1, 32, 8, 512, 10_000, 128],
    [24, 32, 8, 1, 3000, 128],
    [6, 28, 4, 4, 6000, 128],
    [2, 12, 12, 1300, 1300, 192],
    [1, 16, 8, 2500, 2500, 256],
    [5, 8, 8, 400, 400, 256],
    [1, 8, 1, 7000, 7000, 256],
];

fn shape([batch, heads, kv_heads, seq_q, seq_k, dim]: Sizes, causal: bool) -> Shape {
    let sizes = TunedShape { batch, heads, kv_heads, seq_q, seq_k, dim, dim_v: dim, causal };
    Shape { sizes, dtype: Element::F16 }
}

/// The shapes of the library's table: short and long sequences, on an idle and on a full card.
pub fn tuned() -> Vec<Shape> {
    let sizes = |dim: u32| {
        let full = [256, 1024, 4096, 16_384].map(|seq| (16_384 / seq, 2048 / dim, seq));
        full.into_iter().chain([(1, 8, 512), (1, 32, 512), (1, 8, 2048), (1, 32, 2048)])
    };
    let dense = [64, 128, 256].into_iter().flat_map(|dim| {
        sizes(dim).map(move |(batch, heads, seq)| [batch, heads, heads, seq, seq, dim])
    });
    iproduct!(dense, [false, true]).map(|(sizes, causal)| shape(sizes, causal)).collect()
}

pub fn held_out() -> Vec<Shape> {
    HELD_OUT.iter().zip(0..).map(|(&sizes, nth)| shape(sizes, nth % 2 == 1)).collect()
}

#[derive(Serialize)]
pub struct Survey {
    #[serde(flatten)]
    pub machine: Provenance,
    /// The mean of the ratios.
    mean_ratio: f64,
    pub results: Vec<Race>,
}

#[derive(Serialize)]
pub struct Race {
    pub shape: Shape,
    dispatched: String,
    dispatched_us: f64,
    best: String,
    pub best_us: f64,
    /// The dispatched kernel's time over the best.
    ratio: f64,
    #[serde(skip)]
    pub winner: Variant,
    /// Every kernel in the race, with its time.
    times_us: Vec<(String, f64)>,
}

impl Survey {
    pub fn new(options: &device::Options, shapes: &[Shape]) -> Result<Self> {
        let device = options.open()?;
        ensure!(!is_simulated(&device), "racing the shipped kernels needs a GPU");
        let names = shapes.iter().flat_map(|shape| contenders(&device, shape)).unique();
        let names = names.map(str::to_owned).collect_vec();
        Supervisor::new(options)?.compile_side_by_side(options.kernels.as_deref(), &names);

        let race = |shape: &Shape| Race::new(&device, *shape).context(shape.workload().to_string());
        let shapes = progress::bar(shapes.len(), "shapes").wrap_iter(shapes.iter());
        let results: Vec<_> = shapes.map(race).try_collect()?;
        let mean_ratio = results.iter().map(|race| race.ratio).sum::<f64>() / results.len() as f64;
        Ok(Self { machine: Provenance::new(&device), mean_ratio, results })
    }
}

/// The kernels that could replace dispatch's choice. Those for twice the dim are no match.
fn contenders<'a>(device: &'a Device, shape: &Shape) -> Vec<&'a str> {
    let TunedShape { dim, dim_v, .. } = shape.sizes;
    let competes = |name: &&str| -> Result<bool> {
        let variant = kernels::compiled(device, name)?.variant;
        let kernel = KernelInfo::new(device, name)?;
        let fits = (dim..2 * dim).contains(&(kernel.dim as u32)) && dim_v <= kernel.dim_v as u32;
        Ok(fits
            && variant.element == shape.dtype
            && variant.is_dispatchable()
            && (kernel.lean_round.is_none() || shape.sizes.seq_q == 1)
            && kernel.scores == Scores::Plain)
    };
    device.kernel_names().filter(|name| competes(name).unwrap_or(false)).collect()
}

impl Race {
    fn new(device: &Device, shape: Shape) -> Result<Self> {
        let named = contenders(device, &shape).into_iter().map(Some);
        let entrants = [None].into_iter().chain(named).collect_vec();
        let measured = bench::measure(device, &shape.workload(), &entrants, &METHOD)?;
        let time = |Measurement { kernel, accuracy, times, .. }: Measurement| {
            ensure!(accuracy.mismatches == 0, "{kernel} gives a wrong result");
            Ok((kernel, times.context("there is no time")?.p50_us))
        };
        let all: Vec<_> = measured.into_iter().map(time).try_collect()?;
        // Dispatch's choice ran twice. Taking the better of two times would flatter it.
        let times_us = all.into_iter().unique_by(|(kernel, _)| kernel.clone()).collect_vec();
        let (dispatched, dispatched_us) = times_us[0].clone();
        let fastest = times_us.iter().min_by(|a, b| a.1.total_cmp(&b.1));
        let (best, best_us) = fastest.context("no kernel ran")?.clone();
        let winner = kernels::compiled(device, &best)?.variant;
        let ratio = dispatched_us / best_us;
        Ok(Self { shape, dispatched, dispatched_us, best, best_us, ratio, winner, times_us })
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells = |race: &Race| {
            let best = if race.best == race.dispatched { "the same" } else { &race.best };
            let names = [race.shape.workload().to_string(), race.dispatched.clone(), best.into()];
            let numbers = [race.dispatched_us, race.best_us, race.ratio].map(|x| format!("{x:.2}"));
            [names, numbers].concat()
        };
        let header = ["shape", "dispatched", "best", "dispatched µs", "best µs", "ratio"];
        let table = output::table(&header, 3, &self.results.iter().map(cells).collect_vec());
        let percent = 100.0 * (self.mean_ratio - 1.0);
        write!(
            f,
            "{}\n\n{table}\n\nOn average, dispatch takes {percent:.1}% longer than the best.",
            self.machine
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_audited_shape_is_tuned_and_each_has_a_race() {
        let device = Device::simulator(flashcore::Arch::Sm90a);
        let tuned = tuned();
        for shape in held_out() {
            assert!(!tuned.contains(&shape), "{shape:?}");
            assert!(contenders(&device, &shape).len() >= 2, "{shape:?}");
        }
    }
}
