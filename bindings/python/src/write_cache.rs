//! Writing keys and values to numbered slots of a paged cache.

use flashcore::{CacheWrite, DType};
use pyo3::exceptions::PyNotImplementedError;
use pyo3::prelude::*;

use crate::tensors::{Tensor, Tensors};
use crate::view::View;

/// A refusal comes before any launch.
#[pyfunction]
#[pyo3(signature = (devices, is_direct, k, v, k_cache, v_cache, slots, descales, /))]
#[expect(clippy::too_many_arguments, reason = "positional arguments are the cheapest to pass")]
pub fn write_cache<'py>(
    devices: &Bound<'py, PyAny>,
    is_direct: bool,
    k: &Tensor<'py>,
    v: &Tensor<'py>,
    k_cache: &Tensor<'py>,
    v_cache: &Tensor<'py>,
    slots: &Tensor<'py>,
    descales: (Option<Tensor<'py>>, Option<Tensor<'py>>),
) -> PyResult<()> {
    let mut tensors = Tensors::taking_fp8(devices, is_direct, "k_cache", k_cache)?;
    tensors.choose_element(|| Ok(View::of("k", k)?.dtype))?;
    let raw_k_cache = tensors.read_rows("k_cache", k_cache)?;
    let raw_v_cache = tensors.read_rows("v_cache", v_cache)?;
    let (k, v) = (tensors.read_rows("k", k)?, tensors.read_rows("v", v)?);
    let slots = tensors.read("slots", slots, &[DType::I32, DType::I64])?;
    let mut read = |name, descale: &Option<Tensor>| {
        descale.as_ref().map(|descale| tensors.read(name, descale, &[DType::F32])).transpose()
    };
    let (k_descale, v_descale) = (read("k_descale", &descales.0)?, read("v_descale", &descales.1)?);
    if tensors.needs_gradient() {
        return Err(PyNotImplementedError::new_err("autograd cannot record a direct write"));
    }
    let device = tensors.device();
    let device = &device.get().inner;
    // SAFETY: as for the forward pass.
    tensors.launch(vec![k_cache, v_cache], |stream| unsafe {
        CacheWrite::new(&k, &v, &raw_k_cache, &raw_v_cache, &slots)
            .descales(&k_descale, &v_descale)
            .run_raw(device, stream)
    })
}
