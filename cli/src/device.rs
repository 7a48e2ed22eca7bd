//! The flags that choose a device and its kernels.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use flashcore::{Arch, Device, Error, unstable};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Device")]
pub struct Options {
    /// Where the kernels run
    #[arg(long, global = true, default_value = "auto")]
    device: Choice,
    /// Use only the kernels of sm_90a, sm_89, sm_86 or sm_80 [default: the GPU's own; sm_90a in the simulator]
    #[arg(long, global = true)]
    pub arch: Option<Arch>,
    /// Also load the kernels in this folder, as `cargo xtask build-ptx` writes it
    #[arg(long, global = true, value_name = "DIR")]
    pub kernels: Option<PathBuf>,
    /// Choose kernels by this tuning table too, as `flashcore tune --table` writes it
    #[arg(long, global = true, value_name = "FILE")]
    tuning: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Choice {
    /// The GPU if there is one, and otherwise the simulator
    Auto,
    /// The first GPU that CUDA_VISIBLE_DEVICES shows
    Gpu,
    /// The simulator, which runs the same PTX on the CPU
    Sim,
}

impl Options {
    pub fn open(&self) -> Result<Device> {
        if self.device == Choice::Sim {
            return self.simulator();
        }
        match Device::gpu(0) {
            Err(Error::NoDriver | Error::NoDevice { .. }) if self.device == Choice::Auto => {
                self.simulator()
            }
            gpu => {
                let gpu = gpu?;
                self.with_kernels(gpu.with_arch(self.arch.unwrap_or(gpu.arch()))?)
            }
        }
    }

    /// A new simulator, whatever `--device` says.
    pub fn simulator(&self) -> Result<Device> {
        self.with_kernels(Device::simulator(self.arch.unwrap_or(Arch::Sm90a)))
    }

    /// Says so if `auto` found no GPU. Call it once the input is known to be good, so that bad
    /// input gets just one line.
    pub fn announce(&self, device: &Device) {
        if self.device == Choice::Auto && is_simulated(device) {
            eprintln!("note: there is no GPU, so the kernels run in the simulator");
        }
    }

    /// The flags that give another process the same device and kernels.
    pub fn arguments(&self) -> Vec<OsString> {
        let device = self.device.to_possible_value().map(|value| value.get_name().into());
        let flags = [
            ("--device", device),
            ("--arch", self.arch.map(|arch| arch.to_string().into())),
            ("--kernels", self.kernels.clone().map(OsString::from)),
            ("--tuning", self.tuning.clone().map(OsString::from)),
        ];
        flags
            .into_iter()
            .filter_map(|(flag, value)| Some([flag.into(), value?]))
            .flatten()
            .collect()
    }

    fn with_kernels(&self, device: Device) -> Result<Device> {
        let device = match &self.kernels {
            // SAFETY: by naming the folder, the user asked for its code to be run.
            Some(folder) => unsafe { device.with_kernels(folder) }?,
            None => device,
        };
        let Some(table) = &self.tuning else { return Ok(device) };
        Ok(device.with_tuning(table)?)
    }
}

pub fn is_simulated(device: &Device) -> bool {
    unstable::simulator(device).is_some()
}
