"""The operators' work: launches on real tensors, copying those that the kernels cannot read."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from . import _native
from ._devices import opened
from ._fp8 import dim_multiple, out_dtype, refuse_fp8
from ._options import Append, Options

DIM_MULTIPLE = 8

BackwardInputs = tuple[Tensor, ...]
"""Q, K, V, the output, the LSE and the output's gradient."""

Buffers = tuple[Tensor | None, ...]
"""For the gradients of Q, K, V, the sinks and the bias."""

NO_BUFFERS = (None,) * 5


def empty_results(q: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The output and the LSE, laid out as the native module does it."""
    *batch, rows, heads, dim = q.shape
    dtype = out_dtype(q, options)
    if dim == v.shape[-1]:
        out = torch.empty_like(q, dtype=dtype)
    else:
        out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)
    if options.get("heads_first"):
        rows, heads = heads, rows
    return out, q.new_empty((*batch, heads, rows), dtype=torch.float32)


def forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, append: Append | None
) -> tuple[Tensor, Tensor | None]:
    multiple = dim_multiple(k, options)
    usable = partial(_usable, multiple=multiple)
    if q.shape[-1] % multiple == v.shape[-1] % multiple == 0:
        with suppress(_native.LayoutError):
            return _native.forward(opened, False, q, k, v, options, append, None, True)[:2]
    # Padding would hide these mismatches from the library's own checks.
    require_same_dim(q=q, k=k)
    if append:
        require_same_dim(k_cache=k, k=append.k_new)
        require_same_dim(v_cache=v, v=append.v_new)
        if append.rotary_cos is not None and 2 * append.rotary_cos.shape[-1] > q.shape[-1]:
            raise ValueError(f"rotary_cos covers more than the head dim of {q.shape[-1]}")
        append = append._replace(k_new=usable(append.k_new), v_new=usable(append.v_new))
    options = _with_unpadded_scale(q, options, multiple)
    if (qv := options.get("qv")) is not None:
        require_same_dim(qv=qv, v=v)
        options = {**options, "qv": usable(qv)}

    out, _ = empty_results(q, v, options)
    if options.get("seqused_q") is not None:
        out.zero_()
    usable_k, usable_v, usable_out = usable(k), usable(v), usable(out)
    _, lse, _ = _native.forward(
        opened, False, usable(q), usable_k, usable_v, options, append, usable_out, True
    )
    _copy_back(usable_out, out)
    if append:
        _copy_back(usable_k, k)
        _copy_back(usable_v, v)
    return out, lse


def empty_gradients(
    q: Tensor, k: Tensor, v: Tensor, options: Options, bias_gradient: bool = False
) -> tuple[Tensor, ...]:
    """Three laid out as their inputs are. That of the sinks has no elements if there are none."""
    sinks, bias = options.get("sinks"), options.get("bias")
    dsinks = q.new_empty((0,) if sinks is None else sinks.shape, dtype=torch.float32)
    dbias = [bias.new_empty(bias.shape)] if bias_gradient and bias is not None else []
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), dsinks, *dbias


def backward(
    inputs: BackwardInputs, dlse: Tensor | None, options: Options, bias_gradient: bool = False
) -> tuple[Tensor, ...]:
    q, k, v, out, lse, dout = inputs
    # Only now, since a compiler traces the backward pass of calls that never take it.
    refuse_fp8("FP8 has no backward pass", q=q, k=k, v=v)
    try:
        dq, dk, dv, dsinks, dbias = _native.backward(
            opened, False, inputs, dlse, options, NO_BUFFERS, bias_gradient
        )
    except _native.LayoutError:
        require_same_dim(q=q, k=k)
        dq, dk, dv, _ = empty_gradients(q, k, v, options)
        inputs = (_usable(q), _usable(k), _usable(v), _usable(out), lse, _usable(dout))
        buffers = (_usable(dq), _usable(dk), _usable(dv), None, None)
        options = _with_unpadded_scale(q, options)
        *copies, dsinks, dbias = _native.backward(
            opened, False, inputs, dlse, options, buffers, bias_gradient
        )
        for copy, gradient in zip(copies, (dq, dk, dv), strict=True):
            _copy_back(copy, gradient)
    gradients = dq, dk, dv, lse.new_empty(0) if dsinks is None else dsinks
    return gradients if dbias is None else (*gradients, dbias)


def empty_merged(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = empty_merged(outs, lses)
    usable_out = _usable(out)
    _native.merge(opened, [_usable(part) for part in outs], lses, usable_out, lse)
    _copy_back(usable_out, out)
    return out, lse


def write_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> None:
    require_same_dim(k_cache=k_cache, k=k)
    require_same_dim(v_cache=v_cache, v=v)
    usable = partial(_usable, multiple=dim_multiple(k_cache, {}))
    usable_k, usable_v, descales = usable(k_cache), usable(v_cache), (k_descale, v_descale)
    _native.write_cache(opened, False, usable(k), usable(v), usable_k, usable_v, slots, descales)
    _copy_back(usable_k, k_cache)
    _copy_back(usable_v, v_cache)


def require_same_dim(**tensors: Tensor) -> None:
    dims = {name: tensor.shape[-1] for name, tensor in tensors.items()}
    if len(set(dims.values())) > 1:
        raise ValueError(f"head dims must be equal, but they are {dims}")


def _with_unpadded_scale(q: Tensor, options: Options, multiple: int = DIM_MULTIPLE) -> Options:
    dims = [x.shape[-1] for x in (q, options.get("qv")) if x is not None]
    if options.get("scale") is None and any(dim % multiple for dim in dims):
        return {**options, "scale": sum(dims) ** -0.5}
    return options


def _usable(tensor: Tensor, multiple: int = DIM_MULTIPLE) -> Tensor:
    """The tensor itself if it has aligned rows, or else a copy with rows padded by zeros."""
    if _native.has_aligned_rows(tensor) and tensor.shape[-1] % multiple == 0:
        return tensor
    *leading, dim = tensor.shape
    padding = -dim % multiple
    copy = (tensor.new_zeros if padding else tensor.new_empty)((*leading, dim + padding))
    copy[..., :dim] = tensor
    return copy


def _copy_back(usable: Tensor, original: Tensor) -> None:
    if usable is not original:
        original.copy_(usable[..., : original.shape[-1]])
