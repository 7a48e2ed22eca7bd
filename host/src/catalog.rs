//! The compiled kernels: those embedded in the library, or those in a folder.
//!
//! A folder, as `cargo xtask build-ptx` writes it, has `NAME.ptx` for each kernel, and
//! `manifest.jsonl`: a line with the format's version and the [`LAYOUT`] that the kernels were built
//! for, then a line for each kernel.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::{fmt, fs};

use flashcore_kernels::LAYOUT;
use flashcore_kernels::variants::Variant;
use lzma_rust2::XzReader;
use serde::Deserialize;

const MANIFEST: &str = "manifest.jsonl";
/// Format 1 has no layout. Format 2 adds it, and libraries that would not check it refuse that.
const FORMAT: u32 = 2;

/// The name and the compressed PTX of each shipped kernel.
static SHIPPED_PTX: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/shipped_ptx.rs"));

/// A set of compiled kernels.
#[derive(Clone, Debug)]
pub struct Catalog {
    kernels: Vec<CompiledKernel>,
}

/// One compiled kernel, and what the assembler reported of it.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct CompiledKernel {
    /// The name of its variant, and of its entry point.
    pub name: String,
    /// Its compile-time configuration.
    pub variant: Variant,
    /// Registers for each thread, at launch.
    pub registers: u32,
    /// Bytes that its code stores to local memory for want of registers.
    pub spill_bytes: u32,
    /// Local memory for each thread.
    pub stack_bytes: u32,
    /// The SHA-256 of its PTX as it was built, in hexadecimal.
    pub sha256: String,
    #[serde(skip)]
    source: Source,
}

/// Where a kernel's PTX is.
#[derive(Clone, Default)]
enum Source {
    #[default]
    Shipped,
    Folder(Arc<Path>),
    Text(Arc<str>),
}

/// Why a folder of kernels cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CatalogError {
    /// A file is missing or unreadable.
    #[error("cannot read {}: {cause}; `cargo xtask build-ptx` writes it", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A line of the manifest is damaged, or comes from another version of the library.
    #[error("{}, line {line}: {cause}; `cargo xtask build-ptx` writes it anew", path.display())]
    Manifest {
        /// The manifest.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
        /// What is wrong with it.
        cause: String,
    },
    /// The kernels would misread this library's launch parameters or workspace.
    #[error(
        "the kernels were built for another version's launch parameters; in a checkout of this \
         version, run `cargo xtask build-ptx --rebuild {folder:?}`"
    )]
    OtherLayout {
        /// The folder.
        folder: PathBuf,
    },
}

impl Catalog {
    /// The kernels embedded in the library.
    pub fn shipped() -> &'static Self {
        static SHIPPED: LazyLock<Catalog> = LazyLock::new(|| {
            let manifest = include_str!("../ptx/manifest.jsonl");
            Catalog::parse(manifest, &Path::new("host/ptx").join(MANIFEST), &Source::Shipped)
                .unwrap_or_else(|error| panic!("the library was built with stale kernels: {error}"))
        });
        &SHIPPED
    }

    /// The kernels in a folder. Their PTX is read when it is first needed.
    pub fn from_folder(folder: &Path) -> Result<Self, CatalogError> {
        let path = folder.join(MANIFEST);
        let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
        Self::parse(&read_text(&path)?, &path, &Source::Folder(folder.into()))
    }

    /// Every kernel.
    pub fn kernels(&self) -> &[CompiledKernel] {
        &self.kernels
    }

    /// The kernel called `name`.
    pub fn find(&self, name: &str) -> Option<&CompiledKernel> {
        self.kernels.iter().find(|kernel| kernel.name == name)
    }

    /// The kernel built from `variant`.
    pub fn get(&self, variant: &Variant) -> Option<&CompiledKernel> {
        self.kernels.iter().find(|kernel| kernel.variant == *variant)
    }

    fn parse(manifest: &str, path: &Path, source: &Source) -> Result<Self, CatalogError> {
        let kernels = records(manifest, path, source)?
            .map(|(line, text)| CompiledKernel::parse(text, source).map_err(at(path, line)));
        Ok(Self { kernels: kernels.collect::<Result<_, _>>()? })
    }
}

