//! Lists the compressed PTX files in `ptx/`, for the catalog to embed.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=ptx");
    let mut names = Vec::new();
    for entry in fs::read_dir("ptx")? {
        let file_name = entry?.file_name();
        names.extend(file_name.to_string_lossy().strip_suffix(".ptx.xz").map(str::to_owned));
    }
    names.sort();
    let row = |name| {
        let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/ptx/{name}.ptx.xz")"#);
        format!("({name:?}, include_bytes!({path})),\n")
    };
    let rows: String = names.iter().map(row).collect();
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&out).join("shipped_ptx.rs"), format!("&[\n{rows}]"))
}
