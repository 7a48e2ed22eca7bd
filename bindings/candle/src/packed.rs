//! Sequences packed end to end.

use candle_core::{Result, Tensor, bail};

use crate::operation::Operation;

/// [`flash_attn`](crate::flash_attn) over `(total, heads, dim)` tensors.
///
/// `seqlens_q` and `seqlens_k` hold `batch + 1` of `u32`: where each sequence starts, and where the
/// last one ends. `max_seqlen_q` and `max_seqlen_k` guide the choice of kernel.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_windowed(
        q,
        k,
        v,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        causal.then_some(0),
    )
}

/// [`flash_attn_varlen`] with the window of [`flash_attn_windowed`](crate::flash_attn_windowed).
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        None,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_varlen`] with the slopes of [`flash_attn_alibi`](crate::flash_attn_alibi).
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed(
        q,
        k,
        v,
        alibi_slopes,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        causal.then_some(0),
    )
}

/// [`flash_attn_varlen`] with slopes and a window.
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_varlen`] with slopes, a window and, unless it is 0, a softcap.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    Operation::new(softmax_scale, window_size_left, window_size_right)
        .longest(max_seqlen_q, max_seqlen_k)
        .with("seqlens_q", Some(seqlens_q))
        .with("seqlens_k", Some(seqlens_k))
        .with("alibi_slopes", alibi_slopes)
        .softcap(softcap)
        .apply(q, k, v)
}

/// [`flash_attn_varlen_windowed`] over `k` and `v` of `(pages, page_block_size, kv_heads, dim)`.
///
/// `block_table` lists each sequence's pages, and only the differences of `seqlens_k` count.
/// `mm_prefix_ranges` must be `None`. There is no backward pass.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    if mm_prefix_ranges.is_some() {
        bail!("FlashCore does not support `mm_prefix_ranges`; pass None");
    }
    if k.rank() != 4 || k.dims()[1] != page_block_size {
        bail!(
            "`k` is {:?}, not (pages, `page_block_size` = {page_block_size}, heads, dim)",
            k.dims()
        );
    }
    let &[bounds @ (2..)] = seqlens_k.dims() else {
        bail!("`seqlens_k` is {:?}, not (batch + 1)", seqlens_k.dims());
    };
    let used = (seqlens_k.narrow(0, 1, bounds - 1)? - seqlens_k.narrow(0, 0, bounds - 1)?)?;
    Operation::new(softmax_scale, window_size_left, window_size_right)
        .longest(max_seqlen_q, max_seqlen_k)
        .with("seqlens_q", Some(seqlens_q))
        .with("seqused_k", Some(&used))
        .with("block_table", Some(block_table))
        .softcap(softcap.unwrap_or(0.0))
        .apply(q, k, v)
}