impl FromIterator<CompiledKernel> for Catalog {
    fn from_iter<I: IntoIterator<Item = CompiledKernel>>(kernels: I) -> Self {
        Self { kernels: kernels.into_iter().collect() }
    }
}

impl CompiledKernel {
    /// The PTX, which each call reads or decompresses anew.
    pub fn ptx(&self) -> Result<String, CatalogError> {
        match &self.source {
            Source::Shipped => decompress_shipped(&self.name).map_err(|cause| {
                let path = format!("host/ptx/{}.ptx.xz", self.name).into();
                CatalogError::Unreadable { path, cause }
            }),
            Source::Folder(folder) => {
                let ptx = read_text(&folder.join(format!("{}.ptx", self.name)))?;
                // Another version may have rebuilt the folder since it was opened.
                let path = folder.join(MANIFEST);
                records(&read_text(&path)?, &path, &self.source).map(|_| ptx)
            }
            Source::Text(ptx) => Ok(ptx.to_string()),
        }
    }

    /// This kernel with edited PTX. The other fields still describe the original.
    pub fn with_ptx(&self, ptx: &str) -> Self {
        Self { source: Source::Text(ptx.into()), ..self.clone() }
    }

    fn parse(line: &str, source: &Source) -> Result<Self, String> {
        let kernel: Self = serde_json::from_str(line)
            .map_err(|error| error.to_string().replace(" at line 1 column ", " at column "))?;
        if kernel.name != kernel.variant.to_string() {
            return Err(format!("{} has the configuration of {}", kernel.name, kernel.variant));
        }
        Ok(Self { source: source.clone(), ..kernel })
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shipped => f.write_str("shipped"),
            Self::Folder(folder) => folder.fmt(f),
            Self::Text(_) => f.write_str("edited"),
        }
    }
}

/// The numbered lines of a manifest's kernels, if its first line says that they suit this library.
///
/// The shipped manifest names no layout: `build-ptx --check` holds its PTX itself to the source.
fn records<'m>(
    manifest: &'m str,
    path: &Path,
    source: &Source,
) -> Result<impl Iterator<Item = (usize, &'m str)> + use<'m>, CatalogError> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
        layout: Option<String>,
    }
    let mut lines = (1..).zip(manifest.lines()).filter(|(_, text)| !text.trim().is_empty());
    let (line, header) = lines.next().unwrap_or((1, ""));
    let Header { format, layout } = serde_json::from_str(header)
        .map_err(|_| at(path, line)("this is no manifest of kernels".into()))?;
    if !(1..=FORMAT).contains(&format) {
        let cause = format!("its format is {format}, and this library reads up to {FORMAT}");
        return Err(at(path, line)(cause));
    }
    match source {
        Source::Folder(folder) if layout.as_deref() != Some(LAYOUT) => {
            Err(CatalogError::OtherLayout { folder: folder.to_path_buf() })
        }
        _ => Ok(lines),
    }
}

fn at(path: &Path, line: usize) -> impl FnOnce(String) -> CatalogError {
    move |cause| CatalogError::Manifest { path: path.to_owned(), line, cause }
}

fn decompress_shipped(name: &str) -> io::Result<String> {
    let found = SHIPPED_PTX.iter().find(|(shipped, _)| *shipped == name);
    let (_, compressed) = found.ok_or(io::ErrorKind::NotFound)?;
    let mut ptx = String::new();
    XzReader::new(*compressed, false).read_to_string(&mut ptx)?;
    Ok(ptx)
}

