"""Building a block mask."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import _listing, _operators
from ._options import BlockMask, integer
from ._routing import is_capturing, is_watched

if TYPE_CHECKING:
    from torch.nn.attention import flex_attention as flex


def make_block_mask(
    mask: "Tensor | flex.BlockMask", *, batch: int | None = None, heads: int | None = None
) -> BlockMask:
    """A mask in the form that lets attention skip what it hides, for any number of calls.

    It is a snapshot: later changes to `mask`, or to what its `mask_mod` reads, do not reach it.

    Args:
        mask: A bool tensor (..., seq_q, seq_k) that broadcasts over the batch and the heads, or
            FlexAttention's `BlockMask`, of any block size. Expand a padding mask to `seq_q`.
        batch: The batch size, for a `mask_mod` that reads the batch index although its `BlockMask`
            has a batch of 1.
        heads: Likewise, the number of query heads.

    Returns:
        What `attention`, `attention_backward` and `flex_attention` take as `block_mask`.
    """
    if isinstance(mask, BlockMask):
        raise TypeError("mask comes from make_block_mask already: pass it on as block_mask")
    if not isinstance(mask, Tensor):
        from ._flex.conversion import snapshot

        taken: BlockMask | Tensor = snapshot(mask, _size("batch", batch), _size("heads", heads))
        return make_block_mask(taken) if isinstance(taken, Tensor) else taken
    if batch is not None or heads is not None:
        raise ValueError("batch and heads are for a mask_mod; a tensor broadcasts by its shape")
    if mask.dtype != torch.bool:
        raise TypeError(f"mask is {mask.dtype}; make a mask of 0 and 1 bool with .bool()")
    if not 2 <= mask.ndim <= 4:
        raise ValueError(f"mask must be (..., seq_q, seq_k), but its shape is {tuple(mask.shape)}")
    mask = _listing.unexpanded(mask[(None,) * (4 - mask.ndim)], dims=2)
    if is_watched() or type(mask) is not Tensor or mask.is_meta or is_capturing(mask):
        return _listing.in_storage(_operators.list_mask(mask), mask.shape)
    return _listing.of_dense(mask)


def _size(name: str, value: int | None) -> int | None:
    size = None if value is None else integer(name, value)
    if size is not None and size < 0:
        raise ValueError(f"{name} is {size}; it must not be negative")
    return size
