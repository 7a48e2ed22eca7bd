"""Compiles kernels into the driver's cache, so that no call has to wait for that.

It needs the kind of GPU and the driver that will run them. The driver reads the cache's place from
CUDA_CACHE_PATH, and its limit in bytes from CUDA_CACHE_MAXSIZE.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ._devices import opened
from ._native import Device

__all__: list[str] = []

# Each process has a context on the GPU, and takes as long to start as to compile two kernels.
_MOST_PROCESSES = 16
_LEAST_SHARE = 2


def _compile(names: Sequence[str], folder: str | None = None) -> None:
    """Compiles in new processes, since the driver compiles one kernel at a time in each."""
    count = min(-(-len(names) // _LEAST_SHARE), len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=_load, args=(names[i::count], folder)) for i in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if any(worker.exitcode for worker in workers):
        raise RuntimeError("the driver could not compile every kernel")


def _load(names: Sequence[str], folder: str | None) -> None:
    device = _device(folder)
    for name in names:
        device.load(name)


def _device(folder: str | None = None) -> Device:
    return opened[0] if folder is None else opened[0].with_kernels(folder)


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"no kernel matches {pattern}; --list shows them")
    return [name for name in names if any(fnmatchcase(name, p) for p in patterns or ["*"])]


def _entries(cache: Path) -> dict[Path, os.stat_result]:
    """The driver keeps a file for each module in subfolders, beside an index."""
    return {path: path.stat() for path in cache.glob("*/**/*") if path.is_file()}


def _fill(cache: Path, names: Sequence[str]) -> str:
    """The driver drops entries, or keeps none, without a word. A second round shows that."""
    _compile(names)
    filled = {path: entry.st_mtime_ns for path, entry in _entries(cache).items()}
    if len(filled) >= len(names):
        _compile(names)
        entries = _entries(cache)
        if filled == {path: entry.st_mtime_ns for path, entry in entries.items()}:
            megabytes = sum(entry.st_size for entry in entries.values()) / 1e6
            return f"{len(names)} kernels are in {cache}, which holds {megabytes:.0f} MB"
    raise RuntimeError(
        f"the driver has not kept all {len(names)} kernels in {cache}: see that it is writable "
        "and that CUDA_CACHE_DISABLE is unset, then raise CUDA_CACHE_MAXSIZE or name fewer kernels"
    )


def _main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m flashcore.precompile", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", metavar="PATTERN", help="such as '*bf16*'; by default, all kernels"
    )
    parser.add_argument("--list", action="store_true", help="only print the kernels' names")
    options = parser.parse_args(arguments)
    cache = Path(os.environ.get("CUDA_CACHE_PATH") or Path.home() / ".nv/ComputeCache")
    try:
        names = _matching(_device().all_kernel_names(), options.patterns)
        print("\n".join(names) if options.list else _fill(cache, names))
    except (RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main())
