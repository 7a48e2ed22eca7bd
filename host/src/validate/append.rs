//! New keys and values for a cache, and their rotary embedding.

use flashcore_kernels::abi::{Append, Problem, Rotary, Window};

use super::{Argument, Call, Rows, sweep};
use crate::error::require;
use crate::{Result, RotaryLayout};

/// A rotary dim is a multiple of this, so that each half is made of whole 16-byte vectors.
const ROTARY_DIM_UNIT: u32 = 16;

/// Describes the append, but for where rotated queries go, and counts its rows in the problem.
pub(super) fn check(call: &Call, problem: &mut Problem, k: &Rows) -> Result<Option<Append>> {
    let given = &call.optional;
    let (Some(k_new), Some(v_new)) = (given.k_new, given.v_new) else {
        require!(given.rotary_cos.is_none(), "rotary", "applies to new keys; call `append` too");
        return Ok(None);
    };
    require!(given.seqused_k.is_some(), "seqused_k", "is needed to say where new keys go");
    require!(
        given.cu_seqlens_q.is_none() && given.cu_seqlens_k.is_none(),
        Unsupported("append"),
        "cannot be combined with `cu_seqlens_q` or `cu_seqlens_k`"
    );
    Argument::new("k", call.k).writable()?;
    Argument::new("v", call.v).writable()?;

    let [_, new_rows, ..] = Argument::new("k_new", k_new).sizes::<4>(NEW_SHAPE)?;
    let new_view = |name, tensor, dim| -> Result<_> {
        let shape = [problem.batch, new_rows, k.heads, dim].map(|size| size as usize);
        Ok(Argument::new(name, tensor).shaped(NEW_SHAPE, &shape)?.rows(call.q.dtype(), false)?.view)
    };
    let k_new = new_view("k_new", k_new, problem.dim_qk)?;
    let v_new = new_view("v_new", v_new, problem.dim_v)?;
    problem.keys.appended = new_rows;
    let rotary = rotary(call, problem)?;
    let rotated_rows = if rotary.dim == 0 { 0 } else { problem.queries.rows };
    let vectors =
        |name, rows, heads, dim| sweep(name, [problem.batch, rows, heads, dim / Append::VECTOR]);
    Ok(Some(Append {
        problem: *problem,
        k_new,
        v_new,
        q_rotated: Default::default(),
        rotary,
        keys: vectors("k_new", new_rows, k.heads, problem.dim_qk)?,
        values: vectors("v_new", new_rows, k.heads, problem.dim_v)?,
        queries: vectors("q", rotated_rows, problem.heads, problem.dim_qk)?,
    }))
}

const NEW_SHAPE: &str = "[batch, seq_new, kv_heads, dim]";

fn rotary(call: &Call, problem: &Problem) -> Result<Rotary> {
    const SHAPE: &str = "[positions, rotary_dim / 2]";
    let (Some(cos), Some(sin)) = (call.optional.rotary_cos, call.optional.rotary_sin) else {
        return Ok(Rotary::default());
    };
    let cos = Argument::new("rotary_cos", cos).typed(call.q.dtype())?;
    let [positions, half_dim] = cos.sizes(SHAPE)?;
    let sin = Argument::new("rotary_sin", sin).typed(call.q.dtype())?;
    sin.shaped(SHAPE, cos.tensor.shape())?;
    let (dim, head_dim, cache_rows) = (2 * half_dim, problem.dim_qk, problem.keys.rows);
    require!(
        (1..=head_dim).contains(&dim) && dim.is_multiple_of(ROTARY_DIM_UNIT),
        cos.name,
        "gives a rotary dim of {dim}; it must be a multiple of {ROTARY_DIM_UNIT} up to {head_dim}"
    );
    require!(
        positions >= cache_rows.max(1),
        cos.name,
        "has {positions} positions; it must cover the cache's {cache_rows} rows"
    );
    let [.., cos_stride, _] = cos.with_aligned_rows()?.strides_bytes();
    let [.., sin_stride, _] = sin.with_aligned_rows()?.strides_bytes();
    let Window { left, right, .. } = problem.window;
    Ok(Rotary {
        cos: cos.tensor.address(),
        cos_stride,
        sin: sin.tensor.address(),
        sin_stride,
        positions,
        dim,
        interleaved: (call.settings.rotary_layout == Some(RotaryLayout::Interleaved)).into(),
        query_step: (left.min(right) < Window::UNBOUNDED).into(),
    })
}
