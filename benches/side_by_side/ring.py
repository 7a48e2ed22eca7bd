"""Times each rank's part of a causal ring, in turn on one card, beside the single call.

Nothing is sent, so this is what the ring adds in kernels and merges, with every transfer hidden.
It writes ring.json. The exit status is 1 if a rank's result differs from the single call's.
"""

import argparse
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import flashcore
from flashcore.distributed._attention import plan_ring
from flashcore.distributed._group import Arrival, Ranks
from flashcore.distributed._layout import share_of

from . import report
from .report import Record
from .worker import describe_machine

SIZES = {"ranks": 8, "heads": 32, "kv_heads": 8, "dim": 128}
# The tokens, whether it is the backward pass, and the rounds.
CASES = [(2**17, False, 21), (2**20, False, 1), (2**17, True, 3)]

Call = Callable[[], Sequence[Tensor | None]]


class OnOneCard(Ranks):
    """Every rank's keys and values are at hand. They stand in for returning gradients too."""

    def __init__(self, own: int, shares: list[list[Tensor]]) -> None:
        self.own, self.count, self.shares = own, len(shares), shares

    def shift(self, sent: Sequence[Tensor], distance: int, arriving: range) -> Arrival:
        sender = self.shares[(self.own - distance) % self.count]
        return lambda: [x[:, arriving.start : arriving.stop] for x in sender]


def share(x: Tensor, rank: int, dim: int = 1) -> Tensor:
    return share_of(x, "ring", rank, SIZES["ranks"], dim)


def make_calls(tokens: int, backward: bool, device: torch.device) -> list[Call]:
    """The single call, and then each rank's. Their first result is the output or dQ."""
    q, k, v = (
        torch.randn(1, tokens, SIZES[heads], SIZES["dim"], dtype=torch.bfloat16, device=device)
        for heads in ("heads", "kv_heads", "kv_heads")
    )
    single: Call = partial(flashcore.attention, q, k, v, causal=True, return_lse=True)
    if backward:
        out, lse = flashcore.attention(q, k, v, causal=True, return_lse=True)
        dout = torch.randn_like(out)
        single = partial(flashcore.attention_backward, q, k, v, out, lse, dout, causal=True)
    calls = [single]
    shares = [[share(x, rank) for x in (k, v)] for rank in range(SIZES["ranks"])]
    for rank, (own_k, own_v) in enumerate(shares):
        inputs = share(q, rank), own_k, own_v, None
        ring = plan_ring(OnOneCard(rank, shares), inputs[0], own_k, {"causal": True})
        if backward:
            saved = *inputs, share(out, rank), share(lse, rank, dim=2)
            calls.append(partial(ring.backward, saved, share(dout, rank), None))
        else:
            calls.append(partial(ring.forward, *inputs))
    return calls


def queue(call: Call) -> tuple[Tensor | None, Callable[[], float]]:
    """The call's first result, and what gives its milliseconds. The card never idles or cools."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    result = call()[0]
    end.record()

    def milliseconds() -> float:
        end.synchronize()
        return float(start.elapsed_time(end))

    return result, milliseconds


def measure(tokens: int, backward: bool, rounds: int, device: torch.device) -> Record:
    calls, order = make_calls(tokens, backward, device), random.Random(0)
    clocks: list[list[Callable[[], float]]] = [[] for _ in calls]
    results: dict[int, Tensor | None] = {}
    for _ in range(rounds):
        results.clear()
        for index in [0, *order.sample(range(1, len(calls)), len(calls) - 1)]:
            results[index], clock = queue(calls[index])
            clocks[index].append(clock)
    single, *ranks = (statistics.median(clock() for clock in own) for own in clocks)
    errors = [_error(results[1 + rank], results[0], rank) for rank in range(len(ranks))]
    return {
        "tokens": tokens,
        "pass": "backward" if backward else "forward",
        "rounds": rounds,
        "single_ms": single,
        "rank_ms": ranks,
        "sum_over_single": sum(ranks) / single,
        "slowest_over_fastest": max(ranks) / min(ranks),
        "relative_error": max(errors),
        "passed": all(error <= torch.finfo(torch.bfloat16).eps for error in errors),
    }


def _error(result: Tensor | None, whole: Tensor | None, rank: int) -> float:
    assert result is not None
    assert whole is not None
    expected = share(whole, rank).float()
    return float((result - expected).norm() / expected.norm())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m side_by_side.ring", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("evidence"), metavar="DIR")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    device, rows = torch.device("cuda", 0), []
    torch.manual_seed(0)
    results = {"format": "flashcore-ring", "version": 1, "machine": describe_machine()}
    for tokens, backward, rounds in CASES:
        rows.append(measure(tokens, backward, rounds, device))
        print(rows[-1], flush=True)
        report.save(results | {"sizes": SIZES, "rows": rows}, options.out / "ring.json")
    return int(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
