//! New rows for a cache, and their rotary embedding.

use flashcore::{RawTensor, RotaryLayout};
use pyo3::prelude::*;

use crate::options::Call;
use crate::tensors::{Tensor, Tensors};

/// Python's `Append`.
pub struct Append {
    k_new: RawTensor,
    v_new: RawTensor,
    rotary: Option<(RawTensor, RawTensor, RotaryLayout)>,
}

impl Append {
    pub fn read(record: &Bound<PyAny>, tensors: &mut Tensors) -> PyResult<Self> {
        let (k_new, v_new, cos, sin, is_interleaved): (Tensor, Tensor, Tensor, Tensor, bool) =
            record.extract()?;
        let element = [tensors.element()];
        let layout = if is_interleaved { RotaryLayout::Interleaved } else { RotaryLayout::Halves };
        let rotary = if cos.is_none() && sin.is_none() {
            None
        } else {
            let cos = tensors.read("rotary_cos", &cos, &element)?;
            Some((cos, tensors.read("rotary_sin", &sin, &element)?, layout))
        };
        Ok(Self {
            k_new: tensors.read_rows("the new k", &k_new)?,
            v_new: tensors.read_rows("the new v", &v_new)?,
            rotary,
        })
    }

    pub fn apply<'a>(&'a self, call: Call<'a>) -> Call<'a> {
        let call = call.append(&self.k_new, &self.v_new);
        match &self.rotary {
            Some((cos, sin, layout)) => call.rotary(cos, sin, *layout),
            None => call,
        }
    }
}
