"""flash-attn 2's functions for dense and packed batches, with its arguments in its order.

They return the output or, with `return_attn_probs`, a tuple. Their result is typed `Any` so that
callers need no cast.
"""

from typing import Any

from torch import Tensor

from ._attend import attend, attend_plainly, attend_with_lse, require_rank
from ._options import Options

DENSE = "(batch, seq, heads, dim)"
PACKED = "(total, heads, dim)"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a batch of sequences of one length.

    Query `i` has position `p = i + seq_k - seq_q`. One that sees no key gives zeros.

    Args:
        q: (batch, seq_q, heads, dim), float16 or bfloat16, on a GPU.
        k: (batch, seq_k, kv_heads, dim), where `kv_heads` divides `heads`.
        v: (batch, seq_k, kv_heads, dim_v).
        dropout_p: How likely each weight is to be dropped; below 1. PyTorch's generator seeds it.
        softmax_scale: What each `q·k` is multiplied by; by default `dim ** -0.5`.
        causal: Keep the keys up to `p`.
        window_size: Keep the keys from `p - left` to `p + right`; -1 is unbounded.
        softcap: Unless 0, a score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: float32, (heads,) or (batch, heads); key `j` loses `slope * |p - j|`.
        deterministic: Give the gradient of `q` the same bits on every run, as all else has anyway.
        return_attn_probs: Return `(out, lse, None)`, with a float32 (batch, heads, seq_q) LSE.

    Returns:
        (batch, seq_q, heads, dim_v).
    """
    is_plain = not (dropout_p or softcap or return_attn_probs) and alibi_slopes is None
    if is_plain and window_size == (-1, -1):
        out = attend_plainly(q, k, v, softmax_scale, causal, False, True)
        if out is not None:
            return out
    require_rank("q", q, 4, DENSE)
    require_rank("k", k, 4, DENSE)
    require_rank("v", v, 4, DENSE)
    scores = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options = Options(*scores, dropout_p, bool(deterministic))
    if return_attn_probs:
        return *attend_with_lse(q, k, v, options), None
    return attend(q, k, v, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    block_table: Tensor | None = None,
) -> Any:
    """Attention over sequences packed end to end. Other arguments are as in `flash_attn_func`.

    Args:
        q: (total_q, heads, dim).
        k: (total_k, kv_heads, dim), or (pages, page_size, kv_heads, dim) with `block_table`.
        v: As `k`, with a dim of its own.
        cu_seqlens_q: int32 (batch + 1,): where each sequence's queries start, and the last end.
        cu_seqlens_k: The same for keys. With `block_table`, only the differences count.
        max_seqlen_q: At least the length of the longest sequence of queries.
        max_seqlen_k: The same for keys.
        return_attn_probs: Return `(out, lse, None)`, with a float32 (heads, total_q) LSE.
        block_table: int32 (batch, pages for each sequence).

    Returns:
        (total_q, heads, dim_v).
    """
    paged = block_table is not None
    cache_layout = (4, "(pages, page_size, heads, dim)") if paged else (3, PACKED)
    require_rank("q", q, 3, PACKED)
    require_rank("k", k, *cache_layout)
    require_rank("v", v, *cache_layout)
    require_rank("cu_seqlens_q", cu_seqlens_q, 1, "(batch + 1,)")
    require_rank("cu_seqlens_k", cu_seqlens_k, 1, "(batch + 1,)")
    options = Options(
        *score_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
        dropout_p,
        bool(deterministic),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=None if paged else cu_seqlens_k,
        seqused_k=cu_seqlens_k.diff() if paged else None,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        block_table=block_table,
    )
    if return_attn_probs:
        return *attend_with_lse(q, k, v, options), None
    return attend(q, k, v, options)


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> tuple[float | None, bool, int | None, int | None, float | None, Tensor | None]:
    """The first fields of `Options`, in which `None` stands for flash-attn's -1 and 0."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2 or None in window_size:
        raise ValueError(f"window_size must be two integers, such as (-1, 0), not {window_size!r}")
    left, right = window_size
    return (
        softmax_scale,
        bool(causal),
        None if left < 0 else left,
        None if right < 0 else right,
        softcap or None,
        alibi_slopes,
    )
