//! An output from PyTorch's allocator, by the quickest way that there is to it.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::view::{Place, View};

/// What `torch.empty_like` gives for `tensor`, which `view` describes.
pub fn empty_like<'py>(tensor: &Bound<'py, PyAny>, view: &View) -> PyResult<Bound<'py, PyAny>> {
    static EMPTY_LIKE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = tensor.py();
    let (shape, strides) = (&view.shape[..view.rank], &view.strides[..view.rank]);
    match direct_allocator(py, view.place) {
        Some(allocate) if is_dense(shape, strides) => allocate.call1((
            PyTuple::new(py, shape)?,
            PyTuple::new(py, strides)?,
            tensor.getattr(intern!(py, "dtype"))?,
        )),
        _ => EMPTY_LIKE.import(py, "torch", "empty_like")?.call1((tensor,)),
    }
}

/// The function that code from `torch.compile` allocates with, which skips the dispatcher. It is
/// private, so it may be missing, and it serves only the current GPU.
fn direct_allocator(py: Python<'_>, place: Place) -> Option<&Bound<'_, PyAny>> {
    type Private = PyOnceLock<Option<Py<PyAny>>>;
    static ON_CPU: Private = PyOnceLock::new();
    static ON_GPU: Private = PyOnceLock::new();
    static CURRENT_GPU: Private = PyOnceLock::new();
    static GPU_COUNT: Private = PyOnceLock::new();
    static IS_LONE_GPU: PyOnceLock<bool> = PyOnceLock::new();
    let private = |cell: &'static Private, path: &str| {
        let look_up = || {
            let root = py.import("torch._C").ok()?.into_any();
            path.split('.').try_fold(root, |parent, name| parent.getattr(name).ok())
        };
        cell.get_or_init(py, || look_up().map(Bound::unbind)).as_ref().map(|found| found.bind(py))
    };
    match place {
        Place::Cpu => private(&ON_CPU, "_dynamo.guards._empty_strided_cpu"),
        Place::Gpu(index) => {
            let ask = |cell, path| private(cell, path)?.call0().ok()?.extract::<i32>().ok();
            let is_current = *IS_LONE_GPU
                .get_or_init(py, || ask(&GPU_COUNT, "_cuda_getDeviceCount") == Some(1))
                || ask(&CURRENT_GPU, "_cuda_getDevice") == Some(index);
            private(&ON_GPU, "_dynamo.guards._empty_strided_cuda").filter(|_| is_current)
        }
        Place::Elsewhere => None,
    }
}

/// Whether the elements fill their memory, in some order of the axes.
fn is_dense(shape: &[usize], strides: &[usize]) -> bool {
    let axes = || shape.iter().zip(strides).filter(|&(&size, _)| size > 1);
    let mut filled = 1;
    axes().all(|_| {
        let next = axes().find(|&(_, &stride)| stride == filled);
        next.map(|(size, _)| filled *= size).is_some()
    })
}
