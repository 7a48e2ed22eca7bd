//! The tables of every variant, as kept in evidence/inspect.md.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::render;
use super::report::{Report, SIMULATED_SHAPE};
use crate::ptx::Kernel;
use crate::{files, workspace};

/// Writes the tables.
pub fn record(kernels: &[Kernel], reports: &[Report]) -> Result<()> {
    let tables = format!(
        "# What each kernel uses\n\n\
         Written by `cargo xtask inspect`, with no GPU; \
         [docs/contributing/inspecting.md](../docs/contributing/inspecting.md) explains the columns.\n\
         Registers, spills, loads and SASS are for sm_90. Bank conflicts are the simulator's, \
         among all wavefronts, on `{SIMULATED_SHAPE}`.\n\n\
         ## Resources and theoretical occupancy\n\n{}\n## Main loops\n\n{}\n## Memory\n\n{}\n",
        render::resources_table(reports),
        render::code_table(reports),
        render::memory_table(reports),
    );
    files::write(&path(), tables.clone() + &seal(kernels, &tables))?;
    eprintln!("Wrote {}", workspace::shown(&path()));
    Ok(())
}

/// Fails unless the tables are as [`record`] wrote them for these very kernels.
pub fn check(kernels: &[Kernel]) -> Result<()> {
    let is_current = files::read(&path()).is_ok_and(|text| describes(&text, kernels));
    ensure!(is_current, "{} is stale; run `cargo xtask inspect`", workspace::shown(&path()));
    Ok(())
}

fn describes(text: &str, kernels: &[Kernel]) -> bool {
    text.rfind("<!--").is_some_and(|at| text[at..] == seal(kernels, &text[..at]))
}

/// A last line that ties `tables` to the kernels that they describe.
fn seal(kernels: &[Kernel], tables: &str) -> String {
    let identity =
        |kernel: &Kernel| format!("{} {:?}", kernel.entry.sha256, kernel.entry.variant.resources());
    let identities: BTreeSet<String> = kernels.iter().map(identity).collect();
    let identities = String::from_iter(identities);
    format!(
        "<!-- SHA-256 of the kernels and tables: {} -->\n",
        files::sha256(&[&identities, tables])
    )
}

fn path() -> PathBuf {
    workspace::root().join("evidence/inspect.md")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_are_stale_once_a_kernel_or_their_text_changes() {
        let mut kernels = [Kernel::example(0, "ret;"), Kernel::example(1, "exit;")];
        let text = format!("| 168 |\n{}", seal(&kernels, "| 168 |\n"));
        kernels.reverse();
        assert!(describes(&text, &kernels));
        assert!(!describes(&text, &[Kernel::example(0, "trap;"), Kernel::example(1, "exit;")]));
        assert!(!describes(&text, &[]));
        assert!(!describes(&text.replace("| 168 |", "| 128 |"), &kernels));
    }
}
