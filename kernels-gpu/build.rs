//! Derives `LAYOUT` from the source of all that a kernel and its surroundings must agree on.

use std::fs;
use std::path::Path;

/// Folders and files under `src/`. Comments count, since they give the meaning of each field and the
/// shape of each tensor map.
const AGREED: &[&str] = &[
    // The launch parameters, and which of them each family takes.
    "abi",
    "entry.rs",
    // The threads, shared memory and workspace that the host derives from a variant.
    "variants",
    // The workspace, which a folder's kernel shares with shipped kernels that run before and after it.
    "attention/partial.rs",
    "attention/item.rs",
    "attention/run.rs",
    "attention/shares.rs",
    "attention/statistics.rs",
    "backward/finish.rs",
    "backward/key_rows.rs",
    "backward/prepare.rs",
    "backward/strips.rs",
    "forward/combine.rs",
    "tile/dump.rs",
];

/// Which variants ship changes nothing about any one of them.
const TABLE: &str = "src/variants/table.rs";

fn main() {
    let mut text = String::new();
    for name in AGREED {
        println!("cargo::rerun-if-changed=src/{name}");
        gather(&Path::new("src").join(name), &mut text);
    }
    // FNV-1a. Unlike the standard library's hasher, it is the same under every compiler.
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = text.bytes().fold(0xcbf2_9ce4_8422_2325, step);
    println!("cargo::rustc-env=FLASHCORE_LAYOUT={hash:016x}");
}

/// Appends the Rust source at or under `path`, without white space.
fn gather(path: &Path, text: &mut String) {
    let missing =
        |error| -> ! { panic!("{}: {error}; if it moved, edit `AGREED`", path.display()) };
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap_or_else(|error| missing(error));
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.retain(|path| path.is_dir() || path.extension().is_some_and(|end| end == "rs"));
        paths.sort();
        paths.iter().for_each(|path| gather(path, text));
    } else if path != Path::new(TABLE) {
        let source = fs::read_to_string(path).unwrap_or_else(|error| missing(error));
        text.extend(source.split_whitespace());
    }
}
