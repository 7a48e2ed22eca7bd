//! The forward pass.

use std::ffi::c_void;

use flashcore::{Attention, DType, RawTensor};
use pyo3::prelude::*;

use crate::device::Device;
use crate::errors::OrRaise;
use crate::options::{Append, Options};
use crate::tensors::Tensors;

/// The arguments, as Python gave them.
pub struct Call<'a, 'py> {
    pub q: &'a Bound<'py, PyAny>,
    pub k: &'a Bound<'py, PyAny>,
    pub v: &'a Bound<'py, PyAny>,
    pub out: &'a Bound<'py, PyAny>,
    pub lse: Option<&'a Bound<'py, PyAny>>,
    pub options: &'a Bound<'py, PyAny>,
    pub append: Option<&'a Bound<'py, PyAny>>,
}

pub fn launch(device: &Device, stream: usize, call: &Call) -> PyResult<()> {
    let mut tensors = Tensors::new(device, "q", call.q)?;
    let options = Options::read(call.options, &mut tensors)?;
    let q = options.in_library_order(tensors.read_rows("q", call.q)?)?;
    let k = options.in_library_order(tensors.read_rows("k", call.k)?)?;
    let v = options.in_library_order(tensors.read_rows("v", call.v)?)?;
    let out = options.in_library_order(tensors.read_rows("out", call.out)?)?;
    let lse = call.lse.map(|lse| tensors.read("lse", lse, &[DType::F32])).transpose()?;
    let append = call.append.map(|append| Append::read(append, &mut tensors)).transpose()?;

    let mut attention = options.apply(Attention::new(&q, &k, &v));
    if let Some(append) = &append {
        attention = append.apply(attention);
    }
    run(device, stream, attention, &out, lse.as_ref(), tensors)
}

/// Plans and launches. All the tensors were read by `tensors`, and the outputs are fresh.
pub fn run(
    device: &Device,
    stream: usize,
    attention: Attention<RawTensor>,
    out: &RawTensor,
    lse: Option<&RawTensor>,
    mut tensors: Tensors,
) -> PyResult<()> {
    let py = tensors.py();
    let plan = attention.kernel(device.forced_kernel.as_deref()).plan(&device.inner).or_raise()?;
    if let (Some(log), Some(kernel)) = (&device.log, plan.kernel_name()) {
        log.bind(py).append(kernel)?;
    }

    let workspace = tensors.allocate_workspace(plan.workspace_bytes())?;
    // A launch can wait for the driver's compiler or for room in the queue, so other threads run.
    // SAFETY: every tensor is on the device, and PyTorch reuses its memory only for later work on
    // the current stream, which this is. The outputs are fresh, and devices are never closed.
    py.detach(|| unsafe { plan.launch(out, lse, workspace, stream as *mut c_void) }).or_raise()?;
    tensors.finish()
}
