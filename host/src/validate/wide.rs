//! The options that only the `wide` family takes: `qv` and `key_indices`.

use flashcore_kernels::abi::{Append, KeyLists, PANEL_COLUMNS, Problem, View};

use super::{Argument, Call};
use crate::error::require;
use crate::{DType, Result};

/// The widest head of the `hopper` family, which is the faster wherever it can run.
pub(crate) const NARROW_DIM: u32 = 256;

/// The queries that meet the values, if there are any.
pub(super) fn qv(call: &Call, problem: &Problem) -> Result<View> {
    let Some(qv) = call.optional.qv else { return Ok(View::default()) };
    let mut shape = call.q.shape().to_vec();
    shape.splice(shape.len() - 1.., [problem.dim_v as usize]);
    let qv = Argument::new("qv", qv).shaped("the shape of the output", &shape)?;
    require!(
        problem.dim_qk <= PANEL_COLUMNS,
        Unsupported("qv"),
        "needs `q` and `k` of head dim {PANEL_COLUMNS} at most, and they have {}",
        problem.dim_qk
    );
    Ok(qv.rows(call.q.dtype(), shape.len() == 3)?.view)
}

/// In a latent cache, a new value lands on the start of its key, so the two must agree.
pub(super) fn check_append(Append { problem, k_new, v_new, rotary, .. }: &Append) -> Result<()> {
    if problem.k == problem.v && problem.dim_qk > NARROW_DIM && problem.keys.rows > 0 {
        require!(k_new == v_new, "v_new", "must be the same view of `k_new` as `v` is of `k`");
        require!(
            rotary.dim == 0,
            Unsupported("rotary"),
            "would turn the values too, since `v` is a view of `k`; pass the parts apart, with `qv`"
        );
    }
    Ok(())
}

/// The keys that each query sees, if they are listed.
pub(super) fn key_lists(call: &Call, problem: &Problem) -> Result<KeyLists> {
    let given = &call.optional;
    let Some(indices) = given.key_indices else { return Ok(KeyLists::default()) };
    for (name, is_given) in [
        ("alibi_slopes", given.alibi_slopes.is_some()),
        ("bias", given.bias.is_some()),
        ("mask", given.mask.is_some()),
        ("tree_mask", given.tree_mask.is_some()),
        ("dropout", problem.modifiers.dropout.threshold != 0),
    ] {
        require!(!is_given, Unsupported(name), "cannot be combined with `key_indices`");
    }
    let [queries @ .., _heads, _dim] = call.q.shape() else { unreachable!("`q` is valid") };
    let count = indices.shape().last().copied().unwrap_or(0);
    let meaning = if queries.len() == 1 { "[total_q, count]" } else { "[batch, seq_q, count]" };
    let lists = Argument::new("key_indices", indices).typed(DType::I32)?;
    let lists = lists.shaped(meaning, &[queries, &[count]].concat())?.with_contiguous_rows()?;
    require!(
        count <= KeyLists::MAX_COUNT as usize,
        Unsupported("key_indices"),
        "lists {count} keys for each query; the limit is {}",
        KeyLists::MAX_COUNT
    );
    let [_, batch_stride, row_stride, _] = lists.strides_bytes();
    // Empty lists are never read, but an address of 0 would mean that there are none.
    let address = if indices.is_empty() { problem.q.address } else { indices.address() };
    Ok(KeyLists { address, batch_stride, row_stride, count: count as u32, unused: 0 })
}
