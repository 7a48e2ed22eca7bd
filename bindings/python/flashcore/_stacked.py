"""flash-attn 2's functions for Q, K and V stacked in one tensor, which is read in place."""

from typing import Any

from torch import Tensor

from ._flash_attn import flash_attn_func, flash_attn_varlen_func
from ._options import require_tensor


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for `qkv` of shape (batch, seq, 3, heads, dim)."""
    q, k, v = _unstack("qkv", qkv, "batch, seq", 3)
    scores = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_func(q, k, v, *scores, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for `kv` of shape (batch, seq_k, 2, kv_heads, dim)."""
    k, v = _unstack("kv", kv, "batch, seq", 2)
    scores = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_func(q, k, v, *scores, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for `qkv` of shape (total, 3, heads, dim)."""
    q, k, v = _unstack("qkv", qkv, "total", 3)
    scores = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        *scores,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for `kv` of shape (total_k, 2, kv_heads, dim)."""
    k, v = _unstack("kv", kv, "total", 2)
    scores = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        *scores,
        deterministic,
        return_attn_probs,
    )


def _unstack(name: str, stacked: Tensor, leading: str, parts: int) -> tuple[Tensor, ...]:
    layout = f"({leading}, {parts}, heads, dim)"
    if require_tensor(name, stacked).ndim != layout.count(",") + 1 or stacked.shape[-3] != parts:
        raise ValueError(f"{name} must be {layout}, but its shape is {tuple(stacked.shape)}")
    return stacked.unbind(-3)
