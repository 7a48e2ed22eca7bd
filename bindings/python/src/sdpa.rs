//! The one check that PyTorch's signature adds to every call.

use flashcore::DType;
use pyo3::prelude::*;

use crate::tensors::Tensor;
use crate::torch;
use crate::view::View;

/// Whether all three are plain `[batch, heads, seq, dim]` tensors with nothing to broadcast. Asking
/// for their shapes in Python would cost a tenth of a small call.
#[pyfunction]
#[pyo3(signature = (query, key, value, enable_gqa, /))]
pub fn needs_no_broadcast(
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
    enable_gqa: &Bound<PyAny>,
) -> PyResult<bool> {
    let batch_and_heads = |tensor| {
        torch::TENSOR.is_class_of(tensor).ok()?.then_some(())?;
        let view = View::of("an input", tensor).ok()?;
        (view.rank == 4 && view.dtype != Some(DType::E4m3))
            .then_some([view.shape[0], view.shape[1]])
    };
    let [Some(q), Some(k), Some(v)] = [query, key, value].map(batch_and_heads) else {
        return Ok(false);
    };
    Ok(k == v && q[0] == k[0] && (q[1] == k[1] || enable_gqa.is_truthy()?))
}
