//! FlashCore's build commands. They do not link the library, so they work when it does not build.

mod bundle;
mod cargo;
mod files;
mod inspect;
mod parallel;
mod process;
mod ptx;
mod test;
mod tools;
mod workspace;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

/// Builds, tests and inspects FlashCore.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build what is stale, and run `flashcore bench`.
    Bench(Forwarded),
    /// Run every test; those that need a GPU are skipped where there is none.
    Test(test::Options),
    /// Compile the kernels to target/ptx/, and refresh the shipped copies in host/ptx/.
    BuildPtx(ptx::Options),
    /// Show what kernels use and what their main loops do; needs no GPU.
    Inspect(inspect::Options),
    /// Build what is stale, and run `flashcore profile`.
    Profile(Forwarded),
    /// Build what is stale, and run `flashcore tune`, which builds its candidates as it goes.
    Tune(Forwarded),
    /// Put the binary, GPU tests, benchmarks and Python package in a folder, for a host with no Rust.
    Bundle(bundle::Options),
    /// Run clippy on the device code, for each GPU target.
    LintKernels,
}

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct Forwarded {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl Forwarded {
    /// Runs a command of the binary, and returns its exit code.
    fn run(&self, command: &str) -> Result<ExitCode> {
        ptx::refresh_if_stale()?;
        let mut flashcore = process::flashcore(&cargo::build_cli("release")?)?;
        flashcore.arg(command).args(&self.arguments);
        let status = flashcore.status().context("cannot start flashcore")?;
        let code = status.code().with_context(|| format!("flashcore ended with {status}"))?;
        Ok(u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from))
    }
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Bench(forwarded) => return forwarded.run("bench"),
        Task::Profile(forwarded) => return forwarded.run("profile"),
        Task::Tune(forwarded) => return forwarded.run("tune"),
        Task::Test(options) => test::run(&options)?,
        Task::BuildPtx(options) => ptx::run(&options)?,
        Task::Inspect(options) => inspect::run(&options)?,
        Task::Bundle(options) => bundle::run(&options)?,
        Task::LintKernels => ptx::backend::lint()?,
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
