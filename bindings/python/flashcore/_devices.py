"""The native devices, each opened on its first use."""

import os

from ._native import Device

CPU = -1


class _Devices(dict[int, Device]):
    def __missing__(self, index: int) -> Device:
        if index == CPU:
            raise ValueError(
                "the tensors are on cpu, and FlashCore runs only on NVIDIA GPUs: move them with "
                ".cuda(), or use torch.nn.functional.scaled_dot_product_attention"
            )
        # Threads that race here all get the one that is kept, and with it the loaded kernels.
        return self.setdefault(index, tuned(Device.gpu(index)))


# By `Tensor.get_device()`. Only the tests put a simulator under `CPU`.
opened = _Devices()


def is_hopper(index: int) -> bool:
    """Whether the device of this `Tensor.get_device()` runs Hopper's kernels."""
    return any(name.startswith("hopper") for name in opened[index].kernel_names())


def tuned(device: Device) -> Device:
    """The device with the kernels and the tuning table that the environment names."""
    if folder := os.environ.get("FLASHCORE_KERNELS"):
        device = device.with_kernels(folder)
    if table := os.environ.get("FLASHCORE_TUNING"):
        device = device.with_tuning(table)
    return device
