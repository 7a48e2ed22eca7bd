//! Where candidates' kernels come from: a folder of prebuilt ones, or `cargo xtask build-ptx`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use flashcore::unstable::{Catalog, CompiledKernel};
use itertools::Itertools;

use super::space::Candidate;

/// What `cargo xtask tune` offers through the environment.
pub struct Builder {
    /// Its own program.
    xtask: PathBuf,
    /// A folder to build in.
    pub scratch: PathBuf,
}

impl Builder {
    pub fn from_environment() -> Option<Self> {
        let path = |name| env::var_os(name).map(PathBuf::from);
        Some(Self { xtask: path("FLASHCORE_XTASK")?, scratch: path("FLASHCORE_SCRATCH")? })
    }
}

/// The shipped kernels, and those of a folder.
pub struct Store {
    /// The `xtask` program, if kernels are built on demand.
    builder: Option<PathBuf>,
    folder: Option<PathBuf>,
    catalog: Option<Catalog>,
    /// What the builder last had to say.
    complaints: String,
}

impl Store {
    pub fn prebuilt(folder: Option<&Path>) -> Result<Self> {
        let catalog = folder.map(Catalog::from_folder).transpose()?;
        let folder = folder.map(Path::to_owned);
        Ok(Self { builder: None, folder, catalog, complaints: String::new() })
    }

    pub fn building(builder: Builder, folder: PathBuf) -> Self {
        let builder = Some(builder.xtask);
        Self { builder, folder: Some(folder), catalog: None, complaints: String::new() }
    }

    /// The folder, once it has kernels.
    pub fn folder(&self) -> Option<&Path> {
        self.catalog.as_ref().and(self.folder.as_deref())
    }

    pub fn offers(&self, candidate: &Candidate) -> bool {
        self.builder.is_some() || self.kernel(candidate).is_ok()
    }

    /// Builds these candidates, in place of any earlier ones. Some of them may fail.
    pub fn build(&mut self, candidates: &[&Candidate]) -> Result<()> {
        let (Some(builder), Some(folder)) = (&self.builder, &self.folder) else { return Ok(()) };
        let variants = candidates.iter().map(|candidate| candidate.variant).collect_vec();
        if variants.is_empty() {
            return Ok(());
        }
        let list = tempfile::NamedTempFile::new().context("cannot create a temporary file")?;
        fs::write(&list, serde_json::to_string(&variants)?)?;
        let mut command = Command::new(builder);
        command.args(["build-ptx", "--out"]).arg(folder).arg("--variants-from").arg(list.path());
        let built = command.output().with_context(|| format!("cannot start {builder:?}"))?;
        self.complaints = String::from_utf8_lossy(&built.stderr).into_owned();
        let compiler_works = built.status.success() || self.complaints.contains("variants failed");
        ensure!(compiler_works, "cannot build kernels: {}", self.complaints);
        self.catalog = Some(Catalog::from_folder(folder)?);
        Ok(())
    }

    /// A candidate's kernel, or why there is none.
    pub fn kernel(&self, candidate: &Candidate) -> Result<&CompiledKernel, String> {
        let mut catalogs = self.catalog.iter().chain([Catalog::shipped()]);
        let found = catalogs.find_map(|catalog| catalog.get(&candidate.variant));
        found.ok_or_else(|| {
            cause(&self.complaints, &candidate.name).unwrap_or("it is not built").into()
        })
    }
}

/// The line of the builder's report that says why a kernel failed.
fn cause<'a>(complaints: &'a str, kernel: &str) -> Option<&'a str> {
    let mut lines = complaints.split_once(&format!("\n\n{kernel}: "))?.1.lines();
    let summary = lines.next()?;
    // A compiler's output may start with warnings.
    let error = lines.find(|line| line.starts_with("error"));
    error.filter(|_| summary.starts_with("rustc failed")).or(Some(summary))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_failed_build_is_explained_by_its_error_and_not_by_a_warning() {
        let report = "error: 2 of 3 variants failed\n\na: can panic\n\nab: rustc failed:\nwarning: w\n\nerror: e";
        let causes = ["a", "ab", "b"].map(|kernel| super::cause(report, kernel));
        assert_eq!(causes, [Some("can panic"), Some("error: e"), None]);
    }
}
