"""What depends on whether a call has FP8 tensors."""

import torch
from torch import Tensor

from ._options import Options

E4M3 = torch.float8_e4m3fn
DESCALES = ("q_descale", "k_descale", "v_descale")


def out_dtype(q: Tensor, options: Options) -> torch.dtype:
    return (options.get("out_dtype") or torch.bfloat16) if q.dtype == E4M3 else q.dtype


def dim_multiple(k: Tensor, options: Options) -> int:
    """Kernels move rows 16 bytes at a time."""
    return 16 if k.dtype == E4M3 or options.get("quantize") else 8


def refuse_fp8(what: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype == E4M3:
            raise NotImplementedError(f"{name} is {E4M3}, and {what}")
