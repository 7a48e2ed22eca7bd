//! Where and with what a result was obtained.

use std::process::Command;
use std::{env, fmt, fs};

use flashcore::Device;
use serde::{Deserialize, Serialize};

use crate::device::is_simulated;

/// The head of every JSON report.
#[derive(Clone, Serialize, Deserialize)]
pub struct Provenance {
    /// The version of the report's format.
    format: u32,
    command: String,
    pub card: String,
    pub simulated: bool,
    pub arch: String,
    pub sm_count: u32,
    driver: Option<String>,
    /// The newest CUDA version that the driver supports.
    cuda: Option<String>,
    flashcore: String,
    pub commit: Option<String>,
}

impl Provenance {
    pub fn new(device: &Device) -> Self {
        let simulated = is_simulated(device);
        Self {
            format: 1,
            command: command_line(),
            card: device.name().to_owned(),
            simulated,
            arch: device.arch().to_string(),
            sm_count: device.sm_count(),
            driver: if simulated { None } else { driver_release() },
            cuda: device.driver_version().map(|(major, minor)| format!("{major}.{minor}")),
            flashcore: env!("CARGO_PKG_VERSION").into(),
            commit: bundled_commit().or_else(checked_out_commit),
        }
    }

    /// What another process found, as part of this one's report.
    pub fn of_this_command(self) -> Self {
        Self { command: command_line(), ..self }
    }
}

fn command_line() -> String {
    let arguments = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    arguments.fold("flashcore".to_owned(), |line, word| line + " " + &word)
}

impl fmt::Display for Provenance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {} SMs)", self.card, self.arch, self.sm_count)?;
        let known = [("driver", &self.driver), ("CUDA", &self.cuda), ("commit", &self.commit)];
        let mut known = known.into_iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        known.try_for_each(|(name, value)| write!(f, ", {name} {value}"))
    }
}

fn driver_release() -> Option<String> {
    first_line(
        Command::new("nvidia-smi").args(["--query-gpu=driver_version", "--format=csv,noheader"]),
    )
}

/// A bundle has a file `COMMIT` beside the binary.
fn bundled_commit() -> Option<String> {
    let text = fs::read_to_string(env::current_exe().ok()?.with_file_name("COMMIT")).ok()?;
    Some(text.trim().to_owned())
}

/// The commit of the checkout whose `target` folder holds the binary.
fn checked_out_commit() -> Option<String> {
    let checkout = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).parent()?;
    env::current_exe().ok()?.strip_prefix(checkout).ok()?;
    let describe = ["describe", "--always", "--dirty", "--exclude=*"];
    first_line(Command::new("git").current_dir(checkout).args(describe))
}

fn first_line(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.lines().next()?.trim().to_owned())
}
