"""FlashAttention-3's functions, with its arguments in its order.

`from flashcore import fa3` takes the place of `import flash_attn_interface`.
`pack_gqa` and `scheduler_metadata` are only hints for speed, and are not used: FlashCore packs
heads and schedules each call by itself.
"""

from typing import Any, cast

import torch
from torch import Tensor

from ._attention import attend
from ._flash_attn import score_options
from ._fp8 import DESCALES, E4M3
from ._kvcache import new_rows, used_slots
from ._merge import merge_in_float32
from ._options import Options, integer, require_tensor
from ._padded_pages import without_left_padding
from ._routing import DENSE, PACKED, require_buffer, require_rank

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_COMBINED = (torch.float32, torch.float16, torch.bfloat16)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a batch of sequences of one length.

    Arguments that are not listed are as in `flashcore.flash_attn_func`.

    Args:
        q: It may be float8_e4m3fn, with `k` and `v`; the output is then bfloat16. They may be so
            under a 16-bit `q` too. FP8 has no backward pass.
        qv: Shaped as the output: a score is `q·k + qv·v`, as in latent attention (MLA). It needs
            Hopper, and has no backward pass.
        q_descale: float32 (batch, kv_heads): what FP8 queries are multiplied by.
        k_descale: The same for keys.
        v_descale: The same for values.
        attention_chunk: Unless 0, a query sees only keys in its own chunk of this many positions.
            There is then no backward pass.
        num_splits: Parts to split the keys into, up to 256. With 0 or less, the lengths decide.
        pack_gqa: A hint for speed, which is not used.
        sm_margin: How many SMs both passes leave free; needs Hopper.
        return_attn_probs: Return `(out, lse)`, with a float32 (batch, heads, seq_q) LSE.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, None, 0.0, deterministic)
    options |= _shared_options(qv, attention_chunk, num_splits, sm_margin)
    options |= _descales(q_descale, k_descale, v_descale)
    return attend(q, k, v, options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over sequences packed end to end. Other arguments are as in `flash_attn_func`.

    Args:
        q: (total_q, heads, dim), or (batch, seq_q, heads, dim) if `cu_seqlens_q` is `None`.
        k: Likewise with `cu_seqlens_k`, as is `v`.
        cu_seqlens_q: (batch + 1,): where each sequence's queries start, and the last end.
        cu_seqlens_k: The same for keys.
        max_seqlen_q: The most queries in a sequence. It guides the choice of kernel.
        max_seqlen_k: The same for keys.
        seqused_q: (batch,): how many queries of each sequence are in use. Other rows give zeros.
        seqused_k: (batch,): how many keys of each sequence are in use.
        pack_gqa: A hint for speed, which is not used.
        return_attn_probs: Return `(out, lse)`, with a float32 (heads, total_q) LSE.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, None, 0.0, deterministic)
    options |= _shared_options(qv, attention_chunk, num_splits, sm_margin)
    options |= _descales(q_descale, k_descale, v_descale)
    options["cu_seqlens_q"], options["cu_seqlens_k"] = cu_seqlens_q, cu_seqlens_k
    options["max_seqlen_q"], options["max_seqlen_k"] = max_seqlen_q, max_seqlen_k
    options["seqused_q"], options["seqused_k"] = seqused_q, seqused_k
    return attend(q, k, v, options, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a cache, after writing any new keys and values into it.

    Arguments that are not listed are as in `flashcore.flash_attn_with_kvcache`, or else as in
    `flash_attn_func` of this module.

    Args:
        page_table: (batch, pages for each sequence), with any page size.
        cu_seqlens_q: (batch + 1,): packs `q`, which is then (total_q, heads, dim).
        cu_seqlens_k_new: (batch + 1,): packs `k` and `v` in the same way, and needs them.
        max_seqlen_q: The most queries in a sequence. It guides the choice of kernel.
        rotary_seqlens: (batch,): takes the place of `cache_seqlens` in the rotary positions, if
            there are rotary tables.
        scheduler_metadata: A hint for speed, which is not used.
        pack_gqa: A hint for speed, which is not used.
        return_softmax_lse: Return `(out, lse, empty, empty)`. FlashAttention-3 returns its splits'
            partial results in the last two places, or empty tensors if it has none.
    """
    require_rank("q", q, DENSE if cu_seqlens_q is None else PACKED)
    require_rank("k_cache", k_cache, DENSE)
    require_rank("v_cache", v_cache, DENSE)
    batch = q.shape[0]
    if cu_seqlens_q is not None:
        require_rank("cu_seqlens_q", cu_seqlens_q, ("batch + 1",))
        batch = cu_seqlens_q.shape[0] - 1
    layout = DENSE if cu_seqlens_k_new is None else PACKED
    append = new_rows(k, v, _widened(rotary_cos), _widened(rotary_sin), rotary_interleaved, layout)
    options = score_options(softmax_scale, causal, window_size, softcap, None)
    options |= _shared_options(qv, attention_chunk, num_splits, sm_margin)
    options |= _descales(q_descale, k_descale, v_descale)
    options["seqused_k"] = used_slots(cache_seqlens, batch, k_cache, page_table, append)
    options["block_table"], options["cache_batch_idx"] = page_table, cache_batch_idx
    options["cu_seqlens_q"], options["max_seqlen_q"] = cu_seqlens_q, max_seqlen_q
    options["cu_seqlens_k_new"] = cu_seqlens_k_new
    options["rotary_seqlens"] = None if rotary_cos is None else rotary_seqlens
    options["left_padding"] = cache_leftpad
    if page_table is not None and cache_leftpad is not None:
        rotates = rotary_cos is not None
        k_cache, v_cache, options = without_left_padding(k_cache, v_cache, options, rotates)
    if not return_softmax_lse:
        return attend(q, k_cache, v_cache, options, False, append)
    out, lse = attend(q, k_cache, v_cache, options, True, append)
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins the results of the same queries over disjoint sets of keys, in float32.

    This is made of PyTorch's operations. For 16-bit parts, `flashcore.merge_attention_states` takes
    one launch.

    Args:
        out_partial: float32 (splits, batch, seq, heads, dim).
        lse_partial: float32 (splits, batch, seq, heads). A row with -inf adds nothing.
        out: Receives the output, and is returned. Its type is `out_dtype`.
        out_dtype: float32, which is the default, float16 or bfloat16.

    Returns:
        The output, (batch, seq, heads, dim), and the float32 LSE, (batch, seq, heads).
    """
    require_rank("out_partial", out_partial, ("splits", *DENSE))
    if out_partial.dtype != torch.float32:
        raise TypeError(f"out_partial is {out_partial.dtype}; make it torch.float32 with .float()")
    require_buffer("lse_partial", lse_partial, out_partial, out_partial.shape[:-1])
    dtype = torch.float32 if out_dtype is None else out_dtype
    if dtype not in _COMBINED:
        raise TypeError(f"out_dtype is {dtype}; it must be one of {_COMBINED}")
    merged, lse = merge_in_float32(out_partial, lse_partial)
    merged = merged.to(dtype)
    if out is None:
        return merged, lse
    require_buffer("out", out, merged, merged.shape)
    return out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor on the device of `cache_seqlens`, to pass as `scheduler_metadata`.

    Each call makes its own schedule on the GPU, so there is nothing to prepare. The arguments are
    only hints for speed, and are not used.
    """
    return require_tensor("cache_seqlens", cache_seqlens).new_empty(0, dtype=torch.int32)


def _shared_options(
    qv: Tensor | None, attention_chunk: int, num_splits: int, sm_margin: int
) -> Options:
    splits = integer("num_splits", num_splits)
    options: Options = {"splits": splits} if splits > 0 else {}
    if qv is not None:
        options["qv"] = qv
    if attention_chunk:
        options["attention_chunk"] = attention_chunk
    if sm_margin:
        options["sm_margin"] = sm_margin
    return options


def _descales(*descales: Tensor | None) -> Options:
    named = zip(DESCALES, descales, strict=True)
    return cast(Options, {name: descale for name, descale in named if descale is not None})


def _widened(table: Tensor | None) -> Tensor | None:
    """FlashAttention-3's rotary tables have the type of `q`, and ours that of the output."""
    return table.bfloat16() if isinstance(table, Tensor) and table.dtype == E4M3 else table
