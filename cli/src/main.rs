//! The `flashcore` command: runs, checks and times FlashCore's attention kernels.

mod bench;
mod check;
mod device;
mod files;
mod kernels;
mod options;
mod output;
mod profile;
mod progress;
mod provenance;
mod run;
mod tune;
mod workload;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

/// A result was computed, and is wrong.
const WRONG_RESULT: u8 = 1;
/// Nothing could be computed: bad input, or no usable device.
const REFUSED: u8 = 2;

/// Exact attention for NVIDIA GPUs
#[derive(Parser)]
#[command(name = "flashcore", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    device: device::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Compute attention on the tensors in a safetensors file
    Run(run::Args),
    /// Check the kernels against float64
    Check(check::Args),
    /// Check, then time, the kernels on any shape
    Bench(Box<bench::Args>),
    /// Judge kernels by their error, their latency and Nsight Compute's counters
    Profile(Box<profile::Args>),
    /// Search a kernel family's configurations for the fastest on a shape
    Tune(Box<tune::Args>),
    #[command(hide = true)]
    TuneWorker(tune::worker::Args),
}

fn main() -> ExitCode {
    let Cli { command, device } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error),
    };
    let all_correct = match command {
        Command::Run(args) => run::run(&args, &device).map(|()| true),
        Command::Check(args) => check::check(&args, &device),
        Command::Bench(args) => bench::bench(&args, &device),
        Command::Profile(args) => profile::profile(&args, &device),
        Command::Tune(args) => tune::tune(&args, &device),
        Command::TuneWorker(args) => tune::worker::serve(&args, &device).map(|()| true),
    };
    match all_correct {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => WRONG_RESULT.into(),
        Err(error) => {
            eprintln!("error: {}", output::one_line(&error));
            REFUSED.into()
        }
    }
}

/// Prints help as it is, and a mistake in the arguments on one line.
fn usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let is_cause = |line: &&str| !line.starts_with("Usage:") && !line.starts_with("For more");
    let cause = text.lines().take_while(is_cause).collect::<Vec<_>>().join(" ");
    eprintln!("{}", output::one_line(&cause));
    REFUSED.into()
}
