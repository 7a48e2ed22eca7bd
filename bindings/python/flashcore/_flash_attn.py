"""flash-attn 2's functions for dense and packed batches, with its arguments in its order.

They return the output or, with `return_attn_probs`, a tuple. Their result is typed `Any` so that
callers need no cast.
"""

from typing import Any

from torch import Tensor

from ._attention import attend
from ._options import Options
from ._routing import require_rank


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
    options = score_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic
    )
    if return_attn_probs:
        return *attend(q, k, v, options, True), None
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
        cu_seqlens_q: (batch + 1,): where each sequence's queries start, and the last end.
        cu_seqlens_k: The same for keys. With `block_table`, only the differences count.
        max_seqlen_q: At least the length of the longest sequence of queries.
        max_seqlen_k: The same for keys.
        return_attn_probs: Return `(out, lse, None)`, with a float32 (heads, total_q) LSE.
        block_table: (batch, pages for each sequence).

    Returns:
        (total_q, heads, dim_v).
    """
    require_rank("cu_seqlens_q", cu_seqlens_q, ("batch + 1",))
    require_rank("cu_seqlens_k", cu_seqlens_k, ("batch + 1",))
    options = score_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic
    )
    options["max_seqlen_q"], options["max_seqlen_k"] = max_seqlen_q, max_seqlen_k
    options["cu_seqlens_q"] = cu_seqlens_q
    if block_table is None:
        options["cu_seqlens_k"] = cu_seqlens_k
    else:
        options["block_table"], options["seqused_k"] = block_table, cu_seqlens_k.diff()
    if return_attn_probs:
        return *attend(q, k, v, options, True), None
    return attend(q, k, v, options)


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
) -> Options:
    """What flash-attn's functions share. Defaults are left out, which saves reading them."""
    options: Options = {"scale": softmax_scale, "causal": causal}
    if type(window_size) is not tuple or window_size != (-1, -1):
        options["window"] = _window(window_size)
    if softcap:
        options["softcap"] = softcap
    if alibi_slopes is not None:
        options["alibi_slopes"] = alibi_slopes
    if dropout_p:
        options["dropout"] = dropout_p
    if deterministic:
        options["deterministic"] = True
    return options


def _window(window_size: Any) -> tuple[int, int]:
    try:
        left, right = window_size
    except (TypeError, ValueError):
        left = right = None
    if left is None or right is None:
        raise ValueError(f"window_size must be two integers, such as (-1, 0), not {window_size!r}")
    return left, right
