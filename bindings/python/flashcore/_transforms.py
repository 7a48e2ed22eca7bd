"""The operators under `torch.vmap` and `torch.func.functionalize`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functionaltensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from . import _operators
from ._options import Append, from_arguments

Mapped = tuple[Sequence[Tensor], Sequence[int | None]]
"""The results, and the dim in which each is mapped."""


def append_and_attend(
    q: Tensor, k: Tensor, v: Tensor, append: Append, keywords: dict[str, Any]
) -> Any:
    """Calls the operator. The compiler can undo its writes unaided, but `functionalize` cannot."""
    operator = _operators.append_and_attend
    if torch.compiler.is_compiling() or not any(map(is_functionaltensor, (q, k, v, *append[:2]))):
        return operator(q, k, v, *append, **keywords)
    from torch._higher_order_ops.auto_functionalize import auto_functionalized

    results: Any = auto_functionalized(operator, q=q, k=k, v=v, **append._asdict(), **keywords)
    out, lse, new_k, new_v = results
    k.copy_(new_k)
    v.copy_(new_v)
    return out, lse


def _one_by_one(operator: OpOverload, info: Any, dims: tuple[Any, ...], *arguments: Any) -> Mapped:
    def call(index: int) -> Any:
        picked = tree_map(
            lambda x, dim: x if dim is None else x.select(dim, index), arguments, dims
        )
        return operator(*picked)

    calls = [call(index) for index in range(info.batch_size)]
    return tuple(map(torch.stack, zip(*calls, strict=True))), (0,) * len(calls[0])


def _in_the_batch(
    operator: OpOverload, inputs: int, info: Any, dims: tuple[Any, ...], *arguments: Any
) -> Mapped:
    """One launch, if only the first `inputs` arguments have a batch dim. They have it in front."""
    options = from_arguments(arguments[inputs:])
    if options.get("dropout") or any(isinstance(value, Tensor) for value in options.values()):
        return _one_by_one(operator, info, dims, *arguments)
    size = info.batch_size
    stacked: list[Any] = [
        x if x is None else x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(arguments[:inputs], dims, strict=False)
    ]
    results = operator(*(x if x is None else x.flatten(0, 1) for x in stacked), *arguments[inputs:])
    # The gradient of the sinks, of which there are none, is the only vector.
    unfolded = [x if x.ndim == 1 else x.unflatten(0, stacked[0].shape[:2]) for x in results]
    return tuple(unfolded), tuple(None if x.ndim == 1 else 0 for x in results)


def _appending(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Mapped:
    if None in dims[1:3]:
        raise ValueError("under vmap, appending needs k and v caches that are mapped too")
    return _one_by_one(_operators.append_and_attend, info, dims, *arguments)


_RULES: dict[OpOverload, Callable[..., Mapped]] = {
    _operators.attention: partial(_in_the_batch, _operators.attention, 3),
    _operators.attention_backward: partial(_in_the_batch, _operators.attention_backward, 7),
    _operators.append_and_attend: _appending,
    _operators.merge: partial(_one_by_one, _operators.merge),
}
for _operator, _rule in _RULES.items():
    torch.library.register_vmap(_operator, _rule, lib=_operators.library)
