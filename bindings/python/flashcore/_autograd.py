"""The gradients of the operators, and of direct calls.

A call is launched first, and its results are then tied to its inputs, as PyTorch's own operators
do it. So one formula serves eager calls, the compiler and each level of `torch.func`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd.function import Function, _SingleLevelFunction

from . import _operators
from ._backward import differentiate
from ._merge import part_weights
from ._options import (
    PUBLIC_NAMES,
    TENSOR_OPTIONS,
    Options,
    from_arguments,
    refuse_tangents,
    without_gradient,
)

Results = tuple[Any, ...]


def _single_level(function: type[Function]) -> Callable[..., Results]:
    """`function.apply`, without the base class that would hand it over to `torch.func`."""
    names = "forward", "backward", "_compiled_autograd_key"
    methods = {name: staticmethod(getattr(function, name)) for name in names}
    twin: Any = type(function.__name__, (_SingleLevelFunction,), methods)
    return cast(Callable[..., Results], twin.apply)


class Attention(Function):
    """An eager step of a small model spends more time here than on the GPU, so little is done for
    what a call lacks."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor) -> Any:
        """`inputs` are Q, K, V and the options in `ctx.names`, which `ctx.options` lacks."""
        out, lse, return_lse, ctx.options, ctx.names = call
        ctx.save_for_backward(out, lse, *inputs)
        if not return_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> Results:
        out, lse, q, k, v, *tensors = ctx.saved_tensors
        inputs = q, k, v, out, lse, out.new_zeros(()).expand_as(out) if dout is None else dout
        if not tensors:
            return None, *differentiate(inputs, dlse, ctx.options)[:3]
        wanted = dict(zip(ctx.names, ctx.needs_input_grad[4:], strict=True))
        for name, is_wanted in wanted.items():
            if is_wanted and name not in ("sinks", "bias"):
                raise NotImplementedError(without_gradient(PUBLIC_NAMES[name]))
        options = ctx.options | dict(zip(ctx.names, tensors, strict=True))
        *dqkv, dsinks, dbias = differentiate(
            inputs, dlse, options, bias_gradient=wanted.get("bias", False)
        )
        return None, *dqkv, *map({"sinks": dsinks, "bias": dbias}.get, ctx.names)


class Merge(Function):
    @staticmethod
    def forward(ctx: Any, results: Results, *parts: Tensor) -> Results:
        """`parts` are the outputs, and then the LSEs."""
        ctx.save_for_backward(*parts)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> Results:
        parts = ctx.saved_tensors
        outs, lses = parts[: len(parts) // 2], torch.stack(parts[len(parts) // 2 :])
        # A part that saw no key has no weight, whatever its output and `dlse` hold.
        is_empty = lses == -torch.inf
        weights = part_weights(lses, is_empty)
        wide_dout = dout.float()
        pulls = torch.stack([(wide_dout * out).sum(-1).mT for out in outs]).masked_fill(is_empty, 0)
        dlses = (weights * (pulls - (weights * pulls).sum(0) + dlse)).masked_fill(is_empty, 0)
        douts = [(weight.mT.unsqueeze(-1) * wide_dout).to(dout.dtype) for weight in weights]
        return None, *douts, *dlses.unbind()


class Gradients(Function):
    @staticmethod
    def forward(ctx: Any, results: Results, *inputs: Any) -> Results:
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError("FlashCore computes no gradients of its gradients")


_apply_attention, _apply_merge = _single_level(Attention), _single_level(Merge)


def record_attention(
    out: Tensor,
    lse: Tensor | None,
    return_lse: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
) -> Any:
    """Returns what `attention` does. Keeps `options`, which must not change afterwards."""
    if TENSOR_OPTIONS.isdisjoint(options):
        return _apply_attention((out, lse, return_lse, options, ()), q, k, v)
    # Tensors are saved as such, for PyTorch's hooks and its check that they are unchanged. Their
    # order is fixed, since a checkpoint's second pass may take the other way to a launch.
    rest = dict(options)
    names = sorted([name for name in TENSOR_OPTIONS.intersection(rest) if rest[name] is not None])
    return _apply_attention((out, lse, return_lse, rest, names), q, k, v, *map(rest.pop, names))


def _any_requires_grad(values: Sequence[object]) -> bool:
    return any(
        x.requires_grad if isinstance(x, Tensor) else isinstance(x, list) and _any_requires_grad(x)
        for x in values
    )


def _register(operator: OpOverload, record: Callable[..., Results] | str) -> None:
    """`record` takes the results and the arguments; a string says why there is no gradient."""

    def kernel(keys: torch.DispatchKeySet, *arguments: Any) -> Results:
        refuse_tangents(*arguments)
        needs_gradient = torch.is_grad_enabled() and _any_requires_grad(arguments)
        if needs_gradient and isinstance(record, str):
            raise NotImplementedError(record)
        with torch._C._AutoDispatchBelowAutograd():
            results: Results = operator.redispatch(
                keys & torch._C._after_autograd_keyset, *arguments
            )
        if not needs_gradient or isinstance(record, str):
            return results
        with enable_single_level_autograd_function():
            return record(results, *arguments)

    _operators.library.impl(operator, kernel, "Autograd", with_keyset=True)


def _record_operator(results: Results, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    out, lse = results
    return record_attention(out, lse, True, q, k, v, from_arguments(rest))


_register(_operators.attention, _record_operator)
_register(
    _operators.append_and_attend, "appending to a cache has no backward pass: use torch.no_grad()"
)
_register(_operators.write_cache, "write_cache has no backward pass: use torch.no_grad()")
_register(_operators.attention_backward, _single_level(Gradients))
_register(_operators.backward_with_dbias, _single_level(Gradients))
_register(_operators.merge, lambda results, outs, lses: _apply_merge(results, *outs, *lses))
