//! `cargo xtask inspect`: what kernels use and what their main loops do, without a GPU.

mod evidence;
mod listing;
mod mix;
mod render;
mod report;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail};
use flashcore_kernels::occupancy::Sm;

use self::report::{Inspector, Report};
use crate::ptx::{self, Kernel};
use crate::{cargo, parallel};

/// The options of `inspect`.
#[derive(clap::Args)]
pub struct Options {
    /// Inspect only the variant of this name, or else those whose names contain it. With no
    /// argument at all, the tables also go to evidence/inspect.md.
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Print the PTX.
    #[arg(long, group = "view")]
    ptx: bool,
    /// Print the machine code.
    #[arg(long, group = "view")]
    sass: bool,
    /// Compare two variants.
    #[arg(long, group = "view", num_args = 2, value_names = ["A", "B"], conflicts_with = "filters", action = clap::ArgAction::Set)]
    diff: Vec<String>,
    /// Print every fact as JSON.
    #[arg(long, group = "view")]
    json: bool,
    /// Fail if evidence/inspect.md does not describe the shipped kernels.
    #[arg(long, exclusive = true)]
    check: bool,
    /// The architecture of the machine code [default: sm_90].
    #[arg(long, value_parser = parse_arch)]
    arch: Option<Sm>,
    /// Count no bank conflicts, which spares building and running the simulator.
    #[arg(long)]
    no_sim: bool,
    /// Inspect a folder from `build-ptx --out`, in place of the table.
    #[arg(long, value_name = "DIR")]
    kernels: Option<PathBuf>,
}

impl Options {
    fn load(&self, filters: &[String]) -> Result<Vec<Kernel>> {
        let Some(folder) = &self.kernels else { return ptx::build_matching(filters) };
        let mut kernels = ptx::read_folder(folder)?;
        let variants: Vec<_> = kernels.iter().map(|kernel| kernel.entry.variant).collect();
        let matches: Result<Vec<_>> =
            filters.iter().map(|filter| ptx::by_name(&variants, filter)).collect();
        let wanted = matches?.concat();
        kernels.retain(|kernel| filters.is_empty() || wanted.contains(&kernel.entry.variant));
        Ok(kernels)
    }

    fn load_one(&self, filter: &String) -> Result<Kernel> {
        let mut kernels = self.load(std::slice::from_ref(filter))?;
        if kernels.len() > 1 {
            let names: Vec<_> = kernels.iter().map(|kernel| kernel.entry.name.as_str()).collect();
            bail!("`{filter}` could mean any of\n  {}", names.join("\n  "));
        }
        Ok(kernels.remove(0))
    }

    fn inspector(&self) -> Result<Inspector> {
        let folder = self.kernels.clone().unwrap_or_else(ptx::readable_folder);
        Inspector::new(&folder, self.arch.unwrap_or(Sm::SM_90))
    }

    fn reports(&self, kernels: &[Kernel]) -> Result<Vec<Report>> {
        let flashcore = if self.no_sim { None } else { Some(cargo::build_cli("dev")?) };
        let inspector = self.inspector()?;
        let finished = AtomicUsize::new(0);
        let reports = parallel::map(kernels, |kernel| {
            let name = &kernel.entry.name;
            let report =
                inspector.report(kernel, flashcore.as_deref()).with_context(|| name.clone());
            let count = finished.fetch_add(1, Ordering::Relaxed) + 1;
            eprintln!("[{count:>3}/{}] inspected {name}", kernels.len());
            report
        });
        reports.into_iter().collect()
    }

    fn covers_everything(&self) -> bool {
        self.filters.is_empty() && self.kernels.is_none() && self.arch.is_none() && !self.no_sim
    }
}

/// Runs `inspect`.
pub fn run(options: &Options) -> Result<()> {
    if options.check {
        return evidence::check(&ptx::shipped::kernels()?);
    }
    if let [a, b] = &options.diff[..] {
        let reports = options.reports(&[options.load_one(a)?, options.load_one(b)?])?;
        return print(&render::difference(&reports[0], &reports[1]));
    }
    let kernels = options.load(&options.filters)?;
    if options.ptx {
        return kernels.iter().try_for_each(|kernel| print(&kernel.ptx));
    }
    if options.sass {
        let inspector = options.inspector()?;
        return kernels.iter().try_for_each(|kernel| print(&inspector.sass(kernel)?));
    }
    let reports = options.reports(&kernels)?;
    if options.json {
        return print(&(serde_json::to_string_pretty(&reports)? + "\n"));
    }
    if options.covers_everything() {
        evidence::record(&kernels, &reports)?;
    }
    match &reports[..] {
        [report] => print(&render::details(report)),
        _ => print(&[render::resources_table(&reports), render::code_table(&reports)].join("\n")),
    }
}

fn parse_arch(name: &str) -> Result<Sm, String> {
    let found = Sm::ALL.iter().find(|sm| sm.name == name.trim_end_matches('a')).copied();
    let names: Vec<_> = Sm::ALL.iter().map(|sm| sm.name).collect();
    found.ok_or_else(|| format!("choose from {}", names.join(", ")))
}

/// Prints to a reader that, like `head`, may have left.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
