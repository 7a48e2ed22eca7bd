"""Private: redirects the public functions, in every thread, for the tests and the benchmarks."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from . import _devices
from ._native import Device


def simulating(arch: str = "sm_90a") -> AbstractContextManager[None]:
    """Calls on CPU tensors run the kernels in the simulator."""
    return _replacing(_devices.CPU, Device.simulator(arch))


def forcing(
    kernel: str | None = None,
    kernels: str | None = None,
    arch: str | None = None,
    backward_kernel: str | None = None,
) -> AbstractContextManager[None]:
    """Calls use the named kernels, those of a folder, or those of an older architecture."""
    index, device = _current()
    return _replacing(index, _derived(device, kernels, arch).forcing(kernel, backward_kernel))


@contextmanager
def recording_kernels() -> Iterator[list[str]]:
    """Gives a list, to which each call adds the name of its kernel."""
    index, device = _current()
    names: list[str] = []
    with _replacing(index, device.with_log(names)):
        yield names


def kernel_names(kernels: str | None = None) -> list[str]:
    """The shipped kernels that the current device can run, or those of a folder."""
    return _in_folder(_derived(_current()[1], kernels, None).kernel_names(), kernels)


def backward_kernel_names(kernels: str | None = None) -> list[str]:
    """As `kernel_names`, for the backward pass."""
    return _in_folder(_derived(_current()[1], kernels, None).backward_kernel_names(), kernels)


def _in_folder(names: list[str], folder: str | None) -> list[str]:
    return [name for name in names if folder is None or Path(folder, f"{name}.ptx").exists()]


def _current() -> tuple[int, Device]:
    if simulator := _devices.opened.get(_devices.CPU):
        return _devices.CPU, simulator
    index = torch.cuda.current_device()
    return index, _devices.opened[index]


# Kept for good, since a captured graph needs its kernels to stay loaded.
@functools.cache
def _derived(device: Device, kernels: str | None, arch: str | None) -> Device:
    if kernels is not None:
        device = device.with_kernels(kernels)
    return device if arch is None else device.with_arch(arch)


@contextmanager
def _replacing(index: int, device: Device) -> Iterator[None]:
    previous = _devices.opened.get(index)
    _devices.opened[index] = device
    try:
        yield
    finally:
        if previous is None:
            del _devices.opened[index]
        else:
            _devices.opened[index] = previous
