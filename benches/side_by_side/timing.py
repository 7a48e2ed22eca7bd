"""The ways of measuring a call: in a CUDA graph, by the wall clock, and by its memory.

A card lowers its clock under load, so a contender inherits the heat of the one before it.
Contenders therefore take turns in shuffled order, and each timed run follows an untimed one.
"""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from .contenders import Call, Results

REPLAY_US = 20_000
MOST_CALLS_IN_GRAPH = 200
EAGER_CALLS = 500

Selecting = Callable[[], AbstractContextManager[object]]


class Sampler(Protocol):
    def sample(self) -> float: ...


class Meter(Sampler, Protocol):
    """Measures calls, going round the given ones. `out` is what the last of them returned."""

    field: str
    out: Results


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    """A backward pass runs on its forward pass's stream, so both must be on this one."""
    return torch.cuda.Stream()


class GraphMeter:
    """Device time for each call, from replays of about `REPLAY_US`."""

    field = "us"

    def __init__(self, calls: list[Call], selecting: Selecting) -> None:
        with selecting():
            calls[0]()
            fitting = max(2, min(MOST_CALLS_IN_GRAPH, int(REPLAY_US / _device_us(calls[0]))))
            captured = calls * math.ceil(fitting / len(calls))
            self._graph, self._calls = torch.cuda.CUDAGraph(), len(captured)
            with torch.cuda.graph(self._graph, stream=capture_stream()):
                for call in captured[:-1]:
                    call()
                self.out = captured[-1]()
        # Only a replay can now make the output pass its check.
        for tensor in self.out:
            tensor.fill_(math.nan)

    def sample(self) -> float:
        self._graph.replay()
        return _device_us(self._graph.replay) / self._calls


class SpacedMeter(GraphMeter):
    """The same with a tiny kernel of PyTorch's before each call, whose time is included.

    As in a model, a call then cannot prepare while the call before it still runs.
    """

    def __init__(self, calls: list[Call], selecting: Selecting) -> None:
        with selecting():
            self._counter = calls[0]()[0].new_zeros(1)
        super().__init__([functools.partial(self._spaced, call) for call in calls], selecting)

    def _spaced(self, call: Call) -> Results:
        self._counter.add_(1)
        return call()


class EagerMeter:
    """Wall-clock time for each call of a long run, the wait for the last included."""

    field = "us"

    def __init__(self, calls: list[Call], selecting: Selecting) -> None:
        self._calls, self._selecting = calls * math.ceil(EAGER_CALLS / len(calls)), selecting
        self.sample()

    def sample(self) -> float:
        with self._selecting():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for call in self._calls:
                self.out = call()
            torch.cuda.synchronize()
            return (time.perf_counter() - start) * 1e6 / len(self._calls)


class MemoryMeter:
    """The most that a call holds from PyTorch's allocator, beyond its results."""

    field = "extra_mib"

    def __init__(self, calls: list[Call], selecting: Selecting) -> None:
        with selecting():
            self.out, self._extra_bytes = with_extra_bytes(calls[-1])

    def sample(self) -> float:
        return self._extra_bytes / 2**20


def with_extra_bytes(call: Call) -> tuple[Results, int]:
    """What a call returns, and the most that it held from PyTorch's allocator beyond that."""
    torch.cuda.reset_peak_memory_stats()
    out = call()
    return out, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


METERS: dict[str, type[GraphMeter | EagerMeter | MemoryMeter]] = {
    "graph": GraphMeter,
    "spaced": SpacedMeter,
    "eager": EagerMeter,
    "memory": MemoryMeter,
}


def race(meters: Mapping[str, Sampler], rounds: int) -> dict[str, float]:
    """The median of each meter's rounds."""
    samples: dict[str, list[float]] = {name: [] for name in meters}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(meters), len(meters)):
            samples[name].append(meters[name].sample())
    return {name: statistics.median(values) for name, values in samples.items()}


def _device_us(run: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3
