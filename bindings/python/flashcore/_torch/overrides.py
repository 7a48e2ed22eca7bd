"""Puts FlashCore's operators ahead of PyTorch's kernels in its dispatcher.

Every caller goes through the dispatcher: a name imported before the patch, C++, and a compiler's
trace. No kernel of PyTorch's is replaced, so each stays there for the calls that we refuse.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from .._routing import REFUSALS
from . import operators

Listener = Callable[[str | None], None]
"""Hears of each call: why it went to PyTorch, or `None`."""

_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_CACHE_TAG = "+flashcore"


class Overrides:
    """In force until `remove` is called."""

    def __init__(self, listener: Listener, with_flash_operators: bool) -> None:
        self._listener = listener
        self._undo = ExitStack()
        self._library = torch.library.Library("aten", "IMPL")
        self._undo.callback(self._library._destroy)
        aten = torch.ops.aten
        self._composite(aten.scaled_dot_product_attention, operators.scaled_dot_product_attention)
        self._intercept(aten._native_multi_head_attention, operators.native_multi_head_attention)
        if with_flash_operators:
            self._intercept(aten._flash_attention_forward, operators.flash_attention_forward)
            self._intercept(aten._flash_attention_backward, operators.flash_attention_backward)
        self._recompile()

    def remove(self) -> None:
        self._undo.close()

    def _composite(self, packet: Any, ours: Callable[..., Any]) -> None:
        """For an operator that picks a back end, which happens above autograd."""
        operator: OpOverload = packet.default
        kernel = partial(self._route, ours, partial(operator._op_dk, _COMPOSITE))
        kernel = torch.compiler.disable(kernel)
        # Inference mode skips the autograd keys.
        for key in ("AutogradCUDA", "AutogradCPU", "CUDA", "CPU"):
            self._library.impl(operator, kernel, key)
        # There, compilers ask for the decomposition instead.
        operator.py_impl(_COMPOSITE)(kernel)
        self._undo.callback(operator._dispatch_cache.clear)
        self._undo.callback(operator.py_kernels.pop, _COMPOSITE)

    def _intercept(self, packet: Any, ours: Callable[..., Any]) -> None:
        """For an operator with kernels. `BackendSelect` comes just before those, in every mode."""
        operator: OpOverload = packet.default

        def kernel(keys: DispatchKeySet, *arguments: Any, **keywords: Any) -> Any:
            theirs = partial(operator.redispatch, keys.remove(DispatchKey.BackendSelect))
            return self._route(ours, theirs, *arguments, **keywords)

        self._library.impl(
            operator, torch.compiler.disable(kernel), "BackendSelect", with_keyset=True
        )

    def _route(
        self, ours: Callable[..., Any], theirs: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        try:
            result = ours(*arguments, **keywords)
        except REFUSALS as refusal:
            self._listener(str(refusal))
        else:
            self._listener(None)
            return result
        return theirs(*arguments, **keywords)

    def _recompile(self) -> None:
        """Compiled code has picked its back end, in memory and in the compiler's cache on disk."""
        _forget_compiled_code()
        self._undo.callback(_forget_compiled_code)
        config: Any = import_module("torch.compiler.config")
        if hasattr(config, "cache_key_tag"):
            tag = config.cache_key_tag + _CACHE_TAG
            # In later versions a setting holds for one thread, and the others read the default.
            for holder, name in (
                (config, "cache_key_tag"),
                (config._config["cache_key_tag"], "default"),
            ):
                self._undo.callback(setattr, holder, name, getattr(holder, name))
                setattr(holder, name, tag)


def _forget_compiled_code() -> None:
    """PyTorch 2.6 keeps bare pointers to the compilers of functions that outlive a reset. Only
    `cached_backends` keeps those alive."""
    backends = import_module("torch._dynamo.eval_frame").cached_backends
    kept = dict(backends)
    torch.compiler.reset()
    backends.update(kept)
