"""Reading FlexAttention's `BlockMask` as its compiled kernels do.

A block that is not listed hides all its scores, and a full one none. `mask_mod` decides in the
partial blocks. It is given the true batch entry and head, even where the lists broadcast.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

EMPTY, PARTIAL, FULL = 0, 1, 2

Shape = tuple[int, int, int, int]
"""Of the scores: (batch, heads, seq_q, seq_k)."""

# Blocks of this size mark the mask that fits every length.
_BOUNDLESS = 1 << 30


def require_fit(mask: flex.BlockMask, shape: Shape, device: torch.device) -> None:
    if mask.kv_indices.device != device:
        raise ValueError(f"block_mask is on {mask.kv_indices.device}; move it to {device}")
    batch, heads, rows = listed_shape(mask)
    is_boundless = min(mask.BLOCK_SIZE) >= _BOUNDLESS
    has_lengths = is_boundless or tuple(mask.seq_lengths) == shape[2:]
    if batch not in (1, shape[0]) or heads not in (1, shape[1]) or not has_lengths:
        raise ValueError(f"block_mask has shape {mask.shape}, but the scores have {shape}")
    if rows * mask.BLOCK_SIZE[0] < shape[2]:
        raise ValueError(
            f"block_mask lists {rows} rows of {mask.BLOCK_SIZE[0]} queries, but there are "
            f"{shape[2]} queries; a sliced mask needs its own seq_lengths"
        )


def require_flex_mask(name: str, mask: object) -> None:
    if not isinstance(mask, flex.BlockMask):
        raise TypeError(f"{name} must be a BlockMask, not {type(mask).__name__}")


def listed_shape(mask: flex.BlockMask) -> tuple[int, ...]:
    """The batch entries, the heads and the rows of blocks that have lists."""
    return (1, 1, *mask.kv_num_blocks.shape)[-3:]


def lists(mask: flex.BlockMask) -> Iterator[tuple[int, Tensor, Tensor]]:
    """A kind of block, how many of them each row has, and their columns."""
    yield PARTIAL, mask.kv_num_blocks, mask.kv_indices
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        yield FULL, mask.full_kv_num_blocks, mask.full_kv_indices


def kinds_of_blocks(mask: flex.BlockMask, seq_k: int) -> Tensor:
    """int8 (batch, heads, rows, columns). Columns that are out of range are left out."""
    columns = max(-(-seq_k // mask.BLOCK_SIZE[1]), mask.kv_indices.shape[-1])
    kinds = mask.kv_indices.new_full((*listed_shape(mask), columns + 1), EMPTY, dtype=torch.int8)
    for kind, counts, indices in lists(mask):
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        places = indices.where(is_listed & (indices >= 0) & (indices < columns), columns).long()
        is_unmasked = mask.mask_mod is flex.noop_mask
        kinds = kinds.scatter(3, places.expand(*kinds.shape[:3], -1), FULL if is_unmasked else kind)
    return kinds[..., :columns]


def require_sound_lists(mask: flex.BlockMask, kinds: Tensor) -> None:
    """PyTorch would count a block twice, or read beyond the keys."""
    listed = sum(counts.expand(kinds.shape[:3]) for _, counts, _ in lists(mask))
    if (kinds.count_nonzero(3) != listed).any():
        raise ValueError("block_mask lists a block twice, or one that is out of range")


def visible(kinds: Tensor, by_mask_mod: Tensor) -> Tensor:
    if by_mask_mod.dtype != torch.bool:
        raise TypeError(f"mask_mod returns {by_mask_mod.dtype}; it must return bool")
    return (kinds == FULL) | ((kinds == PARTIAL) & by_mask_mod)
