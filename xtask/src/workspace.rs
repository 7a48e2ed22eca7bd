//! Where things are.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process;

/// The root of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

/// The folder of build outputs.
pub fn target() -> PathBuf {
    root().join(folder_from("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// The folder for what every checkout can share: tools, `core`, and what ptxas said of a PTX file.
pub fn cache() -> PathBuf {
    let of_user = folder_from("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = folder_from("FLASHCORE_CACHE").or_else(|| Some(of_user?.join("flashcore")));
    root().join(cache.unwrap_or_else(|| target().join("cache")))
}

/// The commit that is checked out, with `-dirty` if anything but evidence differs from it.
pub fn commit() -> String {
    let git = |arguments: &[&str]| {
        process::capture(Command::new("git").current_dir(root()).args(arguments)).ok()
    };
    let Some(head) = git(&["rev-parse", "HEAD"]) else { return "unknown".into() };
    let changes = git(&["status", "--porcelain", "--", ":!evidence"]);
    let is_clean = changes.is_some_and(|changes| changes.stdout.is_empty());
    format!("{}{}", head.stdout.trim(), if is_clean { "" } else { "-dirty" })
}

/// `path` as messages show it: relative to the checkout, if it is inside.
pub fn shown(path: &Path) -> std::path::Display<'_> {
    path.strip_prefix(root()).unwrap_or(path).display()
}

fn folder_from(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}
