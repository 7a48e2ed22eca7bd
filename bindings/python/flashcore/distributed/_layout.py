"""Which tokens each rank holds."""

from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from .._options import require_tensor
from ._group import Group, Ranks

Method = Literal["ring", "ulysses"]


def shard(x: Tensor, *, group: Group = None, method: Method = "ring", dim: int = 1) -> Tensor:
    """This rank's share of `x`, which holds the whole sequence along `dim`. Nothing is sent.

    For "ulysses" it is one run of tokens. For "ring" it is an early and a late run, so that a
    causal mask leaves every rank the same work. Shard the labels and the positions too.
    """
    ranks = Ranks(group)
    return share_of(require_tensor("x", x), method, ranks.own, ranks.count, dim)


def unshard(x: Tensor, *, group: Group = None, method: Method = "ring", dim: int = 1) -> Tensor:
    """The whole sequence in its order, on every rank, from each rank's share.

    The gradient of `x` is this rank's share of the result's gradient. That is right when every
    rank goes on to compute the same loss.
    """
    ranks = Ranks(group)
    with ranks.agreeing() as facts:
        require_share("x", require_tensor("x", x).size(dim), method, ranks.count)
        facts.update({"the function": "unshard", "method": method, "dim": dim % x.ndim})
        facts["x"] = x.dtype, tuple(x.shape)
    shares = [x.new_empty(x.shape) for _ in range(ranks.count)]
    dist.all_gather(shares, x.detach().contiguous(), group)
    shares[ranks.own] = x
    chunks: dict[int, Tensor] = {}
    for rank, share in enumerate(shares):
        numbers = chunk_numbers(method, rank, ranks.count)
        chunks.update(zip(numbers, share.tensor_split(len(numbers), dim), strict=True))
    return torch.cat([chunks[number] for number in sorted(chunks)], dim)


def chunk_numbers(method: Method, rank: int, ranks: int) -> tuple[int, ...]:
    """Which of the sequence's equal chunks a rank holds, in their order."""
    if method == "ring":
        return rank, 2 * ranks - 1 - rank
    if method == "ulysses":
        return (rank,)
    raise ValueError(f'method must be "ring" or "ulysses", not {method!r}')


def share_of(x: Tensor, method: Method, rank: int, ranks: int, dim: int) -> Tensor:
    numbers = chunk_numbers(method, rank, ranks)
    _require_length("x", x.size(dim), method, ranks)
    chunks = x.tensor_split(len(numbers) * ranks, dim)
    return torch.cat([chunks[number] for number in numbers], dim)


def require_share(name: str, tokens: int, method: Method, ranks: int) -> None:
    _require_length(f"the whole of {name}", tokens * ranks, method, ranks)


def _require_length(name: str, tokens: int, method: Method, ranks: int) -> None:
    chunks = len(chunk_numbers(method, 0, ranks)) * ranks
    if tokens % chunks:
        raise ValueError(
            f'{name} has {tokens} tokens, but "{method}" on {ranks} ranks needs a multiple of '
            f"{chunks}: pad it to {tokens + -tokens % chunks}"
        )
