//! Softcap, ALiBi, biases, masks and dropout.

use flashcore_kernels::abi::{
    BiasType, Dropout, MAX_ROWS, Modifiers, Problem, ScoreView, TreeMask, View,
};
use flashcore_kernels::variants::Scores;

use super::argument::padded;
use super::block_mask::MaskLayout;
use super::{Argument, Call};
use crate::error::require;
use crate::{DType, RawTensor, Result};

/// The kernels' reciprocal of a much larger one is 0.
const MAX_SOFTCAP: f32 = 1e37;

/// Fills in the problem's modifiers, and cuts its sequences to what a mask or bias covers.
pub(super) fn apply(call: &Call, problem: &mut Problem, element: DType) -> Result<()> {
    if let Some(softcap) = call.settings.softcap {
        let is_usable = softcap.is_normal() && softcap > 0.0;
        require!(is_usable, "softcap", "is {softcap:?}; it must be positive and finite");
        require!(
            softcap <= MAX_SOFTCAP,
            "softcap",
            "is {softcap:?}; it must be at most {MAX_SOFTCAP:?}, or be left out"
        );
        problem.modifiers.softcap = softcap;
    }
    if let Some(slopes) = call.optional.alibi_slopes {
        problem.modifiers.slopes = slope_view(slopes, problem)?;
    }
    if let Some(bias) = call.optional.bias {
        let bias = Argument::new("bias", bias);
        problem.modifiers.bias_type = bias_type(bias, element)?;
        problem.modifiers.bias = score_view(bias, call, problem)?;
    }
    if let Some(mask) = call.optional.mask {
        let mask = Argument::new("mask", mask).typed(DType::Bool)?;
        problem.modifiers.mask = score_view(mask, call, problem)?;
    }
    if let Some(storage) = call.optional.block_mask {
        let shape = call.settings.block_mask_shape;
        require_own_rows(shape, call, problem)?;
        cover("block_mask", &shape, false, call, problem)?;
        problem.block_mask = MaskLayout::new("block_mask", shape)?.of_storage(storage)?;
    }
    if let Some(mask) = call.optional.tree_mask {
        problem.modifiers.tree = tree_mask(mask, problem.batch)?;
    }
    problem.modifiers.dropout = dropout(call)?;
    Ok(())
}

/// The narrowest kind of scores that can run a problem.
pub(crate) fn scores_of(problem: &Problem) -> Scores {
    let (Modifiers { softcap, slopes, bias, bias_type, dropout, .. }, none) =
        (problem.modifiers, Modifiers::default());
    let alone = [
        (Scores::Plain, none),
        (Scores::Softcap, Modifiers { softcap, ..none }),
        (Scores::Alibi, Modifiers { slopes, ..none }),
        (Scores::Bias, Modifiers { bias, bias_type, ..none }),
        (Scores::Dropout, Modifiers { dropout, ..none }),
    ];
    let found = alone.iter().find(|(_, modifiers)| *modifiers == problem.modifiers);
    // A softcap's kernels leave it to the softmax, as plain ones do the scale.
    let is_ordinary = |factor| Scores::PLAIN_SCALES.contains(&factor);
    let found =
        found.filter(|_| is_ordinary(problem.scale) && (softcap == 0.0 || is_ordinary(softcap)));
    found.map_or(Scores::General, |&(scores, _)| scores)
}

/// The type of a bias or its gradient, where Q has this `element`.
pub(super) fn bias_type(argument: Argument, element: DType) -> Result<BiasType> {
    let dtype = argument.tensor.dtype();
    let is_f32 = dtype == DType::F32;
    require!(
        is_f32 || dtype == element,
        argument.name,
        "is {dtype}; convert it to f32 or {element}"
    );
    argument.typed(dtype)?;
    Ok(if is_f32 { BiasType::F32 } else { BiasType::Element })
}

fn dropout(call: &Call) -> Result<Dropout> {
    let crate::attention::Dropout { probability, seed, offset } = call.settings.dropout;
    require!(
        (0.0..1.0).contains(&probability),
        "dropout",
        "is {probability}; it must be at least 0 and below 1"
    );
    let state = call.optional.dropout_state;
    let state = Argument::vector("dropout_state", state, DType::I64, "[seed, offset]", 2)?;
    let threshold = (f64::from(probability) * 2f64.powi(32)) as u32;
    let dropout =
        Dropout { seed, offset, state, threshold, keep_scale: (1.0 - probability).recip() };
    Ok(if threshold == 0 { Dropout::default() } else { dropout })
}

