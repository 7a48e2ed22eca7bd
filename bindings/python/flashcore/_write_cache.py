"""Writes new keys and values to numbered slots of a paged cache."""

import torch
from torch import Tensor

from . import _native, _operators, _transforms
from ._devices import opened
from ._options import require_integers, require_tensor
from ._routing import PACKED, PAGED, REFUSALS, is_watched, require_rank


def write_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> None:
    """Copies each token's key and value to its slot in a paged cache, in one launch.

    No tensor is read on the host, so a captured call follows changes to the slots.

    Args:
        k: (tokens, kv_heads, dim), float16 or bfloat16, on a GPU. Rows of float8_e4m3fn go into
            such a cache as they are.
        v: (tokens, kv_heads, dim_v).
        k_cache: (pages, page_size, kv_heads, dim), of the same type or float8_e4m3fn. It may be a
            view.
        v_cache: (pages, page_size, kv_heads, dim_v).
        slots: (tokens,), of any integer type. Slot `s` is row `s % page_size` of page
            `s // page_size`. A token whose slot is negative, or past the end, is skipped. If two
            tokens have the same slot, it holds parts of either.
        k_descale: float32, broadcast to (kv_heads,). For an FP8 cache, 16-bit keys are divided by
            it and rounded, and saturate at ±448. By default, 1.
        v_descale: The same for values.
    """
    descales = k_descale, v_descale
    if not is_watched():
        try:
            return _native.write_cache(opened, True, k, v, k_cache, v_cache, slots, descales)
        except REFUSALS:
            pass
    for name, rows, cache in (("k", k, k_cache), ("v", v, v_cache)):
        require_rank(name, rows, PACKED)
        require_rank(f"{name}_cache", cache, PAGED)
    for name, descale in zip(("k_descale", "v_descale"), descales, strict=True):
        if descale is not None:
            require_tensor(name, descale)
    # Narrowing could wrap a slot that is past the end into the cache.
    if require_integers("slots", slots).dtype != torch.int32:
        slots = slots.long()
    _transforms.call_writer(
        _operators.write_cache, k, v, k_cache, v_cache, slots.contiguous(), *descales
    )
