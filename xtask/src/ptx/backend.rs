//! Compiles Rust to PTX with rustc's NVPTX back end. No other part of the build knows how.
//!
//! rustc is called directly, from the source's own folder, so that no path reaches its output.

use std::collections::{HashMap, HashSet};
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use flashcore_kernels::variants::{Target, Variant};

use super::polish::polish;
use crate::{cargo, files, process, tools, workspace};

const TRIPLE: &str = "nvptx64-nvidia-cuda";

const FLAGS: &[&str] = &[
    "-Copt-level=3",
    "-Cpanic=abort",
    "-Ccodegen-units=1",
    "-Ctarget-feature=+ptx83",
    // A call would put register arrays in local memory, and make ptxas serialise wgmma.
    "-Zcross-crate-inline-threshold=always",
    "-Zmerge-functions=disabled",
    "-Cllvm-args=-inline-threshold=1000000",
    // Calls in deep loops, and rare ones, have thresholds of their own.
    "-Cllvm-args=-locally-hot-callsite-threshold=1000000",
    "-Cllvm-args=-inline-cold-callsite-threshold=1000000",
    // Register arrays need constant indices, so loops over them must vanish; other loops stay.
    "-Cllvm-args=-unroll-threshold=20000",
    "-Cllvm-args=-unroll-runtime=false",
    // ptxas takes the lanes to be apart after a jump table, and gives up its uniform registers.
    "-Cllvm-args=-min-jump-table-entries=1000",
    "-Cno-vectorize-slp",
    // `asm!` is not convergent: these passes could copy a barrier into both arms of a branch.
    "-Cllvm-args=-jump-threading-threshold=0",
    "-Cllvm-args=-unswitch-threshold=0",
];

/// rustc links this to every crate, but a kernel calls nothing.
const COMPILER_BUILTINS: &str = "#![no_std] #![feature(compiler_builtins)] #![compiler_builtins]";

/// The compiler, with `core` and the kernel crate built for some targets.
pub struct Compiler {
    sysroots: HashMap<Target, PathBuf>,
    fingerprint: String,
}

impl Compiler {
    /// Builds what `variants` have in common.
    pub fn prepare(variants: &[Variant]) -> Result<Self> {
        let targets: HashSet<_> = variants.iter().map(|variant| variant.target).collect();
        let sysroots = targets.iter().map(|&target| Ok((target, sysroot(target)?)));
        let compiler =
            Self { sysroots: sysroots.collect::<Result<_>>()?, fingerprint: fingerprint()? };
        targets.into_iter().try_for_each(|target| compiler.build_kernel_crate(target))?;
        Ok(compiler)
    }

    /// The PTX of `variant`, which is compiled again only if a source has changed.
    pub fn compile(&self, variant: &Variant) -> Result<String> {
        let entry = format!(
            "#![no_std]\n#![feature(abi_ptx, asm_experimental_arch)]\n\
             flashcore_kernels::entry!({variant}, {variant:?});\n"
        );
        let folder = work_folder().join(variant.to_string());
        let key = files::sha256(&[&self.fingerprint, &entry]);
        files::cached(&folder.join(format!("{key}.ptx")), || {
            files::remove(&folder)?;
            files::write(&folder.join("entry.rs"), &entry)?;
            let mut rustc = rustc_for(variant.target, &self.sysroots[&variant.target], &folder);
            // Link-time optimisation runs LLVM's passes once more, over the whole kernel.
            rustc.args(["entry.rs", "--crate-type=staticlib", "-Clto=fat", "--emit=asm"]);
            rustc.args(["--extern=flashcore_kernels", "-L"]);
            process::capture(rustc.arg(self.kernel_crate_folder(variant.target)))?;
            polish(
                &files::read(&folder.join("entry.s"))?,
                &variant.to_string(),
                variant.resources(),
            )
        })
    }

    fn kernel_crate_folder(&self, target: Target) -> PathBuf {
        work_folder().join(target.name()).join(&self.fingerprint)
    }

    fn build_kernel_crate(&self, target: Target) -> Result<()> {
        let folder = self.kernel_crate_folder(target);
        if !folder.exists() {
            files::remove(&work_folder().join(target.name()))?;
        }
        files::fill_once(&folder, || {
            let mut rustc = rustc_for(target, &self.sysroots[&target], workspace::root());
            rustc.args(["kernels-gpu/src/lib.rs", "--crate-name=flashcore_kernels"]);
            let printed =
                process::capture(rustc.args(["--crate-type=rlib", "--out-dir"]).arg(&folder))?;
            show_warnings(&printed.stderr);
            Ok(())
        })
    }
}

