"""What the benchmarks that are no suites have in common."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .contenders import Results


class Stopwatch:
    """Wall-clock time for each step of `run(prepare())`, which leaves `prepare` out."""

    def __init__(
        self, prepare: Callable[[], Any], run: Callable[[Any], object], steps: int
    ) -> None:
        self._prepare, self._run, self._steps = prepare, run, steps
        self.sample()

    def sample(self) -> float:
        prepared = self._prepare()
        torch.cuda.synchronize()
        start = time.perf_counter()
        self._run(prepared)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / self._steps


def agrees(results: Results, expected: Results) -> bool:
    """Within a few of bf16's rounding steps, relative to each result's largest value."""
    pairs = zip(results, expected, strict=True)
    return all((result - exact).abs().max() <= exact.abs().max() / 32 for result, exact in pairs)


def read_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Reads the command line, with `--out` added, and makes that folder."""
    parser.add_argument("--out", type=Path, default=Path("evidence"), metavar="DIR")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    return options
