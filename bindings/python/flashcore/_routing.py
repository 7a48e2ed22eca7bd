"""What decides between the two ways to a launch, and what both passes check on the second.

A direct call goes straight to the native module. PyTorch's dispatcher costs more than a small
launch, so an operator is called only when something watches, or when the native module refuses the
arguments as they are. They are then converted, or refused for good.
"""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ._options import Append, Options, require_tensor

REFUSALS = (TypeError, ValueError, NotImplementedError)

DENSE = ("batch", "seq", "heads", "dim")
HEADS_FIRST = ("batch", "heads", "seq", "dim")
PACKED = ("total", "heads", "dim")
PAGED = ("pages", "page_size", "heads", "dim")


def is_watched() -> object:
    """Whether a compiler, a tracer, a mode or a transform needs to see the call."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
    )


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on the tensor goes into a CUDA graph, so that the host cannot wait for it."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def require_rank(name: str, tensor: Tensor, layout: tuple[str, ...]) -> None:
    if require_tensor(name, tensor).ndim != len(layout):
        dims = ", ".join(layout)
        raise ValueError(f"{name} must be ({dims}), but its shape is {tuple(tensor.shape)}")


def require_inputs(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    dense = HEADS_FIRST if options.get("heads_first") else DENSE
    cache = dense if options.get("block_table") is None else PAGED
    queries = dense if options.get("cu_seqlens_q") is None else PACKED
    require_rank("q", q, queries)
    if (qv := options.get("qv")) is not None:
        require_rank("qv", qv, queries)
    for name, tensor in (("k", k), ("v", v)):
        require_rank(name, tensor, cache if options.get("cu_seqlens_k") is None else PACKED)


def require_new_rows(append: Append, options: Options) -> None:
    layout = DENSE if options.get("cu_seqlens_k_new") is None else PACKED
    require_rank("the new k", append.k_new, layout)
    require_rank("the new v", append.v_new, layout)
    if append.rotary_cos is not None or append.rotary_sin is not None:
        require_tensor("rotary_cos", append.rotary_cos)
        require_tensor("rotary_sin", append.rotary_sin)


def require_buffer(
    name: str,
    buffer: Tensor,
    model: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype | None = None,
) -> None:
    """`Tensor.copy_` would broadcast, convert or move a result without a word."""
    dtype = dtype or model.dtype
    if require_tensor(name, buffer).dtype != dtype:
        raise TypeError(f"{name} is {buffer.dtype}; it must be {dtype}")
    if buffer.shape != shape or buffer.device != model.device:
        raise ValueError(
            f"{name} has shape {tuple(buffer.shape)} on {buffer.device}; "
            f"it must have {tuple(shape)} on {model.device}"
        )
