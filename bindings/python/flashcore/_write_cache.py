"""Writes new keys and values to numbered slots of a paged cache."""

import torch
from torch import Tensor

from . import _native, _operators, _transforms
from ._devices import opened
from ._options import require_integers
from ._routing import PACKED, PAGED, REFUSALS, is_watched, require_rank


def write_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Copies each token's key and value to its slot in a paged cache, in one launch.

    No tensor is read on the host, so a captured call follows changes to the slots.

    Args:
        k: (tokens, kv_heads, dim), float16 or bfloat16, on a GPU.
        v: (tokens, kv_heads, dim_v).
        k_cache: (pages, page_size, kv_heads, dim), of the same type. It may be a view.
        v_cache: (pages, page_size, kv_heads, dim_v).
        slots: (tokens,), of any integer type. Slot `s` is row `s % page_size` of page
            `s // page_size`. A token whose slot is negative, or past the end, is skipped. If two
            tokens have the same slot, it holds parts of either.
    """
    if not is_watched():
        try:
            return _native.write_cache(opened, True, k, v, k_cache, v_cache, slots)
        except REFUSALS:
            pass
    for name, rows, cache in (("k", k, k_cache), ("v", v, v_cache)):
        require_rank(name, rows, PACKED)
        require_rank(f"{name}_cache", cache, PAGED)
    # Narrowing could wrap a slot that is past the end into the cache.
    if require_integers("slots", slots).dtype != torch.int32:
        slots = slots.long()
    _transforms.call_writer(_operators.write_cache, k, v, k_cache, v_cache, slots.contiguous())
