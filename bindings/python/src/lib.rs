//! `flashcore._native`: launches on PyTorch's tensors.
//!
//! Tensors are read through DLPack or their attributes, so nothing here links to libtorch and one
//! build serves every PyTorch. A small call computes for less time than Python takes to check it,
//! so a call is checked, allocated and launched here, and Python only adapts what this refuses.

mod allocate;
mod append;
mod backward;
mod block_mask;
mod device;
mod dlpack;
mod errors;
mod forward;
mod merge;
mod mirror;
mod options;
mod sdpa;
mod tensors;
mod torch;
mod view;
mod write_cache;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::backward::backward;
    #[pymodule_export]
    use crate::block_mask::list_mask;
    #[pymodule_export]
    use crate::device::Device;
    #[pymodule_export]
    use crate::errors::{LayoutError, public_name};
    #[pymodule_export]
    use crate::forward::forward;
    #[pymodule_export]
    use crate::merge::merge;
    #[pymodule_export]
    use crate::options::option_names;
    #[pymodule_export]
    use crate::sdpa::needs_no_broadcast;
    #[pymodule_export]
    use crate::tensors::has_aligned_rows;
    #[pymodule_export]
    use crate::write_cache::write_cache;

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
