"""Combines attention over separate sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _dtensor, _operators
from ._options import require_tensor

MOST_PARTS_IN_A_LAUNCH = 8


def merge_attention_states(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """Attention over all the keys, from the same queries' attention over disjoint parts of them.

    Args:
        outs: Each part's output, (batch, seq, heads, dim) or (total, heads, dim); a sequence of
            tensors, or one tensor that stacks them.
        lses: Each part's float32 LSE, (batch, heads, seq) or (heads, total). A row that saw no key
            has -inf, and adds nothing.

    Returns:
        The output and the LSE, shaped as one part's are.
    """
    outs = [require_tensor("each of outs", part) for part in outs]
    lses = [require_tensor("each of lses", part) for part in lses]
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs and lses must have the same number of parts, at least one, "
            f"but they have {len(outs)} and {len(lses)}"
        )
    if any(part.shape != outs[0].shape for part in outs):
        raise ValueError(f"outs must have one shape, not {[tuple(part.shape) for part in outs]}")
    if _dtensor.is_dtensor(outs[0]):
        return _dtensor.merged(merge_attention_states, outs, lses)
    while True:
        out, lse = _operators.merge(outs[:MOST_PARTS_IN_A_LAUNCH], lses[:MOST_PARTS_IN_A_LAUNCH])
        if len(outs) <= MOST_PARTS_IN_A_LAUNCH:
            return out, lse
        outs, lses = [*outs[MOST_PARTS_IN_A_LAUNCH:], out], [*lses[MOST_PARTS_IN_A_LAUNCH:], lse]


def merge_in_float32(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merges (parts, ..., dim) by (parts, ...) with PyTorch's operations: the kernel takes only
    16-bit parts."""
    is_empty = lses == -torch.inf
    weighted = part_weights(lses, is_empty)[..., None] * outs.masked_fill(is_empty[..., None], 0)
    # Filling changes no value, and keeps NaN out of the gradient of a row that is empty throughout.
    return weighted.sum(0), lses.masked_fill(is_empty, -torch.inf).logsumexp(0)


def part_weights(lses: Tensor, is_empty: Tensor) -> Tensor:
    """Each part's share of the softmax, from the stacked LSEs and where they are -inf."""
    return lses.clamp(min=torch.finfo(lses.dtype).min).softmax(0).masked_fill(is_empty, 0)
