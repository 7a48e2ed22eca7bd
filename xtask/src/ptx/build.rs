//! Takes variants through the compiler, the assembler and the gates.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use flashcore_kernels::variants::{self, Variant};

use super::backend::{self, Compiler};
use super::folder::{Encoding, Entry, Folder, Kernel};
use super::gates;
use super::ptxas::Ptxas;
use crate::{files, parallel, workspace};

/// What became of one variant. A kernel that runs, but too slowly to ship, has both parts.
struct Outcome {
    kernel: Option<Kernel>,
    failure: Option<String>,
}

/// What became of some variants.
pub struct Build {
    outcomes: Vec<Outcome>,
}

impl Build {
    /// Builds `variants` into the folder `out`, where of the older kernels only `keep` stay.
    pub fn run(variants: &[Variant], out: &Path, keep: &[Variant]) -> Result<Self> {
        let _lock = files::lock(&backend::work_folder())?;
        let ptxas = Ptxas::find()?;
        let compiler = Compiler::prepare(variants)?;
        let mut folder = Folder::open(out, Encoding::Plain);
        let finished = AtomicUsize::new(0);
        let outcomes = parallel::map(variants, |variant| {
            let built = build_one(variant, &compiler, &ptxas);
            let (summary, outcome) = judge(variant, built);
            let count = finished.fetch_add(1, Ordering::Relaxed) + 1;
            eprintln!("[{count:>3}/{}] {:<52} {summary}", variants.len(), variant.to_string());
            outcome
        });
        let kernels: Vec<_> =
            outcomes.iter().filter_map(|outcome| outcome.kernel.as_ref()).collect();
        let untouched = keep.iter().filter(|variant| !variants.contains(variant));
        let listed: Vec<_> =
            kernels.iter().map(|kernel| &kernel.entry.variant).chain(untouched).copied().collect();
        folder.update(&kernels, &listed)?;
        Ok(Self { outcomes })
    }

    /// The kernels that passed every gate.
    pub fn passed(&self) -> Vec<&Kernel> {
        let passed = self.outcomes.iter().filter(|outcome| outcome.failure.is_none());
        passed.filter_map(|outcome| outcome.kernel.as_ref()).collect()
    }

    /// Every kernel, fast or not. Fails if a variant did not compile.
    pub fn into_kernels(self) -> Result<Vec<Kernel>> {
        if self.outcomes.iter().any(|outcome| outcome.kernel.is_none()) {
            self.verdict()?;
        }
        Ok(self.outcomes.into_iter().filter_map(|outcome| outcome.kernel).collect())
    }

    /// Fails, naming every variant that did.
    pub fn verdict(&self) -> Result<()> {
        let failures: Vec<_> =
            self.outcomes.iter().filter_map(|outcome| outcome.failure.as_deref()).collect();
        let (failed, total) = (failures.len(), self.outcomes.len());
        ensure!(failed == 0, "{failed} of {total} variants failed\n\n{}", failures.join("\n\n"));
        Ok(())
    }
}

/// Compiles `variant`, and returns it with what slows it down.
fn build_one(
    variant: &Variant,
    compiler: &Compiler,
    ptxas: &Ptxas,
) -> Result<(Kernel, Vec<String>)> {
    variant.check_budgets()?;
    let ptx = compiler.compile(variant)?;
    let draft = backend::work_folder().join(variant.to_string()).join("kernel.ptx");
    files::write(&draft, &ptx)?;
    gates::check_no_calls(&ptx).with_context(|| format!("in {}", workspace::shown(&draft)))?;
    let usage = ptxas.usage(&draft, variant.target.name())?;
    let entry = Entry {
        name: variant.to_string(),
        registers: usage.registers,
        spill_bytes: usage.spill_bytes,
        stack_bytes: usage.stack_bytes,
        variant: *variant,
        sha256: files::sha256(&[&ptx]),
    };
    Ok((Kernel { entry, ptx }, gates::slowdowns(&usage)))
}

/// The outcome of a build, and a line about it. Slowdowns fail only what dispatch can pick.
fn judge(variant: &Variant, built: Result<(Kernel, Vec<String>)>) -> (String, Outcome) {
    let (kernel, slowdowns) = match built {
        Ok(built) => built,
        Err(error) => {
            let failure = Some(format!("{variant}: {error:#}"));
            return ("FAILED".into(), Outcome { kernel: None, failure });
        }
    };
    let (registers, shared_bytes) = (kernel.entry.registers, variant.resources().shared_bytes);
    let summary = format!("{registers:>3} registers {shared_bytes:>7} B shared");
    let must_be_fast = variant.is_dispatchable() && variants::shipped().any(|row| row == *variant);
    let failure = (must_be_fast && !slowdowns.is_empty())
        .then(|| format!("{variant}: {}", slowdowns.join("\n  ")));
    let summary = [summary].into_iter().chain(slowdowns).collect::<Vec<_>>().join("; ");
    (summary, Outcome { kernel: Some(kernel), failure })
}
