//! The forward pass of a plain call: a dense batch, with no options but a scale and causality.
//!
//! Such a call may compute for less time than Python takes to check shapes and fill in `Options`.
//! Whatever is irregular is declined here, and the general path adapts or refuses it.

use flashcore::{Alignment, Attention, RawTensor};
use pyo3::prelude::*;

use crate::device::Device;
use crate::options::with_heads_last;
use crate::tensors::Tensors;
use crate::{allocate, forward};

/// The arguments, as Python gave them.
pub struct Call<'a, 'py> {
    pub inputs: [&'a Bound<'py, PyAny>; 3],
    pub scale: &'a Bound<'py, PyAny>,
    pub causal: bool,
    /// PyTorch's conventions: heads come before rows, and the causal mask starts at the top left.
    pub like_pytorch: bool,
    pub may_group_heads: bool,
}

/// Returns the output, or `None` if it declines.
pub fn launch<'py>(
    device: &Device,
    stream: usize,
    call: &Call<'_, 'py>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let [first, ..] = call.inputs;
    let Ok(mut tensors) = Tensors::new(device, "q", first) else { return Ok(None) };
    let (Some([q, k, v]), Ok(scale)) =
        (call.regular_inputs(&mut tensors), call.scale.extract::<Option<f32>>())
    else {
        return Ok(None);
    };
    let output = allocate::empty_like(first, tensors.first_view())?;
    let Some(out) = call.rows(&output, &mut tensors) else { return Ok(None) };

    let alignment = if call.like_pytorch { Alignment::TopLeft } else { Alignment::BottomRight };
    let attention =
        Attention::new(&q, &k, &v).scale(scale).causal(call.causal).alignment(alignment);
    forward::run(device, stream, attention, &out, None, tensors)?;
    Ok(Some(output))
}

impl Call<'_, '_> {
    /// Q, K and V, if nothing has to be broadcast or copied and the output has the shape of Q.
    fn regular_inputs(&self, tensors: &mut Tensors) -> Option<[RawTensor; 3]> {
        let [q, k, v] = self.inputs;
        let (q, k, v) = (self.rows(q, tensors)?, self.rows(k, tensors)?, self.rows(v, tensors)?);
        let (&[batch, _, heads, dim], &[kv_batch, _, kv_heads, kv_dim]) = (q.shape(), k.shape())
        else {
            return None;
        };
        let is_regular = (batch, dim) == (kv_batch, kv_dim)
            && (heads == kv_heads || self.may_group_heads)
            && k.shape() == v.shape();
        is_regular.then_some([q, k, v])
    }

    fn rows(&self, tensor: &Bound<PyAny>, tensors: &mut Tensors) -> Option<RawTensor> {
        let rows = tensors.read_rows("a tensor", tensor).ok()?;
        if self.like_pytorch { with_heads_last(rows).ok() } else { Some(rows) }
    }
}
