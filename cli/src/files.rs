//! Writing files so that they appear whole, or not at all.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;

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
            AtomicWriteFile::open(&destination.path)
                .with_context(|| format!("cannot write {shown}"))?;
        }
        Ok(destination)
    }

    /// Makes the file appear whole, or not at all.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        let write = || {
            if self.is_stream {
                return fs::write(&self.path, bytes);
            }
            // The draft has no name until it is whole, so a process that is killed leaves nothing.
            let mut draft = AtomicWriteFile::open(&self.path)?;
            draft.write_all(bytes)?;
            draft.commit()
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
