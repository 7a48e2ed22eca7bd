//! The backward pass.

use std::ffi::c_void;

use flashcore::{Attention, DType, Gradients};
use pyo3::prelude::*;

use crate::device::Device;
use crate::errors::OrRaise;
use crate::options::Options;
use crate::tensors::Tensors;

/// The arguments, as Python gave them.
pub struct Call<'py> {
    /// Q, K and V.
    pub inputs: [Bound<'py, PyAny>; 3],
    /// The output, the LSE, and the gradient of the output.
    pub outputs: [Bound<'py, PyAny>; 3],
    /// The gradients of Q, K and V.
    pub gradients: [Bound<'py, PyAny>; 3],
    pub dsinks: Option<Bound<'py, PyAny>>,
    pub options: Bound<'py, PyAny>,
}

pub fn launch(device: &Device, stream: usize, call: &Call) -> PyResult<()> {
    let Call { inputs: [q, k, v], outputs: [out, lse, dout], gradients: [dq, dk, dv], .. } = call;
    let py = q.py();
    let mut tensors = Tensors::new(device, "q", q)?;
    let options = Options::read(&call.options, &mut tensors)?;
    let mut rows = |name, tensor| options.in_library_order(tensors.read_rows(name, tensor)?);
    let [q, k, v, out] = [rows("q", q)?, rows("k", k)?, rows("v", v)?, rows("out", out)?];
    let [dq, dk, dv] = [rows("dq", dq)?, rows("dk", dk)?, rows("dv", dv)?];
    let dout = options.in_library_order(tensors.read("dout", dout, &[q.dtype()])?)?;
    let lse = tensors.read("lse", lse, &[DType::F32])?;
    let dsinks = call.dsinks.as_ref().map(|dsinks| tensors.read("dsinks", dsinks, &[DType::F32]));
    let gradients = Gradients::new(dq, dk, dv, dsinks.transpose()?);

    let attention = options.apply(Attention::new(&q, &k, &v));
    let plan = attention.plan_backward(&device.inner, &out, &lse, &dout).or_raise()?;
    if let Some(log) = &device.log {
        log.bind(py).append(plan.kernel_name())?;
    }

    let workspace = tensors.allocate_workspace(plan.workspace_bytes())?;
    // SAFETY: every tensor is on the device, and PyTorch reuses its memory only for later work on
    // the current stream, which this is. The gradients are fresh, and devices are never closed.
    py.detach(|| unsafe { plan.launch(&gradients, workspace, stream as *mut c_void) })
        .or_raise()?;
    tensors.finish()
}
