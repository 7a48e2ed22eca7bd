"""Left padding in a paged cache, which the kernels lack, as a cache with pages of one row."""

import torch
from torch import Tensor

from ._options import Options, require_integers
from ._routing import require_rank


def without_left_padding(
    k: Tensor, v: Tensor, options: Options, rotates: bool
) -> tuple[Tensor, Tensor, Options]:
    """Views of the caches, and options whose table lists each sequence's slots after its padding.

    No tensor is read on the host. Padding counts up to the slots that are in use. Rows past the
    table's end are as those of a page that is out of range.
    """
    table = require_integers("page_table", options["block_table"])
    padding = require_integers("cache_leftpad", options["left_padding"])
    require_rank("page_table", table, ("batch", "pages"))
    require_rank("cache_leftpad", padding, ("batch",))
    if (entries := options.get("cache_batch_idx")) is not None:
        table = table[require_integers("cache_batch_idx", entries).clamp(0, table.shape[0] - 1)]
    pages, page_size = k.shape[:2]
    capacity = table.shape[1] * page_size
    used = options.get("seqused_k")
    used = padding.new_full(padding.shape, capacity) if used is None else used
    if not table.shape[:1] == padding.shape == used.shape:
        raise ValueError(
            f"cache_leftpad has shape {tuple(padding.shape)} and cache_seqlens "
            f"{tuple(used.shape)}, but page_table serves a batch of {table.shape[0]}"
        )
    padding = torch.minimum(padding, used.clamp(max=capacity)).clamp(min=0)

    # A page that is out of range, or past the table's end, must stay out of range: it drops writes.
    table = torch.nn.functional.pad(table.clamp(-1, pages), (0, 1), value=-1)
    rows = (padding[:, None] + torch.arange(capacity, device=table.device)).clamp(max=capacity)
    options = options | {
        "block_table": table.gather(1, rows // page_size) * page_size + rows % page_size,
        "seqused_k": used.clamp(max=capacity) - padding,
        "cache_batch_idx": None,
        "left_padding": None,
    }
    if rotates and options.get("rotary_seqlens") is None:
        options["rotary_seqlens"] = used
    return _in_single_rows("k_cache", k), _in_single_rows("v_cache", v), options


def _in_single_rows(name: str, cache: Tensor) -> Tensor:
    pages, page_size, *row = cache.shape
    if min(pages, page_size) > 1 and cache.stride(0) != page_size * cache.stride(1):
        raise NotImplementedError(
            f"cache_leftpad with page_table needs the rows of {name} evenly spaced across its "
            f"pages, but its strides are {cache.stride()}"
        )
    return cache.view(pages * page_size, 1, *row)