/// A hash of everything that the PTX depends on.
pub fn fingerprint() -> Result<String> {
    let mut parts =
        vec![rustc_version()?, include_str!("backend.rs").into(), include_str!("polish.rs").into()];
    for path in files::walk(&workspace::root().join("kernels-gpu/src"))? {
        if path.extension().is_some_and(|extension| extension == "rs") {
            parts.extend([workspace::shown(&path).to_string(), files::read(&path)?]);
        }
    }
    Ok(files::sha256(&parts.iter().map(String::as_str).collect::<Vec<_>>()))
}

/// Runs clippy on the kernel crate as each target sees it.
pub fn lint() -> Result<()> {
    for target in [Target::Sm80, Target::Sm90a] {
        let cpu = format!("-Ctarget-cpu={}", target.name());
        let sysroot = format!("--sysroot={}", sysroot(target)?.display());
        let mut clippy =
            cargo::command(&["clippy", "--package=flashcore-kernels", "--target", TRIPLE]);
        clippy.env("RUSTC_BOOTSTRAP", "1");
        clippy.env(
            "CARGO_ENCODED_RUSTFLAGS",
            [&cpu, &sysroot, "-Ctarget-feature=+ptx83"].join("\x1f"),
        );
        process::run(clippy.args(["--", "--deny=warnings"]))?;
    }
    Ok(())
}

/// The folder of intermediate files.
pub fn work_folder() -> PathBuf {
    workspace::target().join("ptx-build")
}

/// A sysroot with `core` built for `target`.
fn sysroot(target: Target) -> Result<PathBuf> {
    let version = rustc_version()?;
    let key = files::sha256(&[&version, &FLAGS.join(" ")]);
    let sysroot = workspace::cache().join(format!("core-{}-{}", target.name(), &key[..16]));
    files::fill_once(&sysroot, || {
        let host_sysroot = process::capture(rustc().arg("--print=sysroot"))?.stdout;
        let release = version.split_whitespace().nth(1).context("rustc did not say its version")?;
        let library = tools::rust_library(Path::new(host_sysroot.trim()), release)?;
        eprintln!("Compiling core for {}", target.name());
        files::write(&sysroot.join("compiler_builtins.rs"), COMPILER_BUILTINS)?;
        for (name, folder, source) in [
            ("core", &library, "core/src/lib.rs"),
            ("compiler_builtins", &sysroot, "compiler_builtins.rs"),
        ] {
            let mut rustc = rustc_for(target, &sysroot, folder);
            rustc.args([source, "--crate-name", name, "--crate-type=rlib", "--cap-lints=allow"]);
            rustc.arg("--out-dir").arg(sysroot.join("lib/rustlib").join(TRIPLE).join("lib"));
            process::capture(&mut rustc)?;
        }
        Ok(())
    })?;
    Ok(sysroot)
}

/// The rustc beside the cargo that started us: a rustup proxy would choose by the current folder.
fn rustc() -> Command {
    let beside_cargo =
        Some(Path::new(env!("CARGO")).with_file_name("rustc")).filter(|path| path.is_file());
    Command::new(env::var_os("RUSTC").map(PathBuf::from).or(beside_cargo).unwrap_or("rustc".into()))
}

fn rustc_version() -> Result<String> {
    Ok(process::capture(rustc().arg("--version"))?.stdout)
}

fn rustc_for(target: Target, sysroot: &Path, folder: &Path) -> Command {
    let mut rustc = rustc();
    rustc.current_dir(folder).env("RUSTC_BOOTSTRAP", "1");
    rustc.args(["--edition=2024", "--target", TRIPLE, "--sysroot"]).arg(sysroot);
    rustc.arg(format!("-Ctarget-cpu={}", target.name())).args(FLAGS);
    rustc.arg(format!("--remap-path-prefix={}=", folder.display()));
    rustc
}

/// Shows rustc's warnings, but for the one that every choice of a PTX version draws.
fn show_warnings(stderr: &str) {
    let is_about_source = |message: &&str| message.contains("-->");
    stderr.split("\n\n").filter(is_about_source).for_each(|message| eprintln!("{message}\n"));
}
