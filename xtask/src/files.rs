//! File operations that name their path when they fail, and that never leave half a result.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

/// The text of a file, without any byte-order mark.
pub fn read(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| cannot("read", path))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Replaces a file in one step. One that already has `contents` is left alone, so that cargo
/// rebuilds nothing on its account.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    static DRAFTS: AtomicU64 = AtomicU64::new(0);
    if fs::read(path).is_ok_and(|old| old == contents.as_ref()) {
        return Ok(());
    }
    create_parent(path)?;
    let serial = DRAFTS.fetch_add(1, Ordering::Relaxed);
    let draft = path.with_added_extension(format!("{}-{serial}.draft", std::process::id()));
    fs::write(&draft, contents)
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| _ = fs::remove_file(&draft))
        .with_context(|| cannot("write", path))
}

/// Copies a file with its permissions, and creates the folder that it goes into.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    create_parent(to)?;
    fs::copy(from, to).map(drop).with_context(|| cannot("copy", from))
}

/// Creates the folder that `path` is in.
pub fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).with_context(|| cannot("create", parent))
}

/// Removes a file or a folder, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match removed {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| cannot("remove", path)),
    }
}

/// Every file under `folder`, sorted.
pub fn walk(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| cannot("read", folder))? {
        let path = entry?.path();
        paths.extend(if path.is_dir() { walk(&path)? } else { vec![path] });
    }
    paths.sort();
    Ok(paths)
}

/// Waits until no other process holds the lock for `path`, and holds it while the result lives.
pub fn lock(path: &Path) -> Result<File> {
    let path = path.with_added_extension("lock");
    create_parent(&path)?;
    let file = File::create(&path).with_context(|| cannot("create", &path))?;
    file.lock().with_context(|| cannot("lock", &path))?;
    Ok(file)
}

/// Has `fill` fill an empty `folder`, unless some process has done so before.
pub fn fill_once(folder: &Path, fill: impl FnOnce() -> Result<()>) -> Result<()> {
    let _lock = lock(folder)?;
    let marker = folder.join("complete");
    if !marker.exists() {
        remove(folder)?;
        create_parent(&marker)?;
        fill()?;
        write(&marker, "")?;
    }
    Ok(())
}

/// The text of the file at `path`, which `compute` supplies the first time.
pub fn cached(path: &Path, compute: impl FnOnce() -> Result<String>) -> Result<String> {
    read(path).or_else(|_| {
        let text = compute()?;
        write(path, &text)?;
        Ok(text)
    })
}

/// The SHA-256 of `parts`, joined by NUL, in hexadecimal.
pub fn sha256(parts: &[&str]) -> String {
    Sha256::digest(parts.join("\0")).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn cannot(verb: &str, path: &Path) -> String {
    format!("cannot {verb} {}", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_filled_again_after_a_failure_and_only_then() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("tool-1.0");
        let interrupted = fill_once(&folder, || {
            write(&folder.join("half"), "")?;
            anyhow::bail!("interrupted")
        });
        assert!(interrupted.is_err());
        fill_once(&folder, || write(&folder.join("whole"), "")).unwrap();
        fill_once(&folder, || panic!("filled twice")).unwrap();
        assert_eq!(walk(&folder).unwrap(), [folder.join("complete"), folder.join("whole")]);
    }
}
