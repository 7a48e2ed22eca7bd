//! What a backward call has beyond its forward call.

use flashcore_kernels::abi::{self, LooseView, View};

use super::{Argument, Call, Request, not_in_place};
use crate::error::require;
use crate::{DType, Gradients, RawTensor, Result};

/// A valid backward call.
#[derive(Clone, Debug)]
pub(crate) struct BackwardRequest {
    pub forward: Request,
    pub out: View,
    pub lse: View,
    pub dlse: Option<View>,
    pub dout: LooseView,
    /// Whether `dout` is aligned as Q is. If not, it is copied first.
    pub dout_is_aligned: bool,
    pub kv_heads: u32,
    pub deterministic: bool,
    /// Q, K and V.
    inputs: [RawTensor; 3],
}

pub(crate) fn backward(call: &Call, [out, lse, dout]: [&RawTensor; 3]) -> Result<BackwardRequest> {
    let given = &call.optional;
    for (name, tensor) in [
        ("block_table", given.block_table),
        ("cache_batch_idx", given.cache_batch_idx),
        ("k_new", given.k_new),
    ] {
        require!(tensor.is_none(), Unsupported(name), "is for inference; it has no backward pass");
    }
    let forward = super::forward(call)?;
    let results = &forward.results;
    let dout = Argument::new("dout", dout).typed(call.q.dtype())?;
    let [batch_stride, row_stride, head_stride, element_stride] =
        dout.shaped("the shape of `out`", &results.out_shape)?.strides_bytes();
    let rows = View { address: dout.tensor.address(), batch_stride, row_stride, head_stride };
    Ok(BackwardRequest {
        out: results.out_view(Argument::new("out", out))?,
        lse: results.lse_view(Argument::new("lse", lse))?,
        dlse: given.dlse.map(|dlse| results.lse_view(Argument::new("dlse", dlse))).transpose()?,
        dout: LooseView { rows, element_stride },
        dout_is_aligned: dout.with_aligned_rows().is_ok(),
        kv_heads: call.k.shape()[call.k.shape().len() - 2] as u32,
        deterministic: call.settings.deterministic,
        inputs: [*call.q, *call.k, *call.v],
        forward,
    })
}

impl BackwardRequest {
    /// Checks the tensors that are to be written.
    pub fn check<T: AsRef<RawTensor>>(&self, gradients: &Gradients<T>) -> Result<abi::Gradients> {
        let problem = &self.forward.problem;
        let read = [problem.q, problem.k, problem.v, self.out, self.dout.rows];
        let view = |name, gradient: &T, input: &RawTensor| {
            let gradient = Argument::new(name, gradient.as_ref()).writable()?;
            not_in_place(name, Some(gradient.tensor), read.map(|view| view.address))?;
            let shaped = gradient.shaped("the shape of its input", input.shape())?;
            shaped.rows(input.dtype(), input.shape().len() == 3).map(|rows| rows.view)
        };
        let dsinks = gradients.dsinks.as_ref().map(T::as_ref);
        require!(
            dsinks.is_none() || problem.sinks != 0 || problem.heads == 0,
            "dsinks",
            "is given, but there are no `sinks`"
        );
        let written = || gradients.tensors().map(|(name, gradient)| (name, gradient.as_ref()));
        for (nth, (name, gradient)) in written().enumerate() {
            let is_same = |(_, other): (_, &RawTensor)| {
                !other.is_empty() && other.address() == gradient.address()
            };
            require!(
                gradient.is_empty() || !written().take(nth).any(is_same),
                name,
                "starts where another gradient does; give it memory of its own"
            );
        }
        let [q, k, v] = &self.inputs;
        Ok(abi::Gradients {
            dq: view("dq", &gradients.dq, q)?,
            dk: view("dk", &gradients.dk, k)?,
            dv: view("dv", &gradients.dv, v)?,
            dsinks: Argument::vector("dsinks", dsinks, DType::F32, "[heads]", problem.heads)?,
        })
    }
}
