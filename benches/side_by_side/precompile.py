"""Fills the driver's cache from several processes, since one compiles a kernel at a time."""

import ctypes
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Starting a process takes about as long as compiling two kernels.
LEAST_SHARE = 2


@contextmanager
def precompiling(files: list[Path]) -> Iterator[None]:
    """Compiles PTX files while the body runs. Whoever loads one later meets any error in it."""
    count = min(len(files) // LEAST_SHARE, len(os.sched_getaffinity(0)))
    context = multiprocessing.get_context("spawn")
    helpers = [context.Process(target=_compile, args=(files[i::count],)) for i in range(count)]
    for helper in helpers:
        helper.start()
    yield
    for helper in helpers:
        helper.join()


def _compile(files: list[Path]) -> None:
    driver, context, module = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxSetCurrent(context)
    for file in files:
        driver.cuModuleLoadData(ctypes.byref(module), file.read_bytes())
