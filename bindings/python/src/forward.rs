//! The forward pass.

use flashcore::{Attention, DType};
use pyo3::exceptions::PyNotImplementedError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::append::Append;
use crate::errors::OrRaise;
use crate::options::Options;
use crate::tensors::{Tensor, Tensors, dim_of};
use crate::view::library_type;

/// Returns the output, the LSE if the caller or autograd needs it, and whether autograd has to
/// record the call. A refusal comes before any launch.
#[pyfunction]
#[pyo3(signature = (devices, is_direct, q, k, v, keywords, append, out, return_lse, /))]
#[expect(clippy::too_many_arguments, reason = "positional arguments are the cheapest to pass")]
pub fn forward<'py>(
    devices: &Bound<'py, PyAny>,
    is_direct: bool,
    q: &Tensor<'py>,
    k: &Tensor<'py>,
    v: &Tensor<'py>,
    keywords: &Bound<'py, PyDict>,
    append: Option<&Bound<'py, PyAny>>,
    out: Option<&Tensor<'py>>,
    return_lse: &Bound<'py, PyAny>,
) -> PyResult<(Tensor<'py>, Option<Tensor<'py>>, bool)> {
    let mut tensors = Tensors::taking_fp8(devices, is_direct, "q", q)?;
    tensors.choose_element(|| {
        keywords.get_item("out_dtype")?.map_or(Ok(None), |t| library_type(&t))
    })?;
    let mut options = Options::default();
    options.read(keywords, &mut tensors)?;
    let raw_q = tensors.read_rows("q", q)?;
    let raw_k = tensors.read_rows("k", k)?;
    let raw_v = tensors.read_rows("v", v)?;
    let append = append.map(|append| Append::read(append, &mut tensors)).transpose()?;

    let device = tensors.device();
    let device = device.get();
    let call = Attention::new(&raw_q, &raw_k, &raw_v).kernel(device.forced_kernel.as_deref());
    let mut call = options.apply(call);
    let mut overwritten = Vec::from_iter(out);
    if let Some(append) = &append {
        call = append.apply(call);
        overwritten.extend([k, v]);
    }
    let gpu = tensors.for_stream(device)?;
    let plan = call.plan(&gpu).or_raise()?;

    tensors.clears_results = options.skips_queries();
    let (out, raw_out) = match out {
        Some(out) => (out.clone(), tensors.read_rows("out", out)?),
        None => tensors.allocate_rows(q, dim_of(&raw_v))?,
    };
    let needs_gradient = tensors.needs_gradient();
    if needs_gradient && !overwritten.is_empty() {
        return Err(PyNotImplementedError::new_err("autograd cannot record a direct write"));
    }
    let wants_lse = needs_gradient || return_lse.is_truthy()?;
    let lse = wants_lse.then(|| tensors.allocate(DType::F32, plan.lse_shape()));
    let (lse, raw_lse) = lse.transpose()?.unzip();
    let workspace = tensors.allocate_workspace(plan.workspace_bytes())?;

    // SAFETY: every tensor is on the device, and PyTorch reuses its memory only for later work on
    // the current stream, which this is. Devices are never closed.
    tensors.launch(overwritten, |stream| unsafe {
        plan.launch(&raw_out, raw_lse.as_ref(), workspace, stream)
    })?;
    device.record(q.py(), plan.kernel_name())?;
    Ok((out, lse, needs_gradient))
}
