//! Runs other programs, and says which one failed.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// What a program that succeeded printed.
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

/// Runs `command` with its output on the terminal.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {}", name(command)))?;
    ensure!(status.success(), "{} failed ({status})", name(command));
    Ok(())
}

/// Runs `command` quietly. If it fails, the error holds what it printed.
pub fn capture(command: &mut Command) -> Result<Printed> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot start {}", name(command)))?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    let complaint = if stderr.trim().is_empty() { &stdout } else { &stderr };
    ensure!(output.status.success(), "{} failed:\n{}", name(command), complaint.trim_end());
    Ok(Printed { stdout, stderr })
}

/// Runs `command` with its messages on the terminal, and returns its standard output.
pub fn read(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {}", name(command)))?;
    ensure!(output.status.success(), "{} failed ({})", name(command), output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The first program called `name` on PATH.
pub fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(|path| path.is_file())
}

fn name(command: &Command) -> String {
    let program = Path::new(command.get_program());
    program.file_name().unwrap_or(program.as_os_str()).display().to_string()
}

/// A command for the `flashcore` binary, which can call back here to build kernels.
pub fn flashcore(binary: &Path) -> Result<Command> {
    let mut command = Command::new(binary);
    command.env("FLASHCORE_XTASK", env::current_exe().context("cannot find xtask's file")?);
    command.env("FLASHCORE_SCRATCH", crate::workspace::target().join("tune"));
    Ok(command)
}
