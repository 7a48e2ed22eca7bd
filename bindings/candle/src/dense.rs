//! Batches of sequences of one length.

use candle_core::{Result, Tensor};

use crate::operation::Operation;

/// Attention over `(batch, seq, heads, dim)` tensors of `f16` or `bf16`.
///
/// `k` and `v` may have fewer heads than `q`, if their number divides its. Each `q·k` is multiplied
/// by `softmax_scale`. Query `i` has position `i + seq_k - seq_q`, and with `causal` sees the keys
/// up to there.
pub fn flash_attn(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`], with each query seeing at most this many keys before and after its position.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    Operation::new(softmax_scale, window_size_left, window_size_right).apply(q, k, v)
}

/// [`flash_attn`], with each score lowered by its head's `f32` slope times the key's distance.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn_alibi`] with the window of [`flash_attn_windowed`].
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    Operation::new(softmax_scale, window_size_left, window_size_right)
        .with("alibi_slopes", Some(alibi_slopes))
        .apply(q, k, v)
}

/// [`flash_attn_alibi_windowed`], with each score first made `softcap * tanh(score / softcap)`,
/// unless `softcap` is 0.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    Operation::new(softmax_scale, window_size_left, window_size_right)
        .with("alibi_slopes", alibi_slopes)
        .softcap(softcap)
        .apply(q, k, v)
}
