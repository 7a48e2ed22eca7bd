"""Who races in a cell."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from .cells import OURS, Cell, Contender
from .other_build import OtherBuild
from .problem import Problem
from .report import Record

PEERS = ("cudnn", "fa3", "fa4", "flash", "efficient")
ROUNDS = 9
QUICK_ROUNDS = 3


@dataclass(frozen=True)
class Lineup:
    """The contenders that the command line chose, and how often each is timed."""

    peers: Sequence[str] = PEERS
    skipped: Sequence[str] = ()
    archs: Sequence[str] = ()
    kernel_patterns: Sequence[str] = ()
    kernels: str | None = None
    rounds: int = ROUNDS
    other_build: str | None = None

    def matching(self, kernel_names: list[str]) -> list[str]:
        """The kernels to force: those that match a pattern or, with no pattern, a whole folder."""
        for pattern in self.kernel_patterns:
            if not any(fnmatchcase(name, pattern) for name in kernel_names):
                raise ValueError(
                    f"no kernel matches {pattern}; there are {', '.join(kernel_names)}"
                )
        return [name for name in kernel_names if self._is_wanted(name)]

    def _is_wanted(self, kernel_name: str) -> bool:
        patterns = self.kernel_patterns or (("*",) if self.kernels else ())
        return any(fnmatchcase(kernel_name, pattern) for pattern in patterns)

    def contenders(self, cell: Cell, forced_kernels: list[str]) -> list[Contender]:
        problem = cell.problem
        if cell.baseline:
            baseline, peers = cell.baseline.name, [cell.baseline]
        else:
            baseline = self.peers[0] if self.peers else OURS
            peers = [Contender(peer, problem, peer, baseline) for peer in self.peers]
        # PyTorch's flash back end uses the same instructions as the kernels for older cards.
        older = "flash" if "flash" in self.peers and not cell.baseline else baseline
        other = Contender("other-build", problem, against=OURS, in_other_build=True)
        everyone = [
            Contender(OURS, problem, against=baseline),
            *cell.beside,
            *([other] if self.other_build else []),
            *peers,
            *(Contender(arch, problem, against=older, arch=arch) for arch in self.archs),
            *(self._forced(name, problem, baseline) for name in _suiting(problem, forced_kernels)),
        ]
        return [contender for contender in everyone if contender.name not in self.skipped]

    def _forced(self, kernel: str, problem: Problem, baseline: str) -> Contender:
        return Contender(
            f"new:{kernel}" if self.kernels else kernel,
            problem,
            against=baseline,
            kernel=None if _is_backward(kernel) else kernel,
            backward_kernel=kernel if _is_backward(kernel) else None,
            kernels=self.kernels,
        )

    def measure(self, jobs: list[tuple[str, Cell]]) -> Iterator[Record]:
        """The worker's task. Only the process that calls this loads PyTorch."""
        other = OtherBuild(self.other_build) if self.other_build else None
        from .worker import work

        return work(jobs, self, other)


def _is_backward(kernel: str) -> bool:
    return "_backward_" in kernel


def _suiting(problem: Problem, kernels: list[str]) -> list[str]:
    """The kernels of the measured passes; backward ones only of the narrowest dim that fits."""
    forward = [name for name in kernels if not _is_backward(name) and not problem.backward_only]
    dims = {
        name: int(dim[1])
        for name in kernels
        if problem.training and _is_backward(name) and (dim := re.search(r"_d(\d+)", name))
    }
    narrowest = min((dim for dim in dims.values() if dim >= problem.dim), default=None)
    return forward + [name for name, dim in dims.items() if dim == narrowest]
