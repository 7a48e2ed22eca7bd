//! Gathers the facts about one kernel.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use flashcore_kernels::occupancy::Sm;
use flashcore_kernels::variants::{Kernel as Family, Target, Variant};
use serde::{Deserialize, Serialize};

use super::listing::Listing;
use super::mix::{LoopMix, Mix};
use crate::ptx::Kernel;
use crate::ptx::ptxas::Ptxas;
use crate::{files, process, tools, workspace};

/// The problem on which the simulator counts: one head, and enough keys for a few blocks.
pub const SIMULATED_SHAPE: &str = "--batch 1 --heads 1 --seq 256";

/// What a kernel uses and does.
#[derive(Serialize)]
pub struct Report {
    pub name: String,
    pub variant: Variant,
    pub threads: u32,
    pub shared_bytes: u32,
    pub shared_tiles: Vec<(&'static str, u32)>,
    /// One for each architecture that can run the kernel's PTX.
    pub fits: Vec<Fit>,
    /// The architecture that `loads` and `sass_loop` describe.
    pub arch: &'static str,
    pub loads: Mix,
    pub ptx_loop: LoopMix,
    pub sass_loop: LoopMix,
    pub simulated: Option<BankCounters>,
}

/// How a kernel fits one architecture.
#[derive(Serialize)]
pub struct Fit {
    pub arch: &'static str,
    pub registers: u32,
    pub spill_bytes: u32,
    pub stack_bytes: u32,
    pub blocks_per_sm: u32,
    pub occupancy_percent: f32,
    pub limiters: Vec<&'static str>,
}

/// The simulator's view of shared memory.
#[derive(Serialize, Deserialize)]
pub struct BankCounters {
    pub shared_wavefronts: u64,
    pub bank_conflicts: u64,
}

/// The programs that supply the facts.
pub struct Inspector {
    ptxas: Ptxas,
    nvdisasm: PathBuf,
    folder: PathBuf,
    sm: Sm,
}

impl Inspector {
    /// Inspects kernels in `folder`, and shows machine code for `sm`.
    pub fn new(folder: &Path, sm: Sm) -> Result<Self> {
        Ok(Self {
            ptxas: Ptxas::find()?,
            nvdisasm: tools::NVDISASM.find()?,
            folder: folder.into(),
            sm,
        })
    }

    /// The facts about `kernel`; those from the simulator only if given the `flashcore` binary.
    pub fn report(&self, kernel: &Kernel, flashcore: Option<&Path>) -> Result<Report> {
        let variant = kernel.entry.variant;
        let resources = variant.resources();
        let sass = Listing::parse(&self.sass(kernel)?);
        let runs_on = |sm: &&Sm| assembler_name(variant.target, sm).is_ok();
        Ok(Report {
            name: kernel.entry.name.clone(),
            variant,
            threads: resources.threads,
            shared_bytes: resources.shared_bytes,
            shared_tiles: shared_tiles(&variant),
            fits: Sm::ALL
                .iter()
                .filter(runs_on)
                .map(|sm| self.fit(kernel, sm))
                .collect::<Result<_>>()?,
            arch: self.sm.name,
            loads: Mix::of_loads(&sass.instructions),
            ptx_loop: LoopMix::of(&Listing::parse(&kernel.ptx)),
            sass_loop: LoopMix::of(&sass),
            simulated: flashcore
                .filter(|_| resources.shared_bytes > 0 && can_bench(&variant))
                .map(|binary| self.simulate(kernel, binary))
                .transpose()?,
        })
    }

    /// The machine code of `kernel`. The answer is cached.
    pub fn sass(&self, kernel: &Kernel) -> Result<String> {
        let arch = assembler_name(kernel.entry.variant.target, &self.sm)?;
        let folder = workspace::target().join("sass").join(arch).join(&kernel.entry.name);
        let key = files::sha256(&[self.ptxas.version(), &kernel.ptx]);
        files::cached(&folder.join(format!("{key}.sass")), || {
            let cubin = folder.join("kernel.cubin");
            files::remove(&folder)?;
            files::create_parent(&cubin)?;
            self.ptxas.assemble(&self.file(kernel), arch, &cubin)?;
            Ok(process::capture(Command::new(&self.nvdisasm).arg("--print-code").arg(cubin))?
                .stdout)
        })
    }

