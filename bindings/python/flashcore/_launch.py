"""Allocates results and launches on real tensors, copying those that the kernels cannot read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native
from ._devices import device_and_stream
from ._options import Append, Options

DIM_MULTIPLE = 8

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]


def empty_output(q: Tensor, v: Tensor) -> Tensor:
    """Laid out as Q is, where it has Q's shape."""
    if q.shape[-1] == v.shape[-1]:
        return torch.empty_like(q)
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def empty_lse(q: Tensor, options: Options) -> Tensor:
    *batch, rows, heads, _ = q.shape
    if options.heads_first:
        rows, heads = heads, rows
    return q.new_empty((*batch, heads, rows), dtype=torch.float32)


def forward(
    q: Tensor, k: Tensor, v: Tensor, lse: Tensor | None, options: Options, append: Append | None
) -> Tensor:
    """Returns the output, and fills `lse`."""
    device, stream = device_and_stream(q)
    out = empty_output(q, v)
    try:
        device.forward(stream, q, k, v, out, lse, options, append)
    except _native.LayoutError:
        _forward_on_copies(q, k, v, out, lse, options, append)
    return out


def _forward_on_copies(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    options: Options,
    append: Append | None,
) -> None:
    # Padding would hide these mismatches from the library's own checks.
    require_same_dim(q=q, k=k)
    if append:
        require_same_dim(k_cache=k, k=append.k_new)
        require_same_dim(v_cache=v, v=append.v_new)
        if append.rotary_cos is not None and 2 * append.rotary_cos.shape[-1] > q.shape[-1]:
            raise ValueError(f"rotary_cos covers more than the head dim of {q.shape[-1]}")
        append = append._replace(k_new=_usable(append.k_new), v_new=_usable(append.v_new))
    options = _with_unpadded_scale(q, options)

    device, stream = device_and_stream(q)
    usable_k, usable_v, usable_out = _usable(k), _usable(v), _usable(out)
    device.forward(stream, _usable(q), usable_k, usable_v, usable_out, lse, options, append)
    _copy_back(usable_out, out)
    if append:
        _copy_back(usable_k, k)
        _copy_back(usable_v, v)


def empty_gradients(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Gradients:
    """Each laid out as its input is. That of the sinks has no elements if there are none."""
    heads = (0,) if options.sinks is None else options.sinks.shape
    dsinks = q.new_empty(heads, dtype=torch.float32)
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), dsinks


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, options: Options
) -> Gradients:
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    device, stream = device_and_stream(q)
    dq, dk, dv, dsinks = empty_gradients(q, k, v, options)
    gradients, wanted_dsinks = (dq, dk, dv), None if options.sinks is None else dsinks
    try:
        device.backward(stream, (q, k, v), (out, lse, dout), gradients, wanted_dsinks, options)
    except _native.LayoutError:
        inputs, usable = ([_usable(tensor) for tensor in trio] for trio in ((q, k, v), gradients))
        outputs = (_usable(out), lse, _usable(dout))
        options = _with_unpadded_scale(q, options)
        device.backward(stream, inputs, outputs, usable, wanted_dsinks, options)
        for copy, gradient in zip(usable, gradients, strict=True):
            _copy_back(copy, gradient)
    return dq, dk, dv, dsinks


def empty_merged(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    device, stream = device_and_stream(outs[0])
    out, lse = empty_merged(outs, lses)
    usable_out = _usable(out)
    device.merge(stream, [_usable(part) for part in outs], lses, usable_out, lse)
    _copy_back(usable_out, out)
    return out, lse


def require_same_dim(**tensors: Tensor) -> None:
    dims = {name: tensor.shape[-1] for name, tensor in tensors.items()}
    if len(set(dims.values())) > 1:
        raise ValueError(f"head dims must be equal, but they are {dims}")


def _with_unpadded_scale(q: Tensor, options: Options) -> Options:
    if options.scale is None and q.shape[-1] % DIM_MULTIPLE:
        return options._replace(scale=q.shape[-1] ** -0.5)
    return options


def _usable(tensor: Tensor) -> Tensor:
    """The tensor itself if it has aligned rows, or else a copy with rows padded by zeros."""
    if _native.has_aligned_rows(tensor):
        return tensor
    *leading, dim = tensor.shape
    padding = -dim % DIM_MULTIPLE
    copy = (tensor.new_zeros if padding else tensor.new_empty)((*leading, dim + padding))
    copy[..., :dim] = tensor
    return copy


def _copy_back(usable: Tensor, original: Tensor) -> None:
    if usable is not original:
        original.copy_(usable[..., : original.shape[-1]])
