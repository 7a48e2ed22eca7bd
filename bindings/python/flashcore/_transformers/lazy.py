"""A mask that is a tensor to whoever looks at it, and a `Pattern` until somebody does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .pattern import Pattern

# What can be answered without the elements. Much of it is what `torch.compile` asks of an input.
_METHODS = (
    "__hash__ __len__ _is_view dim get_device is_complex is_conj is_contiguous is_floating_point "
    "is_inference is_neg ndimension numel size storage_offset stride untyped_storage"
)
_ELEMENT_PROPERTIES = ("H", "T", "data", "imag", "mH", "mT", "real")
_METADATA = [getattr(Tensor, name) for name in _METHODS.split()]
_READERS = [getattr(Tensor, name).__get__ for name in _ELEMENT_PROPERTIES]


class LazyMask(Tensor):
    """A (batch, 1, queries, keys) mask with no memory of its own.

    Any operation on its elements acts on `filled`, which is computed for it. That tensor may have
    been edited since, in place or through a view, so from then on it alone counts.
    """

    pattern: Pattern
    filled: Tensor | None
    found: tuple[object, Tensor, Pattern] | None
    """A layer, the `position_ids` or `cu_seq_lens_q` that it was given, and what they made."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_property = func.__name__ in ("__get__", "__set__")
        if func in _METADATA or (is_property and func not in _READERS):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        mask = args[0] if args else None
        # Checkpointing and device maps pass every argument of a layer through these.
        if func in (Tensor.detach, Tensor.to) and isinstance(mask, cls) and mask.filled is None:
            moved = func(torch.empty(0, dtype=mask.dtype, device=mask.device), *args[1:], **kwargs)
            if moved.dtype == mask.dtype and not kwargs.get("copy"):
                if moved.device == mask.device:
                    return mask
                return lazy_mask(mask.pattern.to(moved.device), mask.dtype, moved.device)
        args, kwargs = tree_map_only(LazyMask, fill, (args, kwargs))
        return func(*args, **kwargs)


def lazy_mask(pattern: Pattern, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Bool, or of a float type and then additive."""
    shape = (pattern.batch, 1, pattern.queries, pattern.keys)
    mask = torch.zeros((), dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
    mask.pattern, mask.filled, mask.found = pattern, None, None
    return mask


def fill(mask: LazyMask) -> Tensor:
    if mask.filled is None:
        mask.filled = dense_mask(mask.pattern, mask.dtype, mask.device)
    return mask.filled


def dense_mask(pattern: Pattern, dtype: torch.dtype, device: torch.device) -> Tensor:
    visible = pattern.dense(device)
    if dtype == torch.bool:
        return visible
    return torch.zeros((), dtype=dtype, device=device).where(visible, torch.finfo(dtype).min)