fn read_text(path: &Path) -> Result<String, CatalogError> {
    let text = fs::read_to_string(path)
        .map_err(|cause| CatalogError::Unreadable { path: path.to_owned(), cause })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

#[cfg(test)]
mod tests {
    use flashcore_kernels::variants::Target;

    use super::*;

    fn manifest_line(name: &str, variant: &Variant) -> String {
        let counts = r#""registers":168,"spill_bytes":0,"stack_bytes":0,"sha256":"""#;
        let variant = serde_json::to_string(variant).unwrap();
        format!(r#"{{"name":"{name}","variant":{variant},{counts}}}"#)
    }

    fn header(layout: &str) -> String {
        format!(r#"{{"format":2,"layout":"{layout}"}}"#)
    }

    #[test]
    fn every_shipped_kernel_decompresses_to_its_entry_point() {
        assert_eq!(Catalog::shipped().kernels().len(), SHIPPED_PTX.len());
        for kernel in Catalog::shipped().kernels() {
            assert!(kernel.ptx().unwrap().contains(&format!(".entry {}(", kernel.name)));
        }
    }

    #[test]
    fn every_kernel_that_may_start_early_waits_for_the_one_before() {
        let starts_early = |kernel: &&CompiledKernel| kernel.variant.target == Target::Sm90a;
        for kernel in Catalog::shipped().kernels().iter().filter(starts_early) {
            assert!(kernel.ptx().unwrap().contains("griddepcontrol.wait"), "{}", kernel.name);
        }
    }

    #[test]
    fn a_folder_loads_even_after_an_editor_on_windows_saved_it() {
        let folder = tempfile::tempdir().unwrap();
        let variant = flashcore_kernels::variants::shipped().next().unwrap();
        let line = manifest_line(&variant.to_string(), &variant);
        let manifest = format!("\u{feff}{}\r\n{line}\r\n\r\n", header(LAYOUT));
        fs::write(folder.path().join(MANIFEST), manifest).unwrap();
        let catalog = Catalog::from_folder(folder.path()).unwrap();
        let kernel = catalog.get(&variant).unwrap();
        assert!(kernel.ptx().unwrap_err().to_string().contains(&format!("{variant}.ptx")));
        fs::write(folder.path().join(format!("{variant}.ptx")), "ret;").unwrap();
        assert_eq!((kernel.ptx().unwrap().as_str(), kernel.registers), ("ret;", 168));
        assert_eq!(kernel.with_ptx("trap;").ptx().unwrap(), "trap;");
    }

    #[test]
    fn a_folder_of_another_layout_is_refused_with_the_command_that_rebuilds_it() {
        let folder = tempfile::tempdir().unwrap();
        let variant = flashcore_kernels::variants::shipped().next().unwrap();
        let line = manifest_line(&variant.to_string(), &variant);
        let write = |text: String| fs::write(folder.path().join(MANIFEST), text).unwrap();
        fs::write(folder.path().join(format!("{variant}.ptx")), "ret;").unwrap();
        write(format!("{}\n{line}", header(LAYOUT)));
        let opened_before = Catalog::from_folder(folder.path()).unwrap();

        let command = format!("`cargo xtask build-ptx --rebuild {:?}`", folder.path());
        for other in [r#"{"format":1}"#.into(), r#"{"format":2}"#.into(), header("0123")] {
            write(format!("{other}\n{line}\n{{\"a record\":\"of that version\"}}"));
            let opening = Catalog::from_folder(folder.path()).unwrap_err();
            for error in [opening, opened_before.kernels()[0].ptx().unwrap_err()] {
                assert!(error.to_string().ends_with(&command), "{error}");
            }
        }
    }

    #[test]
    fn a_bad_manifest_is_refused_with_its_line() {
        let variant = flashcore_kernels::variants::shipped().next().unwrap();
        let renamed = format!("{{\"format\":1}}\n{}", manifest_line("other", &variant));
        for (manifest, cause) in [
            ("", "line 1: this is no manifest"),
            ("{\"format\":3}", "line 1: its format is 3"),
            ("{\"format\":1}\n\n{\"name\":", "line 3: EOF"),
            (&renamed, "line 2: other has the configuration of"),
        ] {
            let error =
                Catalog::parse(manifest, Path::new(MANIFEST), &Source::Shipped).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
