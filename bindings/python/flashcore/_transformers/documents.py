"""Documents packed end to end in the rows of a batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad
from transformers.utils import is_tracing

from .varlen import attend_varlen


class Documents(NamedTuple):
    """Keys that a cache held before the first query belong to the first document of their row."""

    starts: Tensor
    """Bool (batch, queries): where a document starts. Each row starts one."""
    bounds: Tensor
    """`cu_seqlens` of the flattened queries, with the last repeated to a length that is known."""
    sizes: Tensor | None
    """On the CPU: the number of documents, and the longest. A CUDA graph cannot fetch them."""

    @staticmethod
    def starting_at(restarts: Tensor) -> "Documents | None":
        """From a bool for each query but a row's first. `None` if no row is known to be packed."""
        may_wait = not is_tracing(restarts)
        if may_wait and not restarts.any():
            return None
        starts = pad(restarts, (1, 0), value=True)
        total = starts.numel()
        tokens = torch.arange(total + 1, dtype=torch.int32, device=starts.device)
        bounds = tokens.where(pad(starts.flatten(), (0, 1)), total).sort().values
        if not (may_wait or is_dynamo_compiling()):
            return Documents(starts, bounds, None)
        return Documents(starts, bounds, torch.stack([starts.sum(), bounds.diff().max()]).cpu())

    @staticmethod
    def of_positions(positions: Tensor, kept: Tensor | None) -> "Documents | None":
        """A document starts wherever a row's lowest position returns, outside the padding."""
        if kept is not None:
            positions = positions.where(kept, positions.max() + 1)
        restarts = positions == positions.amin(1, keepdim=True)
        if kept is not None:
            restarts = restarts & (kept.cumsum(1) > 1)
        return Documents.starting_at(restarts[:, 1:])

    @staticmethod
    def of_lengths(cu_seqlens: Tensor, batch: int, queries: int) -> "Documents | None":
        numbers = number_tokens(cu_seqlens, batch, queries)
        return Documents.starting_at(numbers[:, 1:] != numbers[:, :-1])

    def dense(self, keys: int, first_key: int | Tensor) -> Tensor:
        """Bool (batch, 1, queries, keys): whether the two are of one document."""
        numbers = self.starts.cumsum(1)
        queries = numbers.shape[1]
        own_query = torch.arange(keys, device=numbers.device) - first_key
        return numbers[:, None, :, None] == numbers[:, None, None, own_query.clamp(0, queries - 1)]

    def to(self, device: torch.device) -> "Documents":
        return self._replace(starts=self.starts.to(device), bounds=self.bounds.to(device))

    def fits(self, q: Tensor) -> bool:
        """Whether `attend` can serve these queries."""
        return self.sizes is not None and len(self.starts) == len(q)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, first_key: int | Tensor, **keywords: Any
    ) -> Tensor:
        """Dense tensors in and out. The first query stands at `first_key`."""
        batch, queries = q.shape[:2]
        key_bounds, used = self.bounds, None
        if isinstance(first_key, Tensor) or k.shape[1] != queries:
            row, column = self.bounds // queries, self.bounds % queries
            cached = torch.where(column == 0, first_key, 0)
            key_bounds = (row * k.shape[1] + column + first_key - cached).int()
            used = (self.bounds.diff() + cached[:-1]).int()
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = attend_varlen(q, k, v, (self.bounds, key_bounds, used, self.sizes), keywords)
        return out.unflatten(0, (batch, queries))  # type: ignore[no-any-return]


def number_tokens(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    """(batch, length): each token's document, where `cu_seqlens` runs through all the rows."""
    tokens = torch.arange(batch * length, device=cu_seqlens.device).view(batch, length)
    return torch.bucketize(tokens, cu_seqlens.long(), right=True)