    fn fit(&self, kernel: &Kernel, sm: &Sm) -> Result<Fit> {
        let variant = kernel.entry.variant;
        let usage = self.ptxas.usage(&self.file(kernel), assembler_name(variant.target, sm)?)?;
        let occupancy = sm.occupancy(variant.resources(), usage.registers);
        Ok(Fit {
            arch: sm.name,
            registers: usage.registers,
            spill_bytes: usage.spill_bytes,
            stack_bytes: usage.stack_bytes,
            blocks_per_sm: occupancy.blocks,
            occupancy_percent: occupancy.percent,
            limiters: occupancy.limiters().collect(),
        })
    }

    fn simulate(&self, kernel: &Kernel, flashcore: &Path) -> Result<BankCounters> {
        #[derive(Deserialize)]
        struct Bench {
            results: (Line,),
        }
        #[derive(Deserialize)]
        struct Line {
            counters: BankCounters,
        }
        let mut bench = Command::new(flashcore);
        bench.args(["bench", "--device=sim", "--json", "--kernel", &kernel.entry.name]);
        bench.args(["--arch", kernel.entry.variant.target.name()]);
        bench.args(SIMULATED_SHAPE.split(' ')).arg("--kernels").arg(&self.folder);
        let printed =
            process::capture(&mut bench).context("cannot simulate it (--no-sim does without)")?;
        let bench: Bench =
            serde_json::from_str(&printed.stdout).context("no counters from flashcore bench")?;
        Ok(bench.results.0.counters)
    }

    fn file(&self, kernel: &Kernel) -> PathBuf {
        self.folder.join(format!("{}.ptx", kernel.entry.name))
    }
}

/// What ptxas must be told to assemble PTX of `target` for `sm`.
fn assembler_name(target: Target, sm: &Sm) -> Result<&'static str> {
    match target {
        Target::Sm80 => Ok(sm.name),
        Target::Sm90a if sm.name == Sm::SM_90.name => Ok(target.name()),
        Target::Sm90a => anyhow::bail!("PTX for {} does not run on {}", target.name(), sm.name),
    }
}

/// Whether `bench` runs a kernel that has shared memory. It takes those that compute attention, or
/// the gradients of Q, K and V, as the reference does.
fn can_bench(variant: &Variant) -> bool {
    !matches!(variant.kernel, Family::Balance | Family::BlockMask | Family::BiasGradient)
        && variant.custom_scores().is_none()
}

/// Where a block's shared memory goes.
fn shared_tiles(variant: &Variant) -> Vec<(&'static str, u32)> {
    let mut tiles: Vec<_> = match variant.kernel {
        Family::Hopper(config) => {
            let tiles = ["Q", "K", "V", "result"].into_iter().zip(config.tile_bytes());
            tiles.filter(|&(_, bytes)| bytes > 0).collect()
        }
        Family::Ampere(config) => ["Q", "K", "V"].into_iter().zip(config.tile_bytes()).collect(),
        Family::Wide(config) => ["Q", "K", "V", "P"].into_iter().zip(config.tile_bytes()).collect(),
        Family::Lean(config) => {
            ["Q", "K+V", "inbox"].into_iter().zip(config.tile_bytes()).collect()
        }
        Family::Tiled(config) => {
            ["Q", "K", "V", "S", "P", "rows"].into_iter().zip(config.tile_bytes()).collect()
        }
        Family::HopperFp8(config) => {
            ["Q", "K", "V", "Vᵀ"].into_iter().zip(config.tile_bytes()).collect()
        }
        Family::AmpereBackward(config) => {
            ["K+V", "Q+dO", "dS+P"].into_iter().zip(config.tile_bytes()).collect()
        }
        Family::HopperBackward(config) => {
            ["K+V", "Q+dO", "dS", "dQ"].into_iter().zip(config.tile_bytes()).collect()
        }
        Family::TwoPassBackward(config) => {
            vec![("tiles", config.tile_bytes().into_iter().fold(0, u32::max))]
        }
        Family::WideBackward(config) => {
            ["staying", "passing", "dS"].into_iter().zip(config.tile_bytes()).collect()
        }
        Family::BiasGradient => vec![("tiles", variant.resources().shared_bytes)],
        Family::Combine
        | Family::BiasSum
        | Family::Merge
        | Family::Append
        | Family::Quantize
        | Family::BackwardPrepare
        | Family::Clear
        | Family::Balance
        | Family::BlockMask
        | Family::BackwardFinish => Vec::new(),
    };
    let in_tiles: u32 = tiles.iter().map(|(_, bytes)| bytes).sum();
    tiles.push(("other", variant.resources().shared_bytes.saturating_sub(in_tiles)));
    tiles.retain(|&(_, bytes)| bytes > 0);
    tiles
}
