//! What only the `wide` family takes: latent attention, `qv` and `key_indices`.

use flashcore_kernels::abi::{KeyLists, PANEL_COLUMNS, Problem, View};
use flashcore_kernels::variants::Scores;

use super::fp8::require_one_descale;
use super::{Argument, Call, scores_of};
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
    require!(call.q.dtype() != DType::E4m3, Unsupported("qv"), "needs a `q` of f16 or bf16");
    require_one_descale(problem, "`qv`")?;
    Ok(qv.rows(call.q.dtype(), shape.len() == 3)?.view)
}

/// Of the `wide` kernels, only a latent one with plain scores takes an e4m3 cache.
pub(super) fn check_cache(call: &Call, problem: &Problem) -> Result<()> {
    let (has_qv, is_wide) =
        (call.optional.qv.is_some(), problem.dim_qk.max(problem.dim_v) > NARROW_DIM);
    if call.k.dtype() == DType::E4m3 && (has_qv || is_wide || call.optional.key_indices.is_some()) {
        require!(
            has_qv || is_wide && has_values_in_keys(problem),
            Unsupported("k"),
            "is e4m3, which above head dim {NARROW_DIM} or with `key_indices` needs latent attention: \
             `qv`, or keys above that dim whose first columns are `v`, with at most {PANEL_COLUMNS} more"
        );
        require!(
            scores_of(problem) == Scores::Plain,
            Unsupported("k"),
            "is e4m3, with which latent attention takes no score modifier, dropout or unusual scale"
        );
    }
    Ok(())
}

/// Whether each value is the start of its key, and the rest of that fits one panel.
pub(crate) fn has_values_in_keys(problem: &Problem) -> bool {
    let Problem { k, v, dim_qk, dim_v, .. } = problem;
    k == v && (*dim_v..=dim_v + PANEL_COLUMNS).contains(dim_qk)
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
    if indices.is_empty() {
        return Ok(KeyLists { address: problem.q.address, ..KeyLists::default() });
    }
    Ok(KeyLists {
        address: indices.address(),
        batch_stride,
        row_stride,
        count: count as u32,
        unused: 0,
    })
}
