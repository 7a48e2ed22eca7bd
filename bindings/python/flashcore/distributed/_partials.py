"""Joins the ring's partial results, with memory and error that do not grow with their number."""

import torch
from torch import Tensor

from .._merge import merge_attention_states

State = tuple[Tensor, Tensor]
"""An output, (batch, rows, heads, dim), and its LSE, (batch, heads, rows)."""

# Updating an f32 total takes PyTorch several passes over memory, and the merge kernel reads each
# part once. So parts wait to be merged together, as many as one launch takes.
MOST_WAITING = 8


class Partials:
    """The results of some queries over separate sets of keys."""

    def __init__(self) -> None:
        self._waiting: list[State] = []
        self._total: State | None = None

    def add(self, part: State) -> None:
        if len(self._waiting) == MOST_WAITING:
            batch, self._waiting = _merged(self._waiting), []
            self._total = batch if self._total is None else _in_f32(self._total, batch)
        self._waiting.append(part)

    def finish(self) -> State:
        parts, self._waiting = self._waiting, []
        if self._total is not None:
            (out, lse), self._total = self._total, None
            parts.append((out.to(parts[0][0].dtype), lse))
        return parts[0] if len(parts) == 1 else _merged(parts)


def _merged(parts: list[State]) -> State:
    return merge_attention_states(*zip(*parts, strict=True))


def _in_f32(total: State, part: State) -> State:
    lse = torch.logaddexp(total[1], part[1])
    # Both weights are NaN in a row that has seen no key yet.
    old, new = ((own - lse).exp().nan_to_num().mT.unsqueeze(-1) for _, own in (total, part))
    return total[0].float().mul_(old).addcmul_(part[0], new), lse
