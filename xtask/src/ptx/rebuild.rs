//! `build-ptx --rebuild`: a folder's kernels once more, for today's launch parameters.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashcore_kernels::variants::Variant;
use serde::Deserialize;

use super::build::Build;
use super::folder::MANIFEST;
use super::selection;
use crate::files;

/// Rebuilds a folder in place. If a variant no longer builds, the others are still usable, and a
/// copy of the old manifest keeps its record.
pub fn run(folder: &Path) -> Result<()> {
    let path = folder.join(MANIFEST);
    let manifest = files::read(&path)?;
    let variants = listed(&manifest).with_context(|| format!("in {}", path.display()))?;
    Build::run(&variants, folder, &[])?.verdict().or_else(|error| {
        let copy = free_name(&path);
        files::write(&copy, manifest)?;
        Err(error.context(format!("the old manifest is now {}", copy.display())))
    })
}

/// The variants of a manifest of any format so far.
fn listed(manifest: &str) -> Result<Vec<Variant>> {
    #[derive(Deserialize)]
    struct Header {
        #[serde(rename = "format")]
        _format: u32,
    }
    #[derive(Deserialize)]
    struct Record {
        variant: Variant,
    }
    let mut lines = (1..).zip(manifest.lines()).filter(|(_, text)| !text.trim().is_empty());
    let (_, header) = lines.next().unwrap_or((1, ""));
    serde_json::from_str::<Header>(header).ok().context("this is no manifest of kernels")?;
    let variant = |(line, text)| {
        let record: Record = serde_json::from_str(text).with_context(|| format!("line {line}"))?;
        Ok(record.variant)
    };
    selection::distinct(lines.map(variant).collect::<Result<_>>()?)
}

fn free_name(manifest: &Path) -> PathBuf {
    let mut names = (1u32..).map(|number| manifest.with_extension(format!("{number}.jsonl")));
    names.find(|name| !name.exists()).expect("a folder has fewer files")
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASED: &str = include_str!("../../../.ci/released/kernels/manifest.jsonl");

    #[test]
    fn every_released_record_is_read_as_a_variant_of_the_same_name() {
        let variants = listed(RELEASED).unwrap();
        assert_eq!(variants.len(), RELEASED.lines().count() - 1);
        for (variant, line) in variants.iter().zip(RELEASED.lines().skip(1)) {
            assert!(line.starts_with(&format!(r#"{{"name":"{variant}","#)), "{variant}: {line}");
            assert_eq!(variant.check_budgets(), Ok(()), "{variant}");
        }
    }

    #[test]
    fn a_damaged_manifest_is_refused_before_anything_changes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(MANIFEST);
        let cut = RELEASED.lines().take(2).collect::<Vec<_>>().join("\n") + "\n{\"name\":";
        for (manifest, cause) in [("", "no manifest of kernels"), (&cut, "line 3: EOF")] {
            files::write(&path, manifest).unwrap();
            let error = format!("{:#}", run(folder.path()).unwrap_err());
            assert!(error.contains(cause), "{error}");
            assert_eq!(files::read(&path).unwrap(), manifest);
        }
    }
}
