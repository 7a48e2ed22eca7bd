"""The sparse masks as FlexAttention's `mask_mod`s, and as tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import patterns
from .patterns import BLOCK, Pattern

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def mask_mod(pattern: Pattern, seq: int, device: torch.device) -> MaskMod:
    if pattern == "documents":
        lengths = torch.tensor(patterns.document_lengths(seq), device=device)
        document = torch.repeat_interleave(lengths).int()
        return lambda batch, head, query, key: (document[query] == document[key]) & (key <= query)
    if pattern == "prefix":
        prefix = patterns.prefix_length(seq)
        return lambda batch, head, query, key: (key < prefix) | (key <= query)
    kept = torch.tensor(patterns.kept_blocks(seq), device=device)
    return lambda batch, head, query, key: kept[query // BLOCK, key // BLOCK]


def dense(pattern: Pattern, seq: int, device: torch.device) -> Tensor:
    """Bool, (1, 1, seq, seq)."""
    tokens = torch.arange(seq, device=device)
    visible = mask_mod(pattern, seq, device)(tokens[0], tokens[0], tokens[:, None], tokens)
    return visible[None, None]
