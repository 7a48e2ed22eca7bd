//! `cargo xtask bundle`: everything that runs on a GPU, in one folder, for a host with no Rust.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, Artifact};
use crate::{files, process, ptx, workspace};

/// The options of `bundle`.
#[derive(clap::Args)]
pub struct Options {
    /// The folder to make, in place of target/bundle/. It must be new, empty or an earlier bundle.
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Also carry this folder from `build-ptx --out`, as kernels/NAME.
    #[arg(long, value_name = "DIR")]
    kernels: Vec<PathBuf>,
    /// Also build every candidate of this search, for `flashcore tune --config kernels/NAME/NAME.toml`.
    #[arg(long, value_name = "CONFIG")]
    candidates: Vec<PathBuf>,
    /// Parts to leave out.
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    without: Vec<Part>,
    /// Embed host/ptx/ as it is, even if the kernels' source has changed.
    #[arg(long)]
    keep_ptx: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The Rust tests that need a GPU.
    Tests,
    /// The criterion benchmarks.
    Criterion,
    /// The Python package, its tests and the side-by-side benchmark.
    Python,
}

/// A file to copy, and its place in the bundle.
type Item = (PathBuf, PathBuf);

impl Options {
    fn wants(&self, part: Part) -> bool {
        !self.without.contains(&part)
    }
}

/// Runs `bundle`.
pub fn run(options: &Options) -> Result<()> {
    let out = options.out.clone().unwrap_or_else(|| workspace::target().join("bundle"));
    check_replaceable(&out)?;
    // A wrong folder is refused before anything slow is built.
    kernel_folders(&options.kernels, &out)?;
    if !options.keep_ptx {
        ptx::refresh_if_stale()?;
    }
    let mut items = release_binaries(options)?;
    let (binary, _) =
        items.iter().find(|(_, to)| to == "flashcore").context("cargo made no binary")?;
    let prebuilt = options.candidates.iter().map(|config| prebuild(binary, config));
    let folders = options.kernels.iter().cloned().map(Ok).chain(prebuilt);
    items.extend(kernel_folders(&folders.collect::<Result<Vec<_>>>()?, &out)?);
    items.push((workspace::root().join("xtask/bundle/run"), "run".into()));
    if options.wants(Part::Tests) {
        items.extend(gpu_tests()?);
    }
    if options.wants(Part::Python) {
        items.extend(python_sources()?);
    }

    files::remove(&out)?;
    files::write(&out.join("COMMIT"), workspace::commit() + "\n")?;
    let mut bytes = 0;
    for (from, to) in &items {
        files::copy(from, &out.join(to))?;
        bytes += from.metadata()?.len();
    }
    let size = format!("{} holds {:.1} MB", workspace::shown(&out), bytes as f64 / 1e6);
    eprintln!("{size}; copy it to the GPU host, and start `run` in it");
    Ok(())
}

/// Refuses to replace a folder that holds anything but an earlier bundle.
fn check_replaceable(out: &Path) -> Result<()> {
    const OWN: [&str; 7] = ["COMMIT", "run", "flashcore", "tests", "benches", "python", "kernels"];
    if !out.exists() {
        return Ok(());
    }
    let is_bundle = out.join("COMMIT").is_file();
    for entry in out.read_dir().with_context(|| format!("cannot read {}", out.display()))? {
        let entry = entry?;
        let is_own = is_bundle && OWN.iter().any(|own| entry.file_name() == *own);
        ensure!(is_own, "{} is no part of a bundle; move it, or use --out", entry.path().display());
    }
    Ok(())
}

fn kernel_folders(folders: &[PathBuf], out: &Path) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    let mut names = Vec::new();
    for folder in folders {
        ptx::check_loadable(folder)?;
        let folder = folder.canonicalize()?;
        let is_inside = out.canonicalize().is_ok_and(|out| folder.starts_with(out));
        ensure!(!is_inside, "{} is in the bundle that is to be replaced", folder.display());
        let name = folder.file_name().unwrap_or_default().to_owned();
        ensure!(!names.contains(&name), "two folders of kernels are called {}", name.display());
        items.extend(tree(&folder, &Path::new("kernels").join(&name))?);
        names.push(name);
    }
    Ok(items)
}

