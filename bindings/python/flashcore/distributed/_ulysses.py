"""Ulysses: the ranks trade their tokens of every head for every token of some heads, and back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._attention import attend
from .._dtensor import with_heads_for
from .._options import Options
from ._group import Ranks

TOKENS, HEADS = 1, 2


def ulysses(
    ranks: Ranks, q: Tensor, k: Tensor, v: Tensor, options: Options, return_lse: bool
) -> tuple[Tensor, Any]:
    """Takes (batch, rows, heads, dim) tensors, and returns the output, and the LSE or `None`."""
    own: Any = dict(options)
    for name in ("sinks", "alibi_slopes"):
        if (for_each_head := own.get(name)) is not None:
            own[name] = for_each_head.chunk(ranks.count, -1)[ranks.own]
    k, v = (with_heads_for(ranks.count, x, HEADS) for x in (k, v))
    q, k, v = _trade(ranks, HEADS, TOKENS, q, k, v)
    if own.get("cu_seqlens_q") is None:
        out, lse = attend(q, k, v, own, return_lse=True)
    else:
        out, lse = (x[None] for x in attend(q[0], k[0], v[0], own, return_lse=True))
    if not return_lse:
        return _trade(ranks, TOKENS, HEADS, out)[0], None
    out, lse = _trade(ranks, TOKENS, HEADS, out, lse.mT)
    return out, lse.mT.contiguous()


class Trade(torch.autograd.Function):
    """Deals out each tensor's dim `dealt` to the ranks, and joins what arrives along `joined`.

    One node serves all the tensors, so every rank's backward pass sends them in the same order.
    """

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, dealt: int, joined: int, *tensors: Tensor) -> Any:
        ctx.reverse = ranks, joined, dealt
        return tuple(_traded(ranks, dealt, joined, x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, None, *_trade(*ctx.reverse, *gradients)


_trade: Callable[..., tuple[Tensor, ...]] = Trade.apply


def _traded(ranks: Ranks, dealt: int, joined: int, x: Tensor) -> Tensor:
    hands = (ranks.count, x.shape[dealt] // ranks.count)
    sent = x.unflatten(dealt, hands).movedim(dealt, 0).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=ranks.group)
    return received.movedim(0, joined).flatten(joined, joined + 1)
