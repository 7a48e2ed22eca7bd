"""What the ranks do together: they agree on a call, and pass rows to each other."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch.distributed as dist
from torch import Tensor

from .._routing import REFUSALS

Group: TypeAlias = "dist.ProcessGroup | None"

Arrival = Callable[[], Sequence[Tensor]]
"""Waits for tensors that are on their way, and returns them."""


class Ranks:
    """A process group, as one of its members sees it."""

    def __init__(self, group: Group) -> None:
        self.group, self.own, self.count = group, dist.get_rank(group), dist.get_world_size(group)
        if self.own < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group")

    @contextmanager
    def agreeing(self) -> Iterator[dict[str, object]]:
        """Raises on every rank, if the body raises on any or they fill the dict differently.

        A rank that raised alone would leave the others waiting in their next collective.
        """
        facts: dict[str, object] = {}
        failure = None
        try:
            yield facts
        except Exception as error:
            failure = error
        kind = next((kind for kind in REFUSALS if isinstance(failure, kind)), RuntimeError)
        texts = {name: repr(fact) for name, fact in facts.items()}
        reports: list[Any] = [None] * self.count
        dist.all_gather_object(reports, (failure and (kind, str(failure)), texts), self.group)
        for rank, (refusal, _) in enumerate(reports):
            if refusal is not None:
                kind, message = refusal
                raise kind(f"on rank {rank}: {message}") from failure
        _require_equal([texts for _, texts in reports])

    def shift(self, sent: Sequence[Tensor], distance: int, arriving: range) -> Arrival:
        """Starts sending (batch, rows, heads, dim) tensors to the rank `distance` ahead.

        The rank as far behind sends its `arriving` rows of the same tensors.
        """

        def only(peer: int, tensor: Tensor) -> list[int]:
            return [tensor.numel() * (rank == peer % self.count) for rank in range(self.count)]

        # Unlike send and recv, an all-to-all also takes GPU tensors under gloo.
        received = [x.new_empty((x.shape[0], len(arriving), *x.shape[2:])) for x in sent]
        transfers = [
            dist.all_to_all_single(
                into.view(-1),
                x.contiguous().view(-1),
                only(self.own - distance, into),
                only(self.own + distance, x),
                self.group,
                async_op=True,
            )
            for x, into in zip(sent, received, strict=True)
        ]

        def wait() -> Sequence[Tensor]:
            while transfers:
                transfers.pop(0).wait()
            return received

        return wait


def _require_equal(reports: list[dict[str, str]]) -> None:
    for rank, report in enumerate(reports):
        for name in reports[0] | report:
            first, other = (facts.get(name, "not given") for facts in (reports[0], report))
            if first != other:
                first, other = (textwrap.shorten(text, 200) for text in (first, other))
                raise ValueError(
                    f"the ranks disagree: {name} is {first} on rank 0, but {other} on rank {rank}"
                )
