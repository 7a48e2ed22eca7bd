//! Merging partial results.

use flashcore::{DType, Merge};
use pyo3::prelude::*;

use crate::tensors::{Tensor, Tensors};

/// Fills `out` and `lse`, which are fresh.
#[pyfunction]
pub fn merge<'py>(
    devices: &Bound<'py, PyAny>,
    outs: Vec<Tensor<'py>>,
    lses: Vec<Tensor<'py>>,
    out: &Tensor<'py>,
    lse: &Tensor<'py>,
) -> PyResult<()> {
    let mut tensors = Tensors::new(devices, false, "outs", out)?;
    let mut read = |(out, lse)| -> PyResult<_> {
        Ok((tensors.read_rows("outs", out)?, tensors.read("lses", lse, &[DType::F32])?))
    };
    let parts = outs.iter().zip(&lses).map(&mut read).collect::<PyResult<Vec<_>>>()?;
    let (out, lse) = read((out, lse))?;
    let parts: Vec<_> = parts.iter().map(|(out, lse)| (out, lse)).collect();
    let device = tensors.device();
    let device = &device.get().inner;
    // SAFETY: as for the forward pass.
    tensors.launch(Vec::new(), |stream| unsafe {
        Merge::new(&parts).run_raw(device, &out, Some(&lse), stream)
    })
}
