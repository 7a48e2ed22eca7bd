//! `cargo xtask build-ptx`: from the variant table to PTX.

pub mod backend;
mod build;
mod folder;
mod gates;
mod polish;
pub mod ptxas;
mod rebuild;
mod selection;
pub mod shipped;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use flashcore_kernels::variants::Variant;

use self::build::Build;
pub use self::folder::Kernel;
use self::folder::{Encoding, Folder};
pub use self::selection::by_name;
use crate::{files, workspace};

/// The options of `build-ptx`.
#[derive(clap::Args, Default)]
pub struct Options {
    /// Build only the variant of this name, or else those whose names contain it.
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Print the names of the variants, and build nothing.
    #[arg(long)]
    list: bool,
    /// Leave host/ptx/ alone, and fail if it differs from what was built.
    #[arg(long, conflicts_with_all = ["no_ship", "out"])]
    check: bool,
    /// Leave host/ptx/ alone.
    #[arg(long)]
    no_ship: bool,
    /// Build into this folder, in place of target/ptx/ and host/ptx/.
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Build a row of the table with some fields changed, as in
    /// `hopper_f16_d128,block_n=96/176,stages=3`; `/` separates values to try.
    #[arg(long = "variant", value_name = "BASE,FIELD=VALUE", requires = "out")]
    variations: Vec<String>,
    /// Build the variants in a JSON list, each as in a manifest or as a string for --variant.
    #[arg(long, value_name = "FILE", requires = "out")]
    variants_from: Option<PathBuf>,
    /// Build the kernels that this folder's manifest lists again, for this version of the library.
    #[arg(long, value_name = "DIR", exclusive = true)]
    rebuild: Option<PathBuf>,
}

impl Options {
    fn variants(&self) -> Result<Vec<Variant>> {
        let mut variants = Vec::new();
        if !self.filters.is_empty() || (self.variations.is_empty() && self.variants_from.is_none())
        {
            variants = selection::from_table(&self.filters)?;
        }
        for spec in &self.variations {
            variants.extend(selection::expand(spec)?);
        }
        if let Some(path) = &self.variants_from {
            variants.extend(selection::from_file(path)?);
        }
        selection::distinct(variants)
    }
}

/// Runs `build-ptx`.
pub fn run(options: &Options) -> Result<()> {
    if let Some(folder) = &options.rebuild {
        return rebuild::run(folder);
    }
    let variants = options.variants()?;
    if options.list {
        variants.iter().for_each(|variant| println!("{variant}"));
        return Ok(());
    }
    if let Some(out) = &options.out {
        return Build::run(&variants, out, &[])?.verdict();
    }
    let table = selection::from_table(&[])?;
    let build = build_rows(&variants, &table)?;
    if options.check {
        build.verdict()?;
        return shipped::check(&build.passed(), &table);
    }
    if !options.no_ship {
        shipped::refresh(&build.passed(), &table)?;
    }
    build.verdict()
}

/// Rebuilds the shipped kernels, unless they come from today's sources.
pub fn refresh_if_stale() -> Result<()> {
    if shipped::is_current() {
        eprintln!("The shipped PTX is up to date");
        return Ok(());
    }
    run(&Options::default())
}

/// Builds the rows of the table that match `filters`, and ships nothing. Kernels that are too slow
/// to ship are among the results.
pub fn build_matching(filters: &[String]) -> Result<Vec<Kernel>> {
    build_rows(&selection::from_table(filters)?, &selection::from_table(&[])?)?.into_kernels()
}

/// The kernels in a folder that `--out` wrote.
pub fn read_folder(path: &Path) -> Result<Vec<Kernel>> {
    files::read(&path.join(folder::MANIFEST))?;
    Folder::open(path, Encoding::Plain).kernels()
}

/// Refuses a folder that the library would refuse.
pub fn check_loadable(path: &Path) -> Result<()> {
    read_folder(path)?;
    ensure!(
        Folder::open(path, Encoding::Plain).has_own_layout(),
        "{} was built for other launch parameters; run `cargo xtask build-ptx --rebuild {path:?}`",
        path.display()
    );
    Ok(())
}

/// The folder of the table's readable PTX.
pub fn readable_folder() -> PathBuf {
    workspace::target().join("ptx")
}

fn build_rows(rows: &[Variant], table: &[Variant]) -> Result<Build> {
    let out: &Path = &readable_folder();
    let build = Build::run(rows, out, table)?;
    Folder::open(out, Encoding::Plain)
        .strays(table)
        .iter()
        .try_for_each(|stray| files::remove(stray))?;
    Ok(build)
}
