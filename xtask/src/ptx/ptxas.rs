//! Asks NVIDIA's assembler what a kernel costs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::backend;
use crate::{files, process, tools, workspace};

/// The assembler.
pub struct Ptxas {
    program: PathBuf,
    version: String,
}

/// What the assembler reports of one kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct Usage {
    /// Registers for each thread, at launch.
    pub registers: u32,
    /// Bytes that the code stores to local memory for want of registers.
    pub spill_bytes: u32,
    /// Local memory for each thread.
    pub stack_bytes: u32,
    /// Warnings, and the messages (C7500 to C7599) that say it serialised wgmma or dropped a
    /// change of the register count.
    pub complaints: Vec<String>,
}

impl Ptxas {
    /// Finds or fetches the assembler.
    pub fn find() -> Result<Self> {
        let program = tools::PTXAS.find()?;
        Ok(Self { version: tools::version(&program)?, program })
    }

    /// What tells this assembler from others.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// What the PTX file at `path` uses on the architecture `arch`. The answer is cached.
    pub fn usage(&self, path: &Path, arch: &str) -> Result<Usage> {
        let key = files::sha256(&[&self.version, arch, &files::read(path)?]);
        let log = files::cached(&workspace::cache().join("ptxas-logs").join(&key), || {
            let cubin = backend::work_folder().join(format!("{key}.cubin"));
            files::create_parent(&cubin)?;
            let log = self.assemble(path, arch, &cubin)?;
            files::remove(&cubin)?;
            Ok(log)
        })?;
        Usage::parse(&log)
    }

    /// Assembles the PTX file at `path` into `cubin`, and returns the log.
    pub fn assemble(&self, path: &Path, arch: &str, cubin: &Path) -> Result<String> {
        let mut ptxas = Command::new(&self.program);
        ptxas.args(["--verbose", "--gpu-name", arch, "--output-file"]).arg(cubin).arg(path);
        let printed = process::capture(&mut ptxas)?;
        Ok(printed.stdout + &printed.stderr)
    }
}

impl Usage {
    fn parse(log: &str) -> Result<Self> {
        let number_before = |words: &str| {
            let number = |(at, _)| log[..at].rsplit([' ', '\n']).next()?.parse::<u32>().ok();
            let largest = log.match_indices(words).filter_map(number).max();
            largest.with_context(|| format!("ptxas did not report{words}:\n{log}"))
        };
        let is_complaint = |line: &&str| line.contains("(C75") || line.starts_with("ptxas warning");
        let message = |line: &str| line.split_once(": ").map_or(line, |(_, text)| text).to_owned();
        Ok(Self {
            registers: number_before(" registers")?,
            spill_bytes: number_before(" bytes spill stores")?,
            stack_bytes: number_before(" bytes stack frame")?,
            complaints: log.lines().filter(is_complaint).map(message).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_gives_registers_spills_and_complaints() {
        let usage = Usage::parse(include_str!("../../tests/data/ptxas-spilled.log")).unwrap();
        assert_eq!((usage.registers, usage.spill_bytes, usage.stack_bytes), (128, 1344, 536));
        assert!(usage.complaints.iter().any(|text| text.contains("serialized")));
    }

    #[test]
    fn a_log_without_counts_is_an_error() {
        assert!(Usage::parse("ptxas info    : 0 bytes gmem\n").is_err());
    }
}
