//! What a backward call has beyond its forward call.

use flashcore_kernels::abi::{self, LooseView, ScoreBuffer, View};

use super::bias_gradient::WantedBias;
use super::{Argument, Call, Request, fp8, not_in_place};
use crate::attention::{Optional, Settings};
use crate::error::require;
use crate::{DType, Error, Gradients, RawTensor, Result};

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
    pub dbias: Option<WantedBias>,
    /// Q, K and V.
    inputs: [RawTensor; 3],
}

pub(crate) fn backward(call: &Call, [out, lse, dout]: [&RawTensor; 3]) -> Result<BackwardRequest> {
    // Every option is named, so that a new one does not compile until this pass takes or refuses it.
    let Optional {
        block_table,
        cache_batch_idx,
        k_new,
        tree_mask,
        qv,
        key_indices,
        dlse,
        bias,
        // These come only with e4m3 keys.
        q_descale: _,
        k_descale: _,
        v_descale: _,
        // These come only with `k_new`.
        v_new: _,
        cu_seqlens_k_new: _,
        rotary_cos: _,
        rotary_sin: _,
        rotary_seqlens: _,
        // The kernels find these in the forward pass's problem.
        alibi_slopes: _,
        sinks: _,
        mask: _,
        block_mask: _,
        cu_seqlens_q: _,
        cu_seqlens_k: _,
        seqused_q: _,
        seqused_k: _,
        left_padding: _,
        dropout_state: _,
    } = call.optional;
    let Settings {
        attention_chunk,
        deterministic,
        bias_gradient,
        // For `fp8::first_use`.
        out_dtype: _,
        quantize: _,
        // As above.
        rotary_layout: _,
        scale: _,
        causal: _,
        alignment: _,
        window_left: _,
        window_right: _,
        softcap: _,
        block_mask_shape: _,
        dropout: _,
        sm_margin: _,
        // These choose kernels, and so change at most the last bits.
        max_seqlen_q: _,
        max_seqlen_k: _,
        splits: _,
        kernel: _,
        backward_kernel: _,
    } = call.settings;
    for (name, is_given) in [
        ("block_table", block_table.is_some()),
        ("cache_batch_idx", cache_batch_idx.is_some()),
        ("k_new", k_new.is_some()),
        ("tree_mask", tree_mask.is_some()),
        ("qv", qv.is_some()),
        ("key_indices", key_indices.is_some()),
        ("attention_chunk", attention_chunk.is_some()),
    ] {
        require!(!is_given, Unsupported(name), "is for inference; it has no backward pass");
    }
    if let Some(argument) = fp8::first_use(call) {
        let reason = "makes this an FP8 call, which has no backward pass".into();
        return Err(Error::Unsupported { argument, reason });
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
        dlse: dlse.map(|dlse| results.lse_view(Argument::new("dlse", dlse))).transpose()?,
        dout: LooseView { rows, element_stride },
        dout_is_aligned: dout.with_aligned_rows().is_ok(),
        kv_heads: call.k.shape()[call.k.shape().len() - 2] as u32,
        deterministic,
        dbias: bias_gradient.then(|| WantedBias::new(bias)).transpose()?,
        inputs: [*call.q, *call.k, *call.v],
        forward,
    })
}

impl BackwardRequest {
    /// Checks the tensors that are to be written.
    pub fn check<T: AsRef<RawTensor>>(
        &self,
        gradients: &Gradients<T>,
    ) -> Result<(abi::Gradients, ScoreBuffer)> {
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
        let dbias = gradients.dbias.as_ref().map(T::as_ref);
        not_in_place("dbias", dbias, read.map(|view| view.address))?;
        let dbias = WantedBias::check(self.dbias.as_ref(), dbias, q.dtype())?;
        let gradients = abi::Gradients {
            dq: view("dq", &gradients.dq, q)?,
            dk: view("dk", &gradients.dk, k)?,
            dv: view("dv", &gradients.dv, v)?,
            dsinks: Argument::vector("dsinks", dsinks, DType::F32, "[heads]", problem.heads)?,
        };
        Ok((gradients, dbias))
    }
}
