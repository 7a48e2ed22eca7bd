//! Stands in for the toolkit search of cust's build scripts, which panics where there is none.

/// Links nothing: `flashcore-driver` opens the driver at run time.
pub fn include_cuda() {
    println!("cargo:rerun-if-changed=build.rs");
}