/// Builds the candidates of a search, and returns their folder.
fn prebuild(binary: &Path, config: &Path) -> Result<PathBuf> {
    let parent = workspace::target().join("prebuilt");
    let folder = parent.join(config.file_stem().context("--candidates names no file")?);
    files::remove(&folder)?;
    let mut tune = process::flashcore(binary)?;
    process::run(tune.args(["tune", "--config"]).arg(config).arg("--prebuild").arg(parent))?;
    Ok(folder)
}

fn release_binaries(options: &Options) -> Result<Vec<Item>> {
    let mut arguments = vec!["build", "--release", "--package=flashcore-cli", "--bin=flashcore"];
    if options.wants(Part::Criterion) {
        arguments.extend(["--package=flashcore-benches", "--bench=*"]);
    }
    let place = |artifact: Artifact| {
        let name = Path::new(&artifact.target.name);
        let to = if artifact.is("bin") {
            name.to_owned()
        } else if artifact.is("bench") {
            Path::new("benches").join(name)
        } else if artifact.is("cdylib") && name == "_native" {
            "python/flashcore/_native.abi3.so".into()
        } else {
            return None;
        };
        Some((artifact.filenames.into_iter().next()?, to))
    };
    let mut artifacts = cargo::build(&arguments)?;
    if options.wants(Part::Python) {
        artifacts.extend(cargo::build(&[
            "build",
            "--profile=python",
            "--package=flashcore-python",
        ])?);
    }
    Ok(artifacts.into_iter().filter_map(place).collect())
}

/// The test executables that have ignored tests. They are those that `test` builds.
fn gpu_tests() -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for artifact in cargo::build(&["test", "--workspace", "--tests", "--no-run"])? {
        let Some(executable) = artifact.executable.filter(|_| artifact.profile.test) else {
            continue;
        };
        let ignored = process::read(Command::new(&executable).args(["--list", "--ignored"]))?;
        if ignored.contains(": test") {
            let package = artifact.manifest_path.parent().and_then(Path::file_name);
            let name =
                format!("{}-{}", package.unwrap_or_default().display(), artifact.target.name);
            items.push((stripped(&executable, &name)?, Path::new("tests").join(name)));
        }
    }
    Ok(items)
}

/// A copy of `executable` without symbols, which are half of an unoptimised one.
fn stripped(executable: &Path, name: &str) -> Result<PathBuf> {
    let copy = workspace::target().join("stripped").join(name);
    files::create_parent(&copy)?;
    process::run(Command::new("strip").arg(executable).arg("-o").arg(&copy))?;
    Ok(copy)
}

fn python_sources() -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for (from, to) in [
        ("bindings/python/flashcore", "python/flashcore"),
        ("bindings/flash-attn/src", "python/flash-attn"),
        ("bindings/python/tests", "python/tests"),
        ("benches/side_by_side", "benches/side_by_side"),
        ("examples", "python/examples"),
    ] {
        items.extend(tree(&workspace::root().join(from), Path::new(to))?);
    }
    items.retain(|(from, _)| !from.extension().is_some_and(|end| end == "so" || end == "pyc"));
    Ok(items)
}

fn tree(from: &Path, to: &Path) -> Result<Vec<Item>> {
    let item = |path: PathBuf| Ok((path.clone(), to.join(path.strip_prefix(from)?)));
    files::walk(from)?.into_iter().map(item).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_earlier_bundle_is_replaced() {
        let scratch = tempfile::tempdir().unwrap();
        let out = scratch.path();
        check_replaceable(&out.join("new")).unwrap();
        check_replaceable(out).unwrap();
        files::write(&out.join("tests/mine.rs"), "").unwrap();
        assert!(check_replaceable(out).is_err());
        files::write(&out.join("COMMIT"), "").unwrap();
        check_replaceable(out).unwrap();
        files::write(&out.join("evidence/grid.json"), "").unwrap();
        assert!(check_replaceable(out).unwrap_err().to_string().contains("evidence is no part"));
    }
}
