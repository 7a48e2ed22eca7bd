"""Measures cells on the GPU, in a process of its own."""

import platform
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

import flashcore
from flashcore import _hooks, precompile

from . import peers
from .cells import Cell, Contender
from .heat import Heat, on_gpu
from .lineup import Lineup
from .other_build import OtherBuild
from .report import Record
from .timing import race


def work(
    jobs: list[tuple[str, Cell]], lineup: Lineup, other: OtherBuild | None
) -> Iterator[Record]:
    """Yields a description of the machine, and then the results of each (method, cell)."""
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no GPU; without one, only --redraw works")
    absent = peers.absent(lineup.peers)
    lineup = replace(lineup, peers=[peer for peer in lineup.peers if peer not in absent])
    forced_kernels = lineup.matching(_kernel_names(lineup))
    if lineup.kernels:
        # A kernel that does not compile fails in its own cells.
        with suppress(RuntimeError):
            precompile._compile(forced_kernels, lineup.kernels)
    yield describe_machine() | {"absent": absent}
    for method, cell in jobs:
        if other:
            other.begin(method)
        yield measure(lineup.contenders(cell, forced_kernels), on_gpu(method), lineup.rounds, other)
        torch.cuda.empty_cache()


def _kernel_names(lineup: Lineup) -> list[str]:
    if not (lineup.kernel_patterns or lineup.kernels):
        return []
    return _hooks.kernel_names(lineup.kernels) + _hooks.backward_kernel_names(lineup.kernels)


def measure(
    racing: list[Contender], heat: Heat, rounds: int, other: OtherBuild | None = None
) -> Record:
    """Races the contenders, and checks what each computed while it was being measured."""
    hosts = {c.name: other if other and c.in_other_build else heat for c in racing}
    ready = [contender.name for contender in racing if hosts[contender.name].enter(contender)]
    samplers = {name: SimpleNamespace(sample=partial(hosts[name].sample, name)) for name in ready}
    medians = race(samplers, rounds)
    return {c.name: hosts[c.name].result(c, medians.get(c.name)) for c in racing}


def describe_machine() -> Record:
    return {
        "card": torch.cuda.get_device_name(0),
        "driver": _output_of(
            "nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"
        ),
        "python": platform.python_version(),
        "pytorch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "flashcore": flashcore.__version__,
        "commit": _commit(),
    }


def _commit() -> str | None:
    """From the file that a bundle has, or else from git."""
    root = Path(__file__).resolve().parents[2]
    if (root / "COMMIT").exists():
        return (root / "COMMIT").read_text().strip()
    return _output_of("git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12")


def _output_of(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
