//! Finds or fetches what the kernel build needs beyond a Rust toolchain.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{files, process, workspace};

/// The CUDA release whose tools the recorded register counts come from.
const CUDA_RELEASE: &str = "13.0";

/// One of NVIDIA's programs that run without a GPU.
pub struct CudaTool {
    program: &'static str,
    conda_package: &'static str,
    wheel: &'static str,
}

/// The assembler from PTX to machine code.
pub const PTXAS: CudaTool = CudaTool {
    program: "ptxas",
    conda_package: "cuda-nvcc-tools=13.0.88",
    wheel: "nvidia-cuda-nvcc==13.0.88",
};

/// The disassembler. PyPI has no wheel of it for 13.0, and a later one reads the same files.
pub const NVDISASM: CudaTool = CudaTool {
    program: "nvdisasm",
    conda_package: "cuda-nvdisasm=13.0.85",
    wheel: "nvidia-cuda-nvdisasm==13.2.86",
};

impl CudaTool {
    /// The program: from PATH if it is of [`CUDA_RELEASE`], else fetched, else whatever PATH has.
    pub fn find(&self) -> Result<PathBuf> {
        let installed = process::on_path(self.program);
        let release = format!("release {CUDA_RELEASE},");
        match installed {
            Some(path) if version(&path).is_ok_and(|text| text.contains(&release)) => Ok(path),
            Some(path) => Ok(self.fetch().unwrap_or_else(|error| {
                eprintln!("warning: using {}: {error:#}", path.display());
                path
            })),
            None => self.fetch(),
        }
    }

    fn fetch(&self) -> Result<PathBuf> {
        let Self { program, conda_package, wheel } = self;
        let folder = workspace::cache().join(format!("{program}-{CUDA_RELEASE}"));
        let path = folder.join(program);
        files::fill_once(&folder, || {
            eprintln!("Fetching {program} into {}", folder.display());
            let package = folder.join("package");
            let fetched = if process::on_path("micromamba").is_some() {
                install_from_conda(conda_package, &package)?;
                package.join("bin")
            } else {
                install_wheel(wheel, &package)?;
                package.join("nvidia/cu13/bin")
            };
            std::fs::rename(fetched.join(program), &path)?;
            files::remove(&package)
        })
        .with_context(|| {
            format!("cannot fetch {program}; put CUDA {CUDA_RELEASE}'s, micromamba or pip on PATH")
        })?;
        Ok(path)
    }
}

/// What `program --version` prints.
pub fn version(program: &Path) -> Result<String> {
    Ok(process::capture(Command::new(program).arg("--version"))?.stdout)
}

/// The source of the standard library, for the Rust `release` that is installed in `sysroot`.
pub fn rust_library(sysroot: &Path, release: &str) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    if sysroot.join(LIBRARY).is_dir() {
        return Ok(sysroot.join(LIBRARY));
    }
    if process::on_path("micromamba").is_none() {
        let mut rustup = Command::new("rustup");
        process::run(rustup.current_dir(workspace::root()).args(["component", "add", "rust-src"]))
            .context("cannot fetch rust-src; install it, or put micromamba on PATH")?;
        return Ok(sysroot.join(LIBRARY));
    }
    let folder = workspace::cache().join(format!("rust-src-{release}"));
    let package = folder.join("package");
    files::fill_once(&folder, || {
        eprintln!("Fetching rust-src into {}", folder.display());
        install_from_conda(&format!("rust-src={release}"), &package)
    })?;
    Ok(package.join(LIBRARY))
}

fn install_from_conda(package: &str, prefix: &Path) -> Result<()> {
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--yes", "--quiet", "--no-deps", "--channel", "conda-forge"]);
    process::capture(micromamba.arg("--prefix").arg(prefix).arg(package)).map(drop)
}

fn install_wheel(requirement: &str, folder: &Path) -> Result<()> {
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]);
    process::capture(pip.arg("--target").arg(folder).arg(requirement)).map(drop)
}
