"""Routes PyTorch's own attention to FlashCore."""

import sys
from collections import Counter
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import torch.nn.attention
from typing_extensions import Self

from .overrides import Overrides

NAME = "FLASHCORE"

_attention: Any = torch.nn.attention
_HAS_REGISTRY = hasattr(_attention, "register_flash_attention_impl")


class Fallback(NamedTuple):
    """A call that went to PyTorch."""

    caller: str
    """The file and line of the nearest caller outside PyTorch."""
    reason: str


class TorchPatch:
    """What `patch_torch` returns. Compiled code is counted as it is traced, not as it runs.

    Attributes:
        routed: How many calls FlashCore has computed.
        fallbacks: How many went to PyTorch, for each caller and reason.
    """

    def __init__(self) -> None:
        self.routed = 0
        self.fallbacks = Counter[Fallback]()

    def remove(self) -> None:
        """Ends this patch. PyTorch is as it was once every patch has ended."""
        if self in _patches:
            _patches.remove(self)
            if not _patches:
                _undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


_patches: list[TorchPatch] = []
_undo = ExitStack()


def patch_torch() -> TorchPatch:
    """Makes FlashCore compute PyTorch's attention, at once and in every thread.

    That covers `scaled_dot_product_attention`, `nn.MultiheadAttention`, `nn.Transformer` and
    `varlen_attn`. Compiled code is compiled anew. A call that FlashCore does not support goes to
    PyTorch as before, and is noted in the result's `fallbacks`.

    Returns:
        The patch. Its `remove` undoes it, as does leaving a `with` block on it.
    """
    if _HAS_REGISTRY:
        if (previous := _attention.current_flash_attention_impl()) != NAME:
            _attention.activate_flash_attention_impl(NAME)
            _undo.callback(_deactivate, previous)
    elif not _patches:
        _undo.callback(_override().remove)
    patch = TorchPatch()
    _patches.append(patch)
    return patch


def _override() -> Overrides:
    # The flash operators have had their present results since the registry came.
    return Overrides(_note, with_flash_operators=_HAS_REGISTRY)


def _deactivate(previous: str | None) -> None:
    if not hasattr(_attention, "restore_flash_attention_impl"):
        # The registry of PyTorch 2.10 keeps every implementation in force, and cannot undo one.
        registry = _attention._registry
        registry._FLASH_ATTENTION_HANDLES.pop(NAME).remove()
        if registry._FLASH_ATTENTION_ACTIVE == NAME:
            registry._FLASH_ATTENTION_ACTIVE = previous
    elif _attention.current_flash_attention_impl() == NAME:
        _attention.restore_flash_attention_impl()
        if previous is not None:
            _attention.activate_flash_attention_impl(previous)


def _note(reason: str | None) -> None:
    for patch in _patches:
        if reason is None:
            patch.routed += 1
        else:
            patch.fallbacks[Fallback(_caller(), reason)] += 1


def _caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("flashcore", "torch"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "PyTorch"


if _HAS_REGISTRY:
    _attention.register_flash_attention_impl(NAME, register_fn=_override)
