//! Reading and writing safetensors files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::{SafeTensorError, SafeTensors};

use crate::files::Destination;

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

/// The place for the result, which must not be the input.
pub fn destination(output: &Path, input: &Path) -> Result<Destination> {
    let is_input =
        output.canonicalize().is_ok_and(|path| input.canonicalize().is_ok_and(|own| own == path));
    ensure!(
        !is_input,
        "{} is the input, which would be lost; give -o another name",
        output.display()
    );
    Destination::new(output)
}
