//! `flashcore._native`: launches on PyTorch's tensors.
//!
//! Tensors are read through DLPack or their attributes, so nothing here links to libtorch and one
//! build serves every PyTorch. The module is private to the package, which is trusted to pass a
//! live stream and outputs that it has just allocated.

mod allocate;
mod backward;
mod device;
mod dlpack;
mod errors;
mod forward;
mod merge;
mod mirror;
mod options;
mod plain;
mod tensors;
mod view;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::device::Device;
    #[pymodule_export]
    use crate::errors::LayoutError;
    #[pymodule_export]
    use crate::tensors::has_aligned_rows;

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
