//! Reading and writing safetensors files.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::{SafeTensorError, SafeTensors};
use tempfile::NamedTempFile;

const ADVICE: &str = "save q, k and v with safetensors.torch.save_file";

/// The header's length, and the brace that opens it.
const PREFIX_BYTES: u64 = 9;

/// The whole of a file that starts as a safetensors file does. Any other is refused unread.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let cannot_read = || format!("cannot read {}", path.display());
    let mut file = File::open(path).with_context(cannot_read)?;
    let mut bytes = Vec::new();
    (&mut file).take(PREFIX_BYTES).read_to_end(&mut bytes).with_context(cannot_read)?;
    if !matches!(bytes[..], [_, _, _, _, 0, 0, 0, 0, b'{' | b' ' | b'\n']) {
        bail!("{} is {}; {ADVICE}", path.display(), identify(&bytes));
    }
    file.read_to_end(&mut bytes).with_context(cannot_read)?;
    Ok(bytes)
}

fn identify(prefix: &[u8]) -> &'static str {
    match prefix {
        [] => "empty",
        [b'P', b'K', 3, 4, ..] => "a zip archive (from torch.save or numpy.savez), not safetensors",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "a NumPy array, not safetensors",
        b"version h" => "a Git LFS pointer, not safetensors",
        _ if prefix.len() < PREFIX_BYTES as usize => "too short to be a safetensors file",
        _ => "not a safetensors file",
    }
}

/// The tensors in the bytes of the file at `path`.
pub fn parse<'a>(bytes: &'a [u8], path: &Path) -> Result<SafeTensors<'a>> {
    let path = path.display();
    SafeTensors::deserialize(bytes).map_err(|error| match error {
        SafeTensorError::InvalidHeaderLength | SafeTensorError::MetadataIncompleteBuffer => anyhow!(
            "{path} is truncated, or longer than its header says ({} bytes); copy or save it again",
            bytes.len()
        ),
        _ => anyhow!("{path} has a damaged safetensors header ({error}); {ADVICE}"),
    })
}

/// A place for the result, known to be writable before any work is done.
pub struct Destination {
    path: PathBuf,
    /// A device or a pipe, which must be written to, not replaced.
    is_stream: bool,
}

impl Destination {
    pub fn new(output: &Path, input: &Path) -> Result<Self> {
        // Writing goes through a symbolic link.
        let path = output.canonicalize().unwrap_or_else(|_| output.to_owned());
        let shown = output.display();
        ensure!(!path.is_dir(), "{shown} is a folder; give -o the name of a file");
        ensure!(
            input.canonicalize().ok().as_ref() != Some(&path),
            "{shown} is the input, which would be lost; give -o another name"
        );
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
