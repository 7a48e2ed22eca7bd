"""The units of measurement: suites of cells, each a problem on which contenders race."""

from dataclasses import dataclass, replace
from typing import Literal

from .problem import Dtype, Problem

OURS = "flashcore"
OUR_BACKENDS = (OURS, "sdpa", "attention", "qv", "as-tensor", "as-flex")

Metric = Literal["tflops", "terabytes_per_s", "us", "extra_mib"]


@dataclass(frozen=True)
class Contender:
    """One way to compute a problem, and the contender that its ratio is taken against."""

    name: str
    problem: Problem
    backend: str = OURS
    against: str | None = None
    kernel: str | None = None
    kernels: str | None = None
    arch: str | None = None
    backward_kernel: str | None = None
    in_other_build: bool = False

    @property
    def is_peer(self) -> bool:
        return self.backend not in OUR_BACKENDS


@dataclass(frozen=True)
class Cell:
    """One race. FlashCore runs `problem`; so do the peers, unless the cell has a `baseline`."""

    panel: str
    label: str
    problem: Problem
    metric: Metric = "tflops"
    baseline: Contender | None = None
    beside: tuple[Contender, ...] = ()
    shows_memory: bool = False

    @property
    def name(self) -> str:
        return f"{self.panel}, {self.label}"

    def changed(self, dtype: Dtype, backward_only: bool) -> "Cell":
        """The same race on changed problems, less any contender that is now FlashCore's twin."""

        def change(problem: Problem) -> Problem:
            return replace(problem, dtype=dtype, backward_only=backward_only)

        problem = change(self.problem)
        beside = (replace(each, problem=change(each.problem)) for each in self.beside)
        baseline = self.baseline
        return replace(
            self,
            problem=problem,
            baseline=baseline and replace(baseline, problem=change(baseline.problem)),
            beside=tuple(c for c in beside if (c.problem, c.backend) != (problem, OURS)),
        )


@dataclass(frozen=True)
class Suite:
    subject: str
    cells: tuple[Cell, ...]
    method: Literal["graph", "spaced", "eager", "memory"] = "graph"
    is_survey: bool = False
    """Its panels have many cells. Each gets a summary of its own, and a chart of ratios."""

    @property
    def title(self) -> str:
        problems = [cell.problem for cell in self.cells]
        dtypes = " and ".join(dict.fromkeys(problem.dtype for problem in problems))
        passes = ""
        if all(problem.training for problem in problems):
            passes = ", backward pass alone" if problems[0].backward_only else ", both passes"
        return f"{self.subject}{passes}, {dtypes}"

    def in_dtype(self, dtype: Dtype) -> "Suite":
        """Its cells of that type or, if it has none, all its cells converted."""
        cells = [cell for cell in self.cells if cell.problem.dtype == dtype] or self.cells
        return replace(self, cells=tuple(c.changed(dtype, c.problem.backward_only) for c in cells))

    def backward_alone(self) -> "Suite":
        """Its training cells, without their forward pass."""
        cells = [cell for cell in self.cells if cell.problem.training]
        return replace(self, cells=tuple(c.changed(c.problem.dtype, True) for c in cells))
