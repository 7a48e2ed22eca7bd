//! Builds with cargo, and finds what it made.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::{process, workspace};

/// A crate that cargo compiled.
#[derive(Deserialize)]
pub struct Artifact {
    pub manifest_path: PathBuf,
    pub target: Target,
    pub profile: Profile,
    pub filenames: Vec<PathBuf>,
    pub executable: Option<PathBuf>,
}

/// What the crate is.
#[derive(Deserialize)]
pub struct Target {
    pub name: String,
    kind: Vec<String>,
}

/// How the crate was compiled.
#[derive(Deserialize)]
pub struct Profile {
    pub test: bool,
}

impl Artifact {
    /// Whether it is of `kind`: `bin`, `bench`, `cdylib` and so on.
    pub fn is(&self, kind: &str) -> bool {
        self.target.kind.iter().any(|own| own == kind)
    }
}

/// A cargo command in the root of the checkout.
pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(workspace::root()).args(arguments);
    command
}

/// Runs a cargo command that compiles, and returns what it made.
pub fn build(arguments: &[&str]) -> Result<Vec<Artifact>> {
    let messages =
        process::read(command(arguments).arg("--message-format=json-render-diagnostics"))?;
    Ok(messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

/// Builds the `flashcore` binary under a cargo profile, and returns its path.
pub fn build_cli(profile: &str) -> Result<PathBuf> {
    let artifacts = build(&["build", "--package=flashcore-cli", "--profile", profile])?;
    artifacts.into_iter().find_map(|artifact| artifact.executable).context("cargo made no binary")
}
