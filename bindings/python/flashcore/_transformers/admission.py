"""Judges a model as it loads, by what its code does. No model is known by name.

transformers lets any model load with a registered implementation, and has no hook to object.
"""

import functools
import inspect
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from transformers import PreTrainedModel

from . import NAME

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_WIDEST_HEAD = 256
_HEAD_DIMS = ("head_dim", "qk_head_dim", "v_head_dim", "attention_head_size")
# What a model's eager function may depend on besides Q, K, V and the mask, since `layer.attend`
# does the same with it. A module's `sinks` come as `s_aux`.
_PARAMETERS = {"scaling", "dropout", "softcap", "sliding_window", "position_bias", "is_causal"}
_UNSUPPORTED_KEYWORDS = {"block_indices"}


@functools.cache
def watch_loading() -> None:
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def choosing(model: Any, requested_attention: str | None, is_init_check: bool = False) -> Any:
        if requested_attention == NAME:
            # Its family may have been asked about before it was imported.
            _family_expects_back_ends.cache_clear()
            for table in _layer_tables(type(model)):
                table.setdefault(NAME, table["eager"])
            if not is_init_check:
                _judge(model)
        return choose(model, requested_attention, is_init_check)

    @functools.wraps(finish)
    def finishing(model: Any) -> None:
        if model.config._attn_implementation == NAME:
            _judge(model)
        finish(model)

    PreTrainedModel.get_correct_attn_implementation = choosing
    PreTrainedModel.post_init = finishing


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def expects_back_ends(source: str) -> bool:
    """Whether the models beside the Python module `source` were written for more than eager
    attention. Only then do they cope with a bool mask, and set `is_causal` with care."""
    return _family_expects_back_ends(_family(source))


@functools.cache
def _family_expects_back_ends(family: str) -> bool:
    models = (cls for cls in _subclasses(PreTrainedModel) if _family(cls.__module__) == family)
    return all(
        (cls._supports_sdpa or cls._supports_flash_attn or cls._supports_flex_attn)
        and not _layer_tables(cls)
        for cls in models
    )


def _judge(model: Any) -> None:
    calls = {cls: _interface_calls(cls) for cls in set(map(type, model.modules()))}
    layers = [layer for layer in model.modules() if calls[type(layer)]]
    for layer in layers:
        config = getattr(layer, "config", model.config)
        uses_ours = config is model.config or config._attn_implementation == NAME
        if uses_ours and (reason := _beyond_the_kernels(layer, calls[type(layer)])):
            raise _refusal(model, f"{type(layer).__name__} {reason}")
    own = [type(layer) for layer in model.modules() if "Attention" in type(layer).__name__]
    if layers or not own or _is_part_of_another(model):
        return
    reason = f"{own[0].__name__} computes attention by its own code"
    if any(_follows_the_setting(cls) for cls in own):
        raise _refusal(model, reason)
    warnings.warn(f"{NAME} has no effect on {type(model).__name__}: {reason}", stacklevel=2)


def _refusal(model: Any, reason: str) -> ValueError:
    instead = "sdpa" if model._supports_sdpa else "eager"
    return ValueError(
        f'{type(model).__name__} cannot use attn_implementation="{NAME}": {reason}. '
        f'Load it with attn_implementation="{instead}".'
    )


def _beyond_the_kernels(layer: torch.nn.Module, methods: list[FunctionType]) -> str | None:
    for name in _HEAD_DIMS:
        if isinstance(dim := getattr(layer, name, None), int) and dim > _WIDEST_HEAD:
            return f"has heads of {dim} dims, and FlashCore's go up to {_WIDEST_HEAD}"
    for method in methods:
        needs = _keyword_names(method.__code__) & _UNSUPPORTED_KEYWORDS
        for name in method.__code__.co_names:
            if "eager" in name and inspect.isfunction(eager := method.__globals__.get(name)):
                parameters = list(inspect.signature(eager).parameters.values())[5:]
                needs |= {p.name for p in parameters if p.kind != p.VAR_KEYWORD} - _PARAMETERS
        if needs:
            return f"needs {', '.join(sorted(needs))}, which FlashCore does not take"
    return None


def _keyword_names(code: CodeType) -> set[str]:
    """Python keeps the keywords of a call among a function's constants, alone or as a tuple."""
    groups = (value if isinstance(value, tuple) else (value,) for value in code.co_consts)
    return {name for group in groups for name in group if isinstance(name, str)}


def _interface_calls(cls: type) -> list[FunctionType]:
    """The methods of a layer that look up the chosen implementation."""
    members = (member for base in _own_bases(cls) for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return [m for m in methods if inspect.isfunction(m) and _INTERFACE in m.__code__.co_names]


def _follows_the_setting(cls: type) -> bool:
    """Whether code beside this class asks for the implementation's masks, or picks layers by it."""
    functions = (value for value in _globals(cls) if inspect.isfunction(value))
    builds_masks = any(f.__module__ == "transformers.masking_utils" for f in functions)
    return builds_masks or bool(_layer_tables(cls))


def _layer_tables(cls: type) -> list[dict[str, type]]:
    """Older models pick a layer's class from a dict, in which our name would be a `KeyError`."""
    tables = (value for value in _globals(cls) if type(value) is dict)
    return [table for table in tables if isinstance(table.get("eager"), type)]


def _globals(cls: type) -> Iterator[Any]:
    """Those of the files that define a class and its bases."""
    for base in _own_bases(cls):
        if base.__module__ in sys.modules:
            yield from list(vars(sys.modules[base.__module__]).values())


def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base not in PreTrainedModel.__mro__]


def _is_part_of_another(model: Any) -> bool:
    """Whether another model is building this one, and will be judged with it."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(isinstance(owner, PreTrainedModel) and owner is not model for owner in owners)


def _family(source: str) -> str:
    return source.rpartition(".")[0] or source


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
