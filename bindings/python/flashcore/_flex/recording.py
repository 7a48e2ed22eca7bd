"""Finds out what a `mask_mod` computes and from which tensors, by watching it on a single score.

A closure can read anything: variables, attributes, tensors that are edited in place. But all that
reaches its result passes through the operations on tensors that it performs. If those are the same
and so are the values of the tensors that they take, the mask is the same.
"""

from collections.abc import Callable
from numbers import Number
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_CONSTANTS = (Number, str, NoneType, EllipsisType, torch.dtype, torch.device, torch.layout)
_METADATA = [getattr(Tensor, name).__get__ for name in ("device", "dtype", "shape")]


class _Step(NamedTuple):
    operation: object
    """The function and its arguments, with numbers in place of tensors."""
    result: Any


class Recording:
    """The operations of a `mask_mod`."""

    def __init__(self, mask_mod: MaskMod, device: torch.device) -> None:
        self._indices = [torch.zeros((), dtype=torch.long, device=device) for _ in range(4)]
        watcher = _Watcher(self._indices, None)
        watcher.watch(mask_mod)
        self._steps = watcher.steps
        self.captured = watcher.captured
        """The tensors that it took from elsewhere."""
        self.reads_batch, self.reads_head = 0 in watcher.read, 1 in watcher.read

    def captured_by(self, mask_mod: MaskMod) -> list[Tensor] | None:
        """What stands in the place of `captured` now, or `None` if the operations differ.

        No operation runs: each is answered with the result that it had.
        """
        watcher = _Watcher(self._indices, self._steps)
        try:
            watcher.watch(mask_mod)
        except _Departure:
            return None
        return watcher.captured


class _Departure(Exception):
    pass


class _Watcher(TorchFunctionMode):
    def __init__(self, indices: list[Tensor], earlier: list[_Step] | None) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.captured: list[Tensor] = []
        self.read: set[int] = set()
        """The numbers of the tensors whose values were used."""
        self._indices, self._earlier = indices, earlier
        self._numbers = {id(index): number for number, index in enumerate(indices)}

    def watch(self, mask_mod: MaskMod) -> None:
        with self:
            result = mask_mod(*self._indices)
        self._step(self._described(result), lambda: None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # `and_masks` makes its first term from the batch index, whose value plays no part in that.
        models = 1 if func.__name__.startswith("new_") or func in _METADATA else 0
        read = self.read.copy()
        model = self._described(args[:models])
        self.read = read
        operation = func, model, self._described(args[models:]), self._described(kwargs)
        return self._step(operation, lambda: func(*args, **(kwargs or {})))

    def _step(self, operation: object, compute: Callable[[], Any]) -> Any:
        if self._earlier is None:
            step = _Step(operation, compute())
        elif (step := self._earlier[len(self.steps)]).operation != operation:
            raise _Departure
        self.steps.append(step)
        for result in [step.result] if type(step.result) is Tensor else tree_leaves(step.result):
            if isinstance(result, Tensor):
                self._numbers.setdefault(id(result), len(self._numbers))
        return step.result

    def _described(self, value: object) -> object:
        """Equal descriptions mean equal values, given equal elements in the captured tensors."""
        if isinstance(value, Tensor):
            if id(value) in self._numbers:
                self.read.add(self._numbers[id(value)])
                return self._numbers[id(value)]
            self._numbers[id(value)] = len(self._numbers)
            self.captured.append(value)
            return value.shape, value.stride(), value.dtype, value.device
        if isinstance(value, (tuple, list)):
            return type(value), *map(self._described, value)
        if isinstance(value, dict):
            return dict, *map(self._described, value.items())
        if isinstance(value, slice):
            return slice, *map(self._described, (value.start, value.stop, value.step))
        # Anything else, such as a NumPy array, may have changed.
        return (type(value), value) if isinstance(value, _CONSTANTS) else object()
