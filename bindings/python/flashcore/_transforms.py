"""The operators under `torch.vmap` and `torch.func.functionalize`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functionaltensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from . import _operators
from ._options import from_arguments

Mapped = tuple[Sequence[Tensor], Sequence[int | None]] | tuple[None, None]
"""The results, and the dim in which each is mapped."""


def call_writer(operator: OpOverload, *arguments: Any, **keywords: Any) -> Any:
    """Calls an operator that writes to caches. The compiler can undo the writes unaided, but
    `functionalize` cannot."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if torch.compiler.is_compiling() or not any(map(is_functionaltensor, tensors)):
        return operator(*arguments, **keywords)
    from torch._higher_order_ops.auto_functionalize import auto_functionalized

    names = (formal.name for formal in operator._schema.arguments)
    named = dict(zip(names, arguments, strict=False))
    outputs: Any = auto_functionalized(operator, **named, **keywords)
    for cache, written in zip(arguments[_operators.CACHES[operator]], outputs[-2:], strict=True):
        cache.copy_(written)
    return outputs[:-2]


def _one_by_one(operator: OpOverload, info: Any, dims: tuple[Any, ...], *arguments: Any) -> Mapped:
    def call(index: int) -> Any:
        picked = tree_map(
            lambda x, dim: x if dim is None else x.select(dim, index), arguments, dims
        )
        return operator(*picked)

    calls = [call(index) for index in range(info.batch_size)]
    if not operator._schema.returns:
        return None, None
    return tuple(map(torch.stack, zip(*calls, strict=True))), (0,) * len(calls[0])


def _in_the_batch(
    operator: OpOverload, inputs: int, info: Any, dims: tuple[Any, ...], *arguments: Any
) -> Mapped:
    """One launch, if only the first `inputs` arguments have a batch dim. They have it in front."""
    options = from_arguments(arguments[inputs:])
    if options.get("dropout") or any(isinstance(x, Tensor) for x in tree_leaves(options)):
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


def _writing(operator: OpOverload, info: Any, dims: tuple[Any, ...], *arguments: Any) -> Mapped:
    if None in dims[_operators.CACHES[operator]]:
        raise ValueError("under vmap, writing needs k and v caches that are mapped too")
    return _one_by_one(operator, info, dims, *arguments)


def _listing(*_: Any) -> Mapped:
    """PyTorch's dispatcher would not see the mapped dim in an optional list of tensors."""
    raise NotImplementedError("make_block_mask cannot be mapped over masks: pass them as mask")


_RULES: dict[OpOverload, Callable[..., Mapped]] = {
    _operators.attention: partial(_in_the_batch, _operators.attention, 3),
    _operators.attention_backward: partial(_in_the_batch, _operators.attention_backward, 7),
    _operators.backward_with_dbias: partial(_one_by_one, _operators.backward_with_dbias),
    **{writer: partial(_writing, writer) for writer in _operators.CACHES},
    _operators.list_mask: _listing,
    _operators.merge: partial(_one_by_one, _operators.merge),
}
for _operator, _rule in _RULES.items():
    torch.library.register_vmap(_operator, _rule, lib=_operators.library)
