//! The committed kernels in host/ptx/, which the library embeds.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use flashcore_kernels::variants::Variant;

use super::backend;
use super::folder::{Encoding, Folder, Kernel, MANIFEST};
use crate::{files, workspace};

/// Replaces the shipped copies of `kernels`, and removes what is not in `table`.
pub fn refresh(kernels: &[&Kernel], table: &[Variant]) -> Result<()> {
    let mut folder = Folder::open(&path(), Encoding::Xz);
    folder.update(kernels, table)?;
    folder.strays(table).iter().try_for_each(|stray| files::remove(stray))?;
    if kernels.len() == table.len() {
        files::write(&stamp_file(), stamp()?)?;
    }
    Ok(())
}

/// Fails if [`refresh`] would change a kernel.
pub fn check(kernels: &[&Kernel], table: &[Variant]) -> Result<()> {
    let folder = Folder::open(&path(), Encoding::Xz);
    let stale = kernels.iter().filter(|kernel| !folder.holds(kernel));
    let mut differing: Vec<_> = stale.map(|kernel| folder.file(&kernel.entry.name)).collect();
    differing.extend(folder.strays(table));
    if !folder.lists_only(table) {
        differing.push(path().join(MANIFEST));
    }
    let list: String =
        differing.iter().map(|path| format!("\n  {}", workspace::shown(path))).collect();
    ensure!(list.is_empty(), "these differ from a fresh build; run `cargo xtask build-ptx`:{list}");
    if kernels.len() == table.len() && !is_current() {
        eprintln!("note: `cargo xtask build-ptx` would spare fresh clones a build of the kernels");
    }
    Ok(())
}

/// Whether the shipped kernels are known, without a build, to come from today's sources.
pub fn is_current() -> bool {
    matches!((files::read(&stamp_file()), stamp()), (Ok(written), Ok(due)) if written == due)
}

/// The shipped kernels.
pub fn kernels() -> Result<Vec<Kernel>> {
    Folder::open(&path(), Encoding::Xz).kernels()
}

fn path() -> PathBuf {
    workspace::root().join("host/ptx")
}

fn stamp_file() -> PathBuf {
    path().join("sources.sha256")
}

/// Ties the manifest to the sources that it was built from.
fn stamp() -> Result<String> {
    Ok(files::sha256(&[&backend::fingerprint()?, &files::read(&path().join(MANIFEST))?]) + "\n")
}
