"""FlashAttention-3's module, computed by `flashcore.fa3`."""

from typing import Any

from torch import Tensor

from flashcore import attention_backward
from flashcore._routing import require_buffer
from flashcore.fa3 import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for (batch, seq, 3, heads, dim), or for GQA's
    (batch, seq, num_heads_q + 2 * kv_heads, dim)."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        q, k, v = qkv.tensor_split([num_heads_q, (qkv.shape[2] + num_heads_q) // 2], 2)
    else:
        raise ValueError(
            "qkv must be (batch, seq, 3, heads, dim) or (batch, seq, num_heads_q + 2 * kv_heads, "
            f"dim), but its shape is {tuple(qkv.shape)} and num_heads_q is {num_heads_q}"
        )
    return flash_attn_func(
        *(q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale),
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Any forward pass. It returns the output, the LSE, and two empty tensors."""
    shared: dict[str, Any] = {
        "qv": qv,
        "cu_seqlens_q": cu_seqlens_q,
        "max_seqlen_q": max_seqlen_q,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": (window_size_left, window_size_right),
        "attention_chunk": attention_chunk,
        "softcap": softcap,
        "num_splits": num_splits,
        "sm_margin": sm_margin,
    }
    cache: dict[str, Any] = {
        "k": k_new,
        "v": v_new,
        "cu_seqlens_k_new": cu_seqlens_k_new,
        "page_table": page_table,
        "cache_batch_idx": kv_batch_idx,
        "cache_leftpad": leftpad_k,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "rotary_seqlens": seqlens_rotary,
    }
    if all(value is None for value in cache.values()):
        shared |= {"cu_seqlens_k": cu_seqlens_k, "max_seqlen_k": max_seqlen_k}
        shared |= {"seqused_q": seqused_q, "seqused_k": seqused_k}
        out, lse = flash_attn_varlen_func(q, k, v, return_attn_probs=True, **shared)
    elif cu_seqlens_k is None and seqused_q is None:
        cache |= {"cache_seqlens": seqused_k, "rotary_interleaved": rotary_interleaved}
        out, lse, _, _ = flash_attn_with_kvcache(
            q, k, v, return_softmax_lse=True, **shared, **cache
        )
    else:
        raise NotImplementedError(
            "cu_seqlens_k and seqused_q cannot be combined with the arguments of a KV cache here: "
            "use flashcore.attention"
        )
    if out_ is not None:
        require_buffer("out_", out_, out, out.shape)
        out = out_.copy_(out)
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> None:
    """Overwrites `dq`, `dk` and `dv`. `sequed_q` and `sequed_k` have FA3's own spelling."""
    attention_backward(
        *(q, k, v, out, softmax_lse, dout),
        dq=dq,
        dk=dk,
        dv=dv,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=sequed_q,
        seqused_k=sequed_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        scale=softmax_scale,
        causal=is_causal,
        window=(window_size_left, window_size_right),
        softcap=softcap or None,
        deterministic=deterministic,
        sm_margin=sm_margin or None,
    )
