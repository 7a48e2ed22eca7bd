"""The native device, and PyTorch's current stream, for a tensor."""

import os

import torch
from torch import Tensor

from ._native import Device

CPU = -1

# By `Tensor.get_device()`. Only the tests put a simulator under `CPU`.
opened: dict[int, Device] = {}


def device_and_stream(tensor: Tensor) -> tuple[Device, int]:
    index = tensor.get_device()
    device = opened.get(index)
    if device is None:
        if not tensor.is_cuda:
            raise ValueError(
                f"the tensors are on {tensor.device}, and FlashCore runs only on NVIDIA GPUs: move "
                "them with .cuda(), or use torch.nn.functional.scaled_dot_product_attention"
            )
        device = gpu(index)
    # `torch.cuda.current_stream` costs as much as a launch. PyTorch's compiler uses this too.
    return device, 0 if index == CPU else torch._C._cuda_getCurrentRawStream(index)


def gpu(index: int) -> Device:
    # Threads that race here all get the one that is kept, and with it the loaded kernels.
    return opened.get(index) or opened.setdefault(index, tuned(Device.gpu(index)))


def tuned(device: Device) -> Device:
    """The device with the kernels and the tuning table that the environment names."""
    if folder := os.environ.get("FLASHCORE_KERNELS"):
        device = device.with_kernels(folder)
    if table := os.environ.get("FLASHCORE_TUNING"):
        device = device.with_tuning(table)
    return device
