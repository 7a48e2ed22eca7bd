"""flash-attn 2's function for decoding."""

from typing import Any

import torch
from torch import Tensor

from ._attention import attend
from ._flash_attn import score_options
from ._options import Append, integer, require_tensor
from ._routing import DENSE, require_rank


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a cache, after writing any new keys and values into it.

    No tensor is read on the host, so a captured call follows changes to the lengths. Arguments that
    are not listed are as in `flash_attn_func`.

    Args:
        q: (batch, seq_q, heads, dim).
        k_cache: (entries, slots, kv_heads, dim), or (pages, page_size, kv_heads, dim) with
            `block_table`. Unless `cache_batch_idx` says otherwise, the sequences have the first
            entries.
        v_cache: As `k_cache`, with a dim of its own.
        k: (batch, new, kv_heads, dim), written to the slots from `cache_seqlens` on.
        v: The same for values.
        rotary_cos: (positions, rotary_dim / 2). Rotates `k` and `q` by their slots; with neither
            `causal` nor a window, every query counts as being in slot `cache_seqlens`.
        rotary_sin: As `rotary_cos`.
        cache_seqlens: The slots in use before this call, as an int or (batch,); by default,
            all. The call leaves it unchanged.
        cache_batch_idx: (batch,): each sequence's entry in the cache.
        cache_leftpad: (batch,): how many of each sequence's first slots to skip.
        block_table: (batch, pages for each sequence).
        rotary_interleaved: Rotate neighbours (0, 1), (2, 3)..., or else the two halves.
        num_splits: Parts to split the keys into, or 0 to choose by the problem's size.
        return_softmax_lse: Return `(out, lse)`, with a float32 (batch, heads, seq_q) LSE.

    Returns:
        (batch, seq_q, heads, dim_v).
    """
    require_rank("q", q, DENSE)
    require_rank("k_cache", k_cache, DENSE)
    require_rank("v_cache", v_cache, DENSE)
    append = new_rows(k, v, rotary_cos, rotary_sin, rotary_interleaved, DENSE)
    batch = q.shape[0]
    if block_table is None and cache_batch_idx is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    used = used_slots(cache_seqlens, batch, k_cache, block_table, append)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["seqused_k"], options["left_padding"] = used, cache_leftpad
    options["block_table"], options["cache_batch_idx"] = block_table, cache_batch_idx
    options["splits"] = num_splits or None
    return attend(q, k_cache, v_cache, options, return_softmax_lse, append)


def new_rows(
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    layout: tuple[str, ...],
) -> Append | None:
    if (cos is None) != (sin is None):
        raise ValueError("rotary_cos and rotary_sin must be given together")
    if k is None and v is None:
        if cos is not None:
            raise ValueError("rotary_cos and rotary_sin need k and v, the new keys and values")
        return None
    if k is None or v is None:
        raise ValueError("k and v must be given together")
    require_rank("k", k, layout)
    require_rank("v", v, layout)
    return Append(k, v, cos, sin, bool(interleaved))


def used_slots(
    given: int | Tensor | None,
    batch: int,
    k_cache: Tensor,
    table: Tensor | None,
    append: Append | None,
) -> Tensor | None:
    """`cache_seqlens` as `seqused_k`."""
    if isinstance(given, Tensor):
        return given if given.ndim else given.to(k_cache.device).expand(batch)
    if given is None:
        if append:
            raise ValueError("k and v need cache_seqlens, which says where in the cache they go")
        return None
    used = integer("cache_seqlens", given)
    _require_room(used, k_cache, table, append)
    return k_cache.new_full((batch,), used, dtype=torch.int32)


def _require_room(used: int, k_cache: Tensor, table: Tensor | None, append: Append | None) -> None:
    slots = k_cache.shape[1]
    if table is not None:
        slots *= require_tensor("block_table", table).shape[-1]
    # Only the device knows how many packed rows each sequence adds.
    new = append.k_new.shape[1] if append and append.k_new.ndim == len(DENSE) else 0
    if not 0 <= used <= slots - new:
        raise ValueError(
            f"cache_seqlens is {used}, but must be from 0 to {slots - new}: "
            f"the cache has {slots} slots, and this call adds {new}"
        )
