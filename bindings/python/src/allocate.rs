//! Results from PyTorch's allocator, by the quickest way that there is to it.

use flashcore::{DType, RawTensor};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyTuple};

use crate::errors::OrRaise;
use crate::torch;
use crate::view::{Place, View, torch_type};

/// What `torch.empty_like` gives for `tensor`, which `view` describes, and `dtype`.
pub fn empty_like<'py>(
    tensor: &Bound<'py, PyAny>,
    view: &View,
    dtype: DType,
) -> PyResult<Bound<'py, PyAny>> {
    if is_dense(view.shape(), view.strides()) {
        return empty(tensor.py(), view.place, dtype, view.shape(), view.strides());
    }
    let py = tensor.py();
    let keywords = [("dtype", torch_type(py, dtype)?)].into_py_dict(py)?;
    torch::EMPTY_LIKE.get(py)?.call((tensor,), Some(&keywords))
}

pub fn contiguous<'py>(
    py: Python<'py>,
    place: Place,
    dtype: DType,
    shape: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    let layout = RawTensor::contiguous(0, dtype, shape).or_raise()?;
    empty(py, place, dtype, shape, layout.strides())
}

fn empty<'py>(
    py: Python<'py>,
    place: Place,
    dtype: DType,
    shape: &[usize],
    strides: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    let (shape, strides) = (PyTuple::new(py, shape)?, PyTuple::new(py, strides)?);
    let dtype = torch_type(py, dtype)?;
    match place {
        Place::Cpu => torch::EMPTY_ON_CPU.get(py)?.call1((shape, strides, dtype)),
        Place::Gpu(index) if is_current(py, index)? => {
            torch::EMPTY_ON_GPU.get(py)?.call1((shape, strides, dtype))
        }
        Place::Gpu(index) => {
            let keywords = [("dtype", dtype)].into_py_dict(py)?;
            keywords.set_item("device", format!("cuda:{index}"))?;
            torch::EMPTY_STRIDED.get(py)?.call((shape, strides), Some(&keywords))
        }
    }
}

fn is_current(py: Python, gpu: i32) -> PyResult<bool> {
    static GPUS: PyOnceLock<i32> = PyOnceLock::new();
    let ask = |function: &torch::Attribute| function.get(py)?.call0()?.extract::<i32>();
    Ok(*GPUS.get_or_try_init(py, || ask(&torch::GPU_COUNT))? == 1
        || ask(&torch::CURRENT_GPU)? == gpu)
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
