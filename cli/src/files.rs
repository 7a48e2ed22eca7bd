//! Writing files so that they appear whole, or not at all.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// A place for the result, known to be writable before any work is done.
pub struct Destination {
    path: PathBuf,
    /// A device or a pipe, which must be written to, not replaced.
    is_stream: bool,
}

impl Destination {
    pub fn new(output: &Path) -> Result<Self> {
        // Writing goes through a symbolic link.
        let path = output.canonicalize().unwrap_or_else(|_| output.to_owned());
        let shown = output.display();
        ensure!(!path.is_dir(), "{shown} is a folder; give the name of a file");
        let destination = Self { is_stream: path.exists() && !path.is_file(), path };
        if !destination.is_stream {
            destination.draft().with_context(|| format!("cannot write {shown}"))?;
        }
        Ok(destination)
    }

    /// Makes the file appear whole, or not at all.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        let write = || {
            if self.is_stream {
                return fs::write(&self.path, bytes);
            }
            let mut draft = self.draft()?;
            draft.as_file_mut().write_all(bytes)?;
            draft.as_file().sync_all()?;
            draft.persist(&self.path).map(drop).map_err(|error| error.error)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// A file beside the destination, with the usual permissions, that vanishes when dropped.
    fn draft(&self) -> std::io::Result<NamedTempFile> {
        let folder = self.path.parent().unwrap_or(Path::new("."));
        tempfile::Builder::new()
            .prefix(".flashcore-")
            .make_in(folder, |path| File::create_new(path))
    }
}
