//! FlashCore's build commands. They do not link the library, so they work when it does not build.

mod files;
mod parallel;
mod process;
mod ptx;
mod tools;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Builds, tests and inspects FlashCore.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile the kernels to target/ptx/, and refresh the shipped copies in host/ptx/.
    BuildPtx(ptx::Options),
    /// Run clippy on the device code, for each GPU target.
    LintKernels,
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::BuildPtx(options) => ptx::run(&options),
        Task::LintKernels => ptx::backend::lint(),
    }
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
