//! The backward pass.

use flashcore::{Attention, DType, Gradients};
use pyo3::exceptions::PyNotImplementedError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::OrRaise;
use crate::options::Options;
use crate::tensors::{Tensor, Tensors, dim_of};
use crate::torch;

type Inputs<'py> = (Tensor<'py>, Tensor<'py>, Tensor<'py>, Tensor<'py>, Tensor<'py>, Tensor<'py>);
type Results<'py> =
    (Tensor<'py>, Tensor<'py>, Tensor<'py>, Option<Tensor<'py>>, Option<Tensor<'py>>);

/// `inputs` are Q, K, V, the output, the LSE and the output's gradient. Returns the gradients of Q,
/// K, V, any sinks and, with `bias_gradient`, the bias, in `buffers` where those are given. A refusal
/// comes before any launch.
#[pyfunction]
#[pyo3(signature = (devices, is_direct, inputs, dlse, keywords, buffers, bias_gradient, /))]
pub fn backward<'py>(
    devices: &Bound<'py, PyAny>,
    is_direct: bool,
    inputs: Inputs<'py>,
    dlse: Option<&Tensor<'py>>,
    keywords: &Bound<'py, PyDict>,
    buffers: [Option<Tensor<'py>>; 5],
    bias_gradient: bool,
) -> PyResult<Results<'py>> {
    let (q, k, v, out, lse, dout) = &inputs;
    let mut tensors = Tensors::new(devices, is_direct, "q", q)?;
    let mut options = Options::default();
    options.read(keywords, &mut tensors)?;

    let mut with_gradient = |[name, gradient_name]: [_; 2], input, buffer: &Option<Tensor<'py>>| {
        let raw = tensors.read_rows(name, input)?;
        let (gradient, raw_gradient) = match buffer {
            Some(buffer) => (buffer.clone(), tensors.read_rows(gradient_name, buffer)?),
            None => tensors.allocate_rows(input, dim_of(&raw))?,
        };
        PyResult::Ok((raw, gradient, raw_gradient))
    };
    let [dq, dk, dv, dsinks, dbias] = &buffers;
    let (raw_q, dq, raw_dq) = with_gradient(["q", "dq"], q, dq)?;
    let (raw_k, dk, raw_dk) = with_gradient(["k", "dk"], k, dk)?;
    let (raw_v, dv, raw_dv) = with_gradient(["v", "dv"], v, dv)?;
    let (dsinks, raw_dsinks) = match (dsinks, options.sinks()) {
        (Some(buffer), _) => Some((buffer.clone(), tensors.read("dsinks", buffer, &[DType::F32])?)),
        (None, Some(sinks)) => Some(tensors.allocate(DType::F32, sinks.shape())?),
        (None, None) => None,
    }
    .unzip();
    let (dbias, raw_dbias) = match (dbias, options.bias().filter(|_| bias_gradient)) {
        (_, None) => None,
        (Some(buffer), Some(bias)) => {
            Some((buffer.clone(), tensors.read("dbias", buffer, &[bias.dtype()])?))
        }
        (None, Some(bias)) => Some(tensors.allocate(bias.dtype(), bias.shape())?),
    }
    .unzip();
    let out = tensors.read_rows("out", out)?;
    let dout = tensors.read_loose_rows("dout", dout)?;
    let lse = tensors.read("lse", lse, &[DType::F32])?;
    let dlse = dlse.map(|dlse| tensors.read("dlse", dlse, &[DType::F32])).transpose()?;
    if tensors.needs_gradient() {
        return Err(PyNotImplementedError::new_err(
            "autograd cannot record a direct backward pass",
        ));
    }

    let device = tensors.device();
    let device = device.get();
    let call = Attention::new(&raw_q, &raw_k, &raw_v).dlse(&dlse).bias_gradient(bias_gradient);
    let mut call = options.apply(call.backward_kernel(device.forced_backward_kernel.as_deref()));
    if torch::IS_DETERMINISTIC.get(q.py())?.call0()?.is_truthy()? {
        call = call.deterministic(true);
    }
    let gpu = tensors.for_stream(device)?;
    let plan = call.plan_backward(&gpu, &out, &lse, &dout).or_raise()?;
    let workspace = tensors.allocate_workspace(plan.workspace_bytes())?;
    let gradients = Gradients::new(raw_dq, raw_dk, raw_dv, raw_dsinks).with_dbias(raw_dbias);
    // SAFETY: as for the forward pass.
    tensors.launch(buffers.iter().flatten().collect(), |stream| unsafe {
        plan.launch(&gradients, workspace, stream)
    })?;
    device.record(q.py(), Some(plan.kernel_name()))?;
    Ok((dq, dk, dv, dsinks, dbias))
}
