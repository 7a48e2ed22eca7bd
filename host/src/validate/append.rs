//! New keys and values for a cache, and their rotary embedding.

use flashcore_kernels::abi::{
    Append, Descales, Narrow, Problem, Rotary, Sequences, Sweep, View, Window,
};

use super::fp8::require_one_descale;
use super::sequences::whole;
use super::{Argument, Call, NARROW_DIM, Rows, sweep};
use crate::error::require;
use crate::{DType, Result, RotaryLayout};

/// A rotary dim is a multiple of this, so that each half is made of whole 16-byte vectors.
const ROTARY_DIM_UNIT: u32 = 16;

/// Describes the append, but for where rotated queries go, and counts its rows in the problem.
/// `element` is the output's type.
pub(super) fn check(
    call: &Call,
    problem: &mut Problem,
    k: &Rows,
    element: DType,
) -> Result<Option<Append>> {
    let given = &call.optional;
    require!(
        given.rotary_seqlens.is_none() || given.rotary_cos.is_some(),
        "rotary_seqlens",
        "gives positions to rotate by; call `rotary` too"
    );
    let (Some(k_new), Some(v_new)) = (given.k_new, given.v_new) else {
        for (name, tensor) in
            [("rotary", given.rotary_cos), ("cu_seqlens_k_new", given.cu_seqlens_k_new)]
        {
            require!(tensor.is_none(), name, "applies to new keys; call `append` too");
        }
        return Ok(None);
    };
    require!(given.seqused_k.is_some(), "seqused_k", "is needed to say where new keys go");
    require!(
        given.cu_seqlens_k.is_none(),
        Unsupported("append"),
        "cannot be combined with `cu_seqlens_k`"
    );
    Argument::new("k", call.k).writable()?;
    Argument::new("v", call.v).writable()?;

    let (batch, is_packed) = (problem.batch, given.cu_seqlens_k_new.is_some());
    let starts = Argument::vector(
        "cu_seqlens_k_new",
        given.cu_seqlens_k_new,
        DType::I32,
        "[batch + 1]",
        batch + 1,
    )?;
    let (k_new, v_new) = (Argument::new("k_new", k_new), Argument::new("v_new", v_new));
    let (meaning, entries, rows) = if is_packed {
        (PACKED_SHAPE, batch.min(1), k_new.sizes::<3>(PACKED_SHAPE)?[0])
    } else {
        (DENSE_SHAPE, batch, k_new.sizes::<4>(DENSE_SHAPE)?[1])
    };
    let fp8 = narrow_tensors(call.k.dtype(), k_new.tensor.dtype());
    let new_type = if fp8.new_rows == 0 { element } else { DType::E4m3 };
    let view = |new: Argument, dim| -> Result<_> {
        let shape = [batch, rows, k.heads, dim].map(|size| size as usize);
        let new = new.shaped(meaning, &shape[usize::from(is_packed)..])?;
        Ok(new.rows(new_type, is_packed)?.view)
    };
    let (k_new, v_new) = (view(k_new, problem.dim_qk)?, view(v_new, problem.dim_v)?);
    (problem.keys.appended, problem.keys.appended_starts) = (rows, starts);
    let rotary = rotary(call, problem, element)?;
    let descales = if fp8.new_rows == 0 { problem.descales } else { Descales::default() };
    let new_vectors = |name, dim| sweep(name, [entries, rows, k.heads, dim / Append::VECTOR]);
    Ok(Some(Append {
        problem: Problem { descales, ..*problem },
        k_new,
        v_new,
        new_rows: Sequences { starts, ..whole(entries, rows) },
        slots: Default::default(),
        q_rotated: Default::default(),
        rotary,
        keys: new_vectors("k_new", problem.dim_qk)?,
        values: new_vectors("v_new", problem.dim_v)?,
        queries: if rotary.dim == 0 { Sweep::default() } else { query_vectors(problem)? },
        fp8: Narrow { queries: (call.q.dtype() == DType::E4m3).into(), ..fp8 },
    }))
}

/// Where a cache's values are columns of its keys, two threads write each of those, and must agree.
/// `values` names the new values.
pub(crate) fn check_shared_columns(append: &Append, values: &'static str) -> Result<()> {
    let &Append { ref problem, k_new, v_new, rotary, fp8, keys, .. } = append;
    let first_column = |k: View, v: View, is_fp8: u32| {
        let are_in_step = View { address: k.address, ..v } == k;
        are_in_step.then(|| v.address.wrapping_sub(k.address) as i64 / (2 - i64::from(is_fp8)))
    };
    let overlaps =
        |first: &i64| (1 - i64::from(problem.dim_v)..problem.dim_qk.into()).contains(first);
    let shared = first_column(problem.k, problem.v, fp8.cache).filter(overlaps);
    let Some(first) = shared.filter(|_| keys.count > 0) else { return Ok(()) };
    // Narrower caches have always taken the same numbers from two tensors.
    require!(
        problem.dim_qk <= NARROW_DIM || first_column(k_new, v_new, fp8.new_rows) == Some(first),
        values,
        "must be the same view of the new keys as the cache's values are of its keys"
    );
    require!(
        rotary.dim == 0 || first >= rotary.dim.into(),
        Unsupported("rotary"),
        "would turn the values too, since `v` is a view of `k`; pass the parts apart, with `qv`"
    );
    require_one_descale(problem, "a write to values that are a view of the keys")
}

/// Which tensors of a write are e4m3, given the types of the cache and of the new keys.
pub(crate) fn narrow_tensors(cache: DType, new: DType) -> Narrow {
    let cache = cache == DType::E4m3;
    Narrow {
        cache: cache.into(),
        new_rows: (cache && new == DType::E4m3).into(),
        ..Narrow::default()
    }
}

pub(super) fn query_vectors(problem: &Problem) -> Result<Sweep> {
    let rows = if problem.batch == 0 { 0 } else { problem.queries.rows };
    sweep("q", [problem.queries.entries, rows, problem.heads, problem.dim_qk / Append::VECTOR])
}

const DENSE_SHAPE: &str = "[batch, seq_new, kv_heads, dim]";
const PACKED_SHAPE: &str = "[total_new, kv_heads, dim], given cu_seqlens_k_new";

fn rotary(call: &Call, problem: &Problem, element: DType) -> Result<Rotary> {
    const SHAPE: &str = "[positions, rotary_dim / 2]";
    let (Some(cos), Some(sin)) = (call.optional.rotary_cos, call.optional.rotary_sin) else {
        return Ok(Rotary::default());
    };
    let cos = Argument::new("rotary_cos", cos).typed(element)?;
    let [positions, half_dim] = cos.sizes(SHAPE)?;
    let sin = Argument::new("rotary_sin", sin).typed(element)?;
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
    let own_positions = call.optional.rotary_seqlens;
    let own_positions =
        Argument::vector("rotary_seqlens", own_positions, DType::I32, "[batch]", problem.batch)?;
    Ok(Rotary {
        first_positions: if own_positions == 0 { problem.keys.used } else { own_positions },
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
