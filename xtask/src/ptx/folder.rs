//! Writes folders of kernels, as the library's catalog reads them: a manifest and a file for each.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use flashcore_kernels::LAYOUT;
use flashcore_kernels::variants::Variant;
use lzma_rust2::{XzOptions, XzReader, XzWriter};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::files;

/// The manifest's file name.
pub const MANIFEST: &str = "manifest.jsonl";

/// A line of the manifest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub registers: u32,
    pub spill_bytes: u32,
    pub stack_bytes: u32,
    pub variant: Variant,
    /// The hash of the plain PTX.
    pub sha256: String,
}

/// A compiled kernel.
pub struct Kernel {
    pub entry: Entry,
    pub ptx: String,
}

/// How a folder keeps its PTX.
#[derive(Clone, Copy)]
pub enum Encoding {
    /// As text, in a folder that a library loads at run time.
    Plain,
    /// Compressed, in the folder that the library embeds.
    Xz,
}

impl Encoding {
    /// The manifest's first line. Embedded kernels need no layout, since they and the library come
    /// from one commit, which `--check` verifies.
    fn header(self) -> Value {
        match self {
            Self::Plain => json!({ "format": 2, "layout": LAYOUT }),
            Self::Xz => json!({ "format": 1 }),
        }
    }
}

/// A folder of kernels.
pub struct Folder {
    path: PathBuf,
    encoding: Encoding,
    entries: BTreeMap<String, Entry>,
    has_own_layout: bool,
}

impl Folder {
    /// Opens a folder, which need not exist. Lines of its manifest that no longer describe a
    /// variant are dropped, so that a build repairs any damage.
    pub fn open(path: &Path, encoding: Encoding) -> Self {
        let manifest = files::read(&path.join(MANIFEST)).unwrap_or_default();
        let entries = manifest
            .lines()
            .filter_map(|line| serde_json::from_str::<Entry>(line).ok())
            .filter(|entry| entry.name == entry.variant.to_string())
            .map(|entry| (entry.name.clone(), entry));
        let header = serde_json::from_str(manifest.trim_start().lines().next().unwrap_or_default());
        let has_own_layout = match encoding {
            Encoding::Plain => header.is_ok_and(|header: Value| header == encoding.header()),
            Encoding::Xz => true,
        };
        Self { path: path.to_owned(), encoding, entries: entries.collect(), has_own_layout }
    }

    /// Whether its kernels were built for this checkout's launch parameters.
    pub fn has_own_layout(&self) -> bool {
        self.has_own_layout
    }

    /// The file of the kernel called `name`.
    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(match self.encoding {
            Encoding::Plain => format!("{name}.ptx"),
            Encoding::Xz => format!("{name}.ptx.xz"),
        })
    }

    /// The kernels that the manifest lists.
    pub fn kernels(&self) -> Result<Vec<Kernel>> {
        let load =
            |entry: &Entry| Ok(Kernel { ptx: self.read(&entry.name)?, entry: entry.clone() });
        self.entries.values().map(load).collect()
    }

    /// Whether the folder has just this kernel. Register counts are not compared, since they vary
    /// with the assembler's version.
    pub fn holds(&self, kernel: &Kernel) -> bool {
        let Entry { name, variant, sha256, .. } = &kernel.entry;
        let listed = self.entries.get(name);
        listed.is_some_and(|entry| entry.variant == *variant && entry.sha256 == *sha256)
            && self.read(name).is_ok_and(|ptx| ptx == kernel.ptx)
    }

    /// Adds or replaces `kernels`, drops those that are not `wanted` or are of another layout, and
    /// writes the manifest.
    pub fn update(&mut self, kernels: &[&Kernel], wanted: &[Variant]) -> Result<()> {
        for kernel in kernels {
            if !self.holds(kernel) {
                self.write(&kernel.entry.name, &kernel.ptx)?;
            }
            self.entries.insert(kernel.entry.name.clone(), kernel.entry.clone());
        }
        let is_fresh = |entry: &Entry| kernels.iter().any(|kernel| kernel.entry == *entry);
        let unwanted = self.entries.extract_if(.., |_, entry| {
            !wanted.contains(&entry.variant) || !(self.has_own_layout || is_fresh(entry))
        });
        for (name, _) in unwanted.collect::<Vec<_>>() {
            files::remove(&self.file(&name))?;
        }
        self.has_own_layout = true;
        files::write(&self.path.join(MANIFEST), self.manifest()?)
    }

    /// The PTX files that belong to none of `variants`.
    pub fn strays(&self, variants: &[Variant]) -> Vec<PathBuf> {
        let known: Vec<_> = variants.iter().map(|v| self.file(&v.to_string())).collect();
        let is_ptx =
            |path: &PathBuf| path.to_string_lossy().trim_end_matches(".xz").ends_with(".ptx");
        let all = files::walk(&self.path).unwrap_or_default();
        all.into_iter().filter(|path| is_ptx(path) && !known.contains(path)).collect()
    }

    /// Whether the manifest is well formed and lists nothing but `variants`.
    pub fn lists_only(&self, variants: &[Variant]) -> bool {
        let written = files::read(&self.path.join(MANIFEST)).unwrap_or_default();
        self.manifest().is_ok_and(|manifest| manifest.lines().eq(written.lines()))
            && self.entries.values().all(|entry| variants.contains(&entry.variant))
    }

    fn manifest(&self) -> Result<String> {
        let mut text = format!("{}\n", self.encoding.header());
        for entry in self.entries.values() {
            text += &(serde_json::to_string(entry)? + "\n");
        }
        Ok(text)
    }

    fn read(&self, name: &str) -> Result<String> {
        let Encoding::Xz = self.encoding else { return files::read(&self.file(name)) };
        let mut ptx = String::new();
        XzReader::new(&std::fs::read(self.file(name))?[..], false).read_to_string(&mut ptx)?;
        Ok(ptx)
    }

    fn write(&self, name: &str, ptx: &str) -> Result<()> {
        let Encoding::Xz = self.encoding else { return files::write(&self.file(name), ptx) };
        let mut options = XzOptions::with_preset(6);
        // The reader allocates a whole dictionary, and few kernels are longer than this.
        options.lzma_options.dict_size = 1 << 20;
        let mut writer = XzWriter::new(Vec::new(), options)?;
        writer.write_all(ptx.as_bytes())?;
        files::write(&self.file(name), writer.finish()?)
    }
}

