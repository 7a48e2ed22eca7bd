"""The gradients of the operators, and of direct calls.

A call is launched first, and its results are then tied to its inputs, as PyTorch's own operators
do it. So one formula serves eager calls, the compiler and each level of `torch.func`.
"""

from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd import Function

from . import _operators
from ._backward import differentiate
from ._options import PUBLIC_NAMES, Options, from_arguments, refuse_tangents, without_gradient

Results = tuple[Any, ...]


def _single_level(function: type[Function]) -> Callable[..., Results]:
    """`function.apply`, without the Python that would hand it over to `torch.func`."""
    return cast(Callable[..., Results], super(Function, function).apply)  # type: ignore[misc]


class Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, results: Results, scalars: Options, names: list[str], *inputs: Tensor
    ) -> Results:
        """`inputs` are Q, K, V and the options in `names`."""
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results, *inputs)
        ctx.scalars, ctx.names = scalars, names
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Results:
        for name, is_wanted in zip(ctx.names, ctx.needs_input_grad[6:], strict=True):
            if is_wanted and name != "sinks":
                raise NotImplementedError(without_gradient(PUBLIC_NAMES[name]))
        out, lse, q, k, v, *tensors = ctx.saved_tensors
        options = ctx.scalars | dict(zip(ctx.names, tensors, strict=True))
        dout = out.new_zeros(()).expand_as(out) if dout is None else dout
        dq, dk, dv, dsinks = differentiate((q, k, v, out, lse, dout), dlse, options)
        others = [dsinks if name == "sinks" else None for name in ctx.names]
        return None, None, None, dq, dk, dv, *others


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
        weights = lses.clamp(min=torch.finfo(lses.dtype).min).softmax(0).masked_fill(is_empty, 0)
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
    results: Results, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> Results:
    scalars = dict(options)
    # In one order, since a checkpoint's second pass may take the other way to a launch.
    names = sorted([name for name, value in scalars.items() if isinstance(value, Tensor)])
    return _apply_attention(results, scalars, names, q, k, v, *map(scalars.pop, names))


def _register(operator: OpOverload, record: Callable[..., Results] | str) -> None:
    """`record` takes the results and the arguments; a string says why there is no gradient."""

    def kernel(keys: torch.DispatchKeySet, *arguments: Any) -> Results:
        refuse_tangents(*arguments)
        needs_gradient = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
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


_register(
    _operators.attention,
    lambda results, q, k, v, *rest: record_attention(results, q, k, v, from_arguments(rest)),
)
_register(
    _operators.append_and_attend, "appending to a cache has no backward pass: use torch.no_grad()"
)
_register(_operators.attention_backward, _single_level(Gradients))
_register(_operators.merge, lambda results, outs, lses: _apply_merge(results, *outs, *lses))
