//! `cargo xtask test`: the one test command.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::{cargo, process, ptx, workspace};

/// The options of `test`.
#[derive(clap::Args)]
pub struct Options {
    /// Leave out the Python package, whose tests install PyTorch on their first run.
    #[arg(long)]
    no_python: bool,
}

/// Runs every suite, also after one has failed.
pub fn run(options: &Options) -> Result<()> {
    ptx::refresh_if_stale()?;
    let cargo_test = || cargo::command(&["test", "--workspace", "--no-fail-fast"]);
    let mut gpu_tests = cargo_test();
    // One at a time, since some of them fill the card's memory.
    gpu_tests.args(["--tests", "--", "--ignored", "--test-threads=1"]);
    let python_tests = Command::new(workspace::root().join("bindings/python/check"));
    let suites = [
        ("Rust tests", cargo_test(), None),
        ("GPU tests", gpu_tests, (!has_gpu()).then_some("there is no GPU")),
        ("Python tests", python_tests, options.no_python.then_some("--no-python")),
    ];

    let mut summary = String::new();
    let mut all_passed = true;
    for (name, mut command, reason_to_skip) in suites {
        let outcome = if let Some(reason) = reason_to_skip {
            format!("skipped: {reason}")
        } else if let Err(error) = process::run(&mut command) {
            all_passed = false;
            format!("FAILED: {error:#}")
        } else {
            "passed".into()
        };
        summary += &format!("\n{name:<13} {outcome}");
    }
    eprintln!("{summary}");
    ensure!(all_passed, "tests failed");
    Ok(())
}

fn has_gpu() -> bool {
    let listed = process::capture(Command::new("nvidia-smi").arg("--list-gpus"));
    listed.is_ok_and(|printed| printed.stdout.starts_with("GPU "))
}