#[cfg(test)]
impl Kernel {
    /// A row of the table, with `ptx` for its code.
    pub fn example(row: usize, ptx: &str) -> Kernel {
        let variant = flashcore_kernels::variants::shipped().nth(row).unwrap();
        let (name, sha256) = (variant.to_string(), files::sha256(&[ptx]));
        let entry = Entry { name, registers: 32, spill_bytes: 0, stack_bytes: 0, variant, sha256 };
        Kernel { entry, ptx: ptx.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_keeps_wanted_kernels_and_removes_the_others() {
        for encoding in [Encoding::Plain, Encoding::Xz] {
            let scratch = tempfile::tempdir().unwrap();
            let open = || Folder::open(scratch.path(), encoding);
            let (kept, old, new, gone) = (
                Kernel::example(0, "a"),
                Kernel::example(1, "b"),
                Kernel::example(1, "c"),
                Kernel::example(2, "d"),
            );
            let all = [&kept, &old, &gone].map(|kernel| kernel.entry.variant);
            open().update(&[&kept, &old, &gone], &all).unwrap();
            assert!(!open().holds(&new) && !open().lists_only(&all[..2]));
            assert_eq!(open().strays(&all[..2]), [open().file(&gone.entry.name)]);

            open().update(&[&new], &all[..2]).unwrap();
            assert!(open().holds(&kept) && open().holds(&new) && !open().holds(&gone));
            assert!(open().lists_only(&all[..2]) && open().strays(&all[..2]).is_empty());
        }
    }

    #[test]
    fn an_update_gives_its_layout_to_no_older_kernel() {
        let scratch = tempfile::tempdir().unwrap();
        let open = || Folder::open(scratch.path(), Encoding::Plain);
        let (old, rebuilt) = (Kernel::example(0, "a"), Kernel::example(1, "b"));
        let both = [old.entry.variant, rebuilt.entry.variant];
        open().update(&[&old, &rebuilt], &both).unwrap();
        let manifest = scratch.path().join(MANIFEST);
        files::write(&manifest, files::read(&manifest).unwrap().replace(LAYOUT, "0123")).unwrap();
        assert!(!open().has_own_layout() && open().holds(&old));
        open().update(&[&rebuilt], &both).unwrap();
        assert!(open().has_own_layout() && open().holds(&rebuilt) && !open().holds(&old));
    }

    #[test]
    fn damage_is_noticed_and_repaired() {
        let scratch = tempfile::tempdir().unwrap();
        let open = || Folder::open(scratch.path(), Encoding::Xz);
        let kernel = Kernel::example(0, "ret;");
        let wanted = [kernel.entry.variant];
        open().update(&[&kernel], &wanted).unwrap();
        let manifest = scratch.path().join(MANIFEST);
        files::write(&manifest, files::read(&manifest).unwrap() + "=======\n").unwrap();
        files::write(&open().file(&kernel.entry.name), "truncated").unwrap();
        assert!(!open().holds(&kernel) && !open().lists_only(&wanted));
        open().update(&[&kernel], &wanted).unwrap();
        assert!(open().holds(&kernel) && open().lists_only(&wanted));
    }
}