fn tree_mask(mask: &RawTensor, batch: u32) -> Result<TreeMask> {
    let argument = Argument::new("tree_mask", mask).typed(DType::Bool)?;
    let shape = mask.shape();
    let size = shape.last().copied().unwrap_or(0);
    require!(
        shape == [size, size] || shape == [batch as usize, size, size],
        "tree_mask",
        "has shape {shape:?}; it must be [n, n] or [batch, n, n] = [{batch}, n, n]"
    );
    let [_, batch_stride, row_stride, key_stride] = argument.strides_bytes();
    let size = size.min(MAX_ROWS as usize) as u32;
    Ok(TreeMask { address: mask.address(), batch_stride, row_stride, key_stride, size, unused: 0 })
}

fn slope_view(slopes: &RawTensor, problem: &Problem) -> Result<View> {
    let argument = Argument::new("alibi_slopes", slopes).typed(DType::F32)?;
    let (batch, heads) = (problem.batch as usize, problem.heads as usize);
    let shape = slopes.shape();
    require!(
        shape == [heads] || shape == [batch, heads],
        "alibi_slopes",
        "has shape {shape:?}; it must be [heads] = [{heads}] or [batch, heads] = [{batch}, {heads}]"
    );
    let [.., batch_stride, head_stride] = argument.strides_bytes();
    Ok(View { address: slopes.address(), batch_stride, row_stride: 0, head_stride })
}

fn score_view(argument: Argument, call: &Call, problem: &mut Problem) -> Result<ScoreView> {
    cover(argument.name, argument.tensor.shape(), true, call, problem)?;
    Ok(argument.by_scores())
}

/// A block mask repeats no query or key, so `cover` would cut packed sequences to one that is
/// meant to, or that was made for shorter ones. Their mean length shows that.
fn require_own_rows([.., queries, keys]: [usize; 4], call: &Call, problem: &Problem) -> Result<()> {
    let (given, settings) = (&call.optional, &call.settings);
    for (what, size, sequences, starts, longest, hint) in [
        ("queries", queries, &problem.queries, given.cu_seqlens_q, settings.max_seqlen_q, "q"),
        ("keys", keys, &problem.keys, given.cu_seqlens_k, settings.max_seqlen_k, "k"),
    ] {
        let (rows, batch) = (sequences.rows, problem.batch);
        require!(
            starts.is_none()
                || longest.is_some()
                || batch == 0
                || size >= rows.div_ceil(batch) as usize,
            "block_mask",
            "covers {size} of each sequence's {what}, but {rows} are packed into {batch} sequences; \
             make it as long as the longest, and give `max_seqlen_{hint}` if some rows are unused"
        );
    }
    Ok(())
}

/// Checks that a `shape` covers the scores, and cuts the sequences to it. Its batch and heads
/// broadcast, and with `repeats_rows` so do its queries and keys.
fn cover(
    name: &'static str,
    shape: &[usize],
    repeats_rows: bool,
    call: &Call,
    problem: &mut Problem,
) -> Result<()> {
    let sizes = padded(shape);
    let broadcasts = |axis: usize| sizes[axis] == 1 && (axis < 2 || repeats_rows);
    let (given, settings) = (&call.optional, &call.settings);
    let is_ragged_k = given.cu_seqlens_k.is_some() || given.block_table.is_some();
    let seq_q =
        Extent::new(given.cu_seqlens_q.is_some(), problem.queries.rows, settings.max_seqlen_q);
    let seq_k = Extent::new(is_ragged_k, problem.keys.rows, settings.max_seqlen_k);
    let needed = [Extent::Exactly(problem.batch), Extent::Exactly(problem.heads), seq_q, seq_k];
    let advice = if repeats_rows { "" } else { "; only its batch and heads may be 1" };
    require!(
        (0..4).all(|axis| broadcasts(axis) || needed[axis].admits(sizes[axis])),
        name,
        "has shape {shape:?}, which does not broadcast to [batch, heads, seq_q, seq_k] = [{}]{advice}",
        needed.map(|extent| extent.to_string()).join(", ")
    );

    for (sequences, axis) in [(&mut problem.queries, 2), (&mut problem.keys, 3)] {
        if !broadcasts(axis) {
            sequences.longest = sizes[axis].min(sequences.longest as usize) as u32;
        }
    }
    Ok(())
}

/// The size that one dimension of a mask or bias must have, unless it is broadcast.
#[derive(Clone, Copy)]
enum Extent {
    Exactly(u32),
    /// The tensor's shape does not tell how long the sequences are.
    AtLeast(usize),
}

impl Extent {
    fn new(is_ragged: bool, rows: u32, longest: Option<usize>) -> Self {
        if is_ragged {
            Self::AtLeast(longest.unwrap_or(1).min(rows as usize))
        } else {
            Self::Exactly(rows)
        }
    }

    fn admits(self, size: usize) -> bool {
        match self {
            Self::Exactly(needed) => size == needed as usize,
            Self::AtLeast(needed) => size >= needed,
        }
    }
}

impl std::fmt::Display for Extent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Exactly(size) => write!(f, "{size}"),
            Self::AtLeast(size) => write!(f, "{size} or more"),
        }
    }
}
