//! Which inputs are e4m3, their scales, and the type of the output.

use flashcore_kernels::abi::{Append, Descales, Problem, Quantize, View};
use flashcore_kernels::variants::{Element, Storage};

use super::{Argument, Call, Request, append};
use crate::error::require;
use crate::{DType, RawTensor, Result};

/// The type of the output, and how the attention kernel finds Q, K and V.
pub(super) fn types(call: &Call) -> Result<(Element, Storage)> {
    let (q, wanted) = (call.q.dtype(), call.settings.out_dtype);
    let element = match (q, wanted) {
        (DType::E4m3, None | Some(DType::Bf16)) => Element::Bf16,
        (DType::E4m3, Some(DType::F16)) => Element::F16,
        _ => {
            let (out, is_fp8) = (wanted.unwrap_or(q), q == DType::E4m3);
            require!(!is_fp8, Unsupported("out_dtype"), "is {out}; use f16 or bf16");
            let element = Argument::new("q", call.q).element()?;
            require!(out == q, Unsupported("out_dtype"), "is {out}, but {q} queries give {q}");
            element
        }
    };
    let storage = match (q, call.k.dtype()) {
        (DType::E4m3, _) => Storage::Fp8,
        (_, DType::E4m3) => Storage::Fp8Cache,
        _ => Storage::Half,
    };
    if call.settings.quantize {
        check_quantize(call, storage)?;
        return Ok((element, Storage::Fp8));
    }
    // Rotation leaves the queries in 16 bits.
    let is_rotated = storage == Storage::Fp8 && call.optional.rotary_cos.is_some();
    Ok((element, if is_rotated { Storage::Fp8Cache } else { storage }))
}

fn check_quantize(call: &Call, given: Storage) -> Result<()> {
    require!(
        given == Storage::Half,
        "quantize",
        "is for 16-bit inputs, and these are e4m3 already"
    );
    for (name, tensor) in [
        ("block_table", call.optional.block_table),
        ("cache_batch_idx", call.optional.cache_batch_idx),
        ("append", call.optional.k_new),
    ] {
        require!(
            tensor.is_none(),
            Unsupported("quantize"),
            "cannot be combined with `{name}`; keep the cache itself in e4m3"
        );
    }
    for (name, tensor) in [("q", call.q), ("v", call.v)] {
        let dim = tensor.shape().last().copied().unwrap_or(0);
        require!(
            dim.is_multiple_of(Quantize::VECTOR as usize),
            Unsupported(name),
            "has head dim {dim}; with `quantize` it must be a multiple of {}",
            Quantize::VECTOR
        );
    }
    Ok(())
}

impl Request {
    /// Has the `append` kernel copy e4m3 queries to 16 bits, for a kernel that widens its cache.
    pub fn widen_queries(&mut self) -> Result<()> {
        let problem = self.problem;
        let append = self.append.get_or_insert(Append { problem, ..Append::default() });
        (append.queries, append.fp8.queries) = (append::query_vectors(&problem)?, 1);
        self.storage = Storage::Fp8Cache;
        Ok(())
    }
}

/// The type that K and V must both have.
pub(super) fn cache_dtype(call: &Call) -> DType {
    if call.k.dtype() == DType::E4m3 { DType::E4m3 } else { call.q.dtype() }
}

pub(super) fn descales(call: &Call, batch: u32, kv_heads: u32) -> Result<Descales> {
    let (given, cache) = (&call.optional, call.k.dtype());
    let view = |name, descale| {
        descale_view(name, descale, cache, ("[batch, kv_heads]", &[batch, kv_heads]))
    };
    Ok(Descales {
        q: view("q_descale", given.q_descale)?,
        k: view("k_descale", given.k_descale)?,
        v: view("v_descale", given.v_descale)?,
    })
}

/// Checks scales that go with a cache of type `cache`, and broadcast to `shape`.
pub(crate) fn descale_view(
    name: &'static str,
    descale: Option<&RawTensor>,
    cache: DType,
    (meaning, shape): (&str, &[u32]),
) -> Result<View> {
    let Some(descale) = descale else { return Ok(View::default()) };
    require!(cache == DType::E4m3, Unsupported(name), "is for e4m3, and the keys are {cache}");
    let (argument, own) = (Argument::new(name, descale).typed(DType::F32)?, descale.shape());
    let fits = |(&own, &needed): (&usize, &u32)| own == 1 || own == needed as usize;
    require!(
        own.len() <= shape.len() && own.iter().rev().zip(shape.iter().rev()).all(fits),
        name,
        "has shape {own:?}, which does not broadcast to {meaning} = {shape:?}"
    );
    let [.., batch_stride, head_stride] = argument.strides_bytes();
    Ok(View { address: descale.address(), batch_stride, row_stride: 0, head_stride })
}

pub(super) fn require_one_descale(Problem { descales, .. }: &Problem, usage: &str) -> Result<()> {
    require!(
        descales.k == descales.v,
        Unsupported("v_descale"),
        "must be the same tensor as `k_descale` for {usage}"
    );
    Ok(())
}

/// The first argument that makes a call an FP8 one.
pub(super) fn first_use(call: &Call) -> Option<&'static str> {
    let stored = call.tensors().find(|(_, tensor)| tensor.dtype() == DType::E4m3);
    stored.map(|(name, _)| name).or(call.settings.quantize.then_some("quantize"))
}
