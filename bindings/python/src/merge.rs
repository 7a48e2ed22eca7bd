//! Merging partial results.

use std::ffi::c_void;

use flashcore::{DType, Merge};
use pyo3::prelude::*;

use crate::device::Device;
use crate::errors::OrRaise;
use crate::tensors::Tensors;

pub fn launch<'py>(
    device: &Device,
    stream: usize,
    outs: &[Bound<'py, PyAny>],
    lses: &[Bound<'py, PyAny>],
    out: &Bound<'py, PyAny>,
    lse: &Bound<'py, PyAny>,
) -> PyResult<()> {
    let py = out.py();
    let mut tensors = Tensors::new(device, "outs", out)?;
    let mut read = |(out, lse)| -> PyResult<_> {
        Ok((tensors.read_rows("outs", out)?, tensors.read("lses", lse, &[DType::F32])?))
    };
    let parts = outs.iter().zip(lses).map(&mut read).collect::<PyResult<Vec<_>>>()?;
    let (out, lse) = read((out, lse))?;
    let parts: Vec<_> = parts.iter().map(|(out, lse)| (out, lse)).collect();
    let merge = Merge::new(&parts);
    // SAFETY: as for the forward pass.
    py.detach(|| unsafe { merge.run_raw(&device.inner, &out, Some(&lse), stream as *mut c_void) })
        .or_raise()?;
    tensors.finish()
}
