"""Ring attention: queries stay, and each rank's keys and values visit the others in turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from .._attention import attend
from .._backward import differentiate
from .._options import Options
from ._group import Arrival, Ranks
from ._partials import Partials, State
from ._schedule import Block, Step

Parts = list[tuple[range, Sequence[Tensor]]]
"""Terms of some gradients, with the rows that they belong to."""


@dataclass(frozen=True)
class Ring:
    """One rank's part in a call. Its tensors are (batch, rows, heads, dim)."""

    ranks: Ranks
    steps: list[Step]
    options: Options
    """Those that every block has."""
    sm_margin: int
    """The SMs that are left to a transfer, while there is one."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> State:
        half = q.shape[1] // 2
        chunks = {range(half): Partials(), range(half, 2 * half): Partials()}
        for step, keys, values in self._visits(k, v):
            margin = 0 if step is self.steps[-1] else self.sm_margin
            for block in step.blocks:
                inputs = _rows(block.queries, q) + _rows(block.keys, keys, values)
                part = _attend(block, inputs, self._options(block, sinks, margin, q.device))
                for chunk, partials in chunks.items():
                    if block.queries.start < chunk.stop and chunk.start < block.queries.stop:
                        partials.add(_fitted(part, block.queries, chunk))
        outs, lses = zip(*(partials.finish() for partials in chunks.values()), strict=True)
        return torch.cat(outs, 1), torch.cat(lses, 2)

    def backward(
        self, saved: Sequence[Any], dout: Tensor, dlse: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """`saved` are the arguments and the results of `forward`.

        A step's dK and dV go back to the keys' owner while the next step runs.
        """
        q, k, v, sinks, out, lse = saved
        dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
        dsinks = None if sinks is None else torch.zeros_like(sinks)
        margin = self.sm_margin if len(self.steps) > 1 else 0

        def of_keys(block: Block, keys: Tensor, values: Tensor) -> Sequence[Tensor]:
            own_q, own_out, own_dout = _rows(block.queries, q, out, dout)
            own_lse, own_dlse = (_columns(block.queries, x) for x in (lse, dlse))
            inputs = own_q, *_rows(block.keys, keys, values), own_out, own_lse, own_dout
            options = self._options(block, sinks, margin, q.device)
            of_q, of_k, of_v, of_sinks = _differentiate(block, inputs, own_dlse, options)
            _add([dq], [(block.queries, [of_q])])
            if dsinks is not None and block.is_diagonal:
                dsinks.add_(of_sinks)
            return [of_k, of_v]

        returning: list[tuple[range, Arrival]] = []
        for step, keys, values in self._visits(k, v):
            parts = [(block.keys, of_keys(block, keys, values)) for block in step.blocks]
            arrived = [(rows, arrival()) for rows, arrival in returning]
            _add([dk, dv], arrived if step.distance else parts)
            if step.distance:
                owed = _summed(parts, keys, values)
                returning = [(step.lent, self.ranks.shift(owed, -step.distance, step.lent))]
        _add([dk, dv], [(rows, arrival()) for rows, arrival in returning])
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), dsinks

    def _visits(self, k: Tensor, v: Tensor) -> Iterator[tuple[Step, Tensor, Tensor]]:
        """Each step with its keys and values, once those of the next are on their way."""
        keys, values = k, v
        for step, ahead in pairwise(self.steps):
            arrival = self.ranks.shift(_rows(ahead.lent, k, v), ahead.distance, ahead.borrowed)
            yield step, keys, values
            keys, values = arrival()
        yield self.steps[-1], keys, values

    def _options(
        self, block: Block, sinks: Tensor | None, margin: int, device: torch.device
    ) -> Options:
        options: Options = {**self.options, "window": block.window, "sm_margin": margin}
        if block.is_diagonal:
            options["sinks"] = sinks
        if block.starts is not None:
            starts = torch.tensor(block.starts, dtype=torch.int32, device=device)
            longest = max(end - start for start, end in pairwise(block.starts))
            options["cu_seqlens_q"] = options["cu_seqlens_k"] = starts
            options["max_seqlen_q"] = options["max_seqlen_k"] = longest
        return options


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, *inputs: Any) -> State:
        ctx.ring, results = ring, ring.forward(*inputs)
        ctx.save_for_backward(*inputs, *results)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        dout = torch.zeros_like(saved[-2]) if dout is None else dout
        return None, *ctx.ring.backward(saved, dout, dlse)


ring_attention: Callable[..., State] = RingAttention.apply


def _attend(block: Block, inputs: Sequence[Tensor], options: Options) -> State:
    q, k, v = inputs if block.starts is None else (x[0] for x in inputs)
    out, lse = attend(q, k, v, options, return_lse=True)
    return (out, lse) if block.starts is None else (out[None], lse[None])


def _differentiate(
    block: Block, inputs: tuple[Tensor, ...], dlse: Tensor | None, options: Options
) -> tuple[Any, ...]:
    if block.starts is None:
        return differentiate(inputs, dlse, options)[:4]
    packed = tuple(x[0] for x in inputs)
    *gradients, dsinks, _ = differentiate(packed, None if dlse is None else dlse[0], options)
    return *(x[None] for x in gradients if x is not None), dsinks


def _rows(rows: range, *tensors: Tensor) -> list[Tensor]:
    return [x[:, rows.start : rows.stop] for x in tensors]


def _columns(rows: range, lse: Tensor | None) -> Any:
    return None if lse is None else lse[..., rows.start : rows.stop]


def _fitted(part: State, rows: range, chunk: range) -> State:
    """A result for `rows` as one for `chunk`, whose other rows have seen no key."""
    out, lse = part
    before, after = rows.start - chunk.start, chunk.stop - rows.stop
    if before <= 0 and after <= 0:
        return out.narrow(1, -before, len(chunk)), lse.narrow(2, -before, len(chunk))
    return pad(out, (0, 0, 0, 0, before, after)), pad(lse, (before, after), value=-torch.inf)


def _add(totals: Sequence[Tensor], parts: Parts) -> None:
    for rows, terms in parts:
        for total, term in zip(_rows(rows, *totals), terms, strict=True):
            total.add_(term)


def _summed(parts: Parts, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """The gradients of borrowed keys and values, from those of each block's rows."""
    if len(parts) == 1:
        return parts[0][1]
    totals = [torch.zeros_like(x, dtype=torch.float32) for x in (k, v)]
    _add(totals, parts)
    return [total.to(k.dtype) for total in totals]
