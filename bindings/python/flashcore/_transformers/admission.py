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
_MASKING = "transformers.masking_utils"
_WIDEST_HEAD = 512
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
                requested_attention = _judge(model)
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


def _judge(model: Any) -> str:
    """The implementation that the model goes on with."""
    whole, chosen = _outermost(model), NAME
    methods = {cls: _methods(cls) for cls in set(map(type, model.modules()))}
    callers = {
        cls: [m for m in own if _INTERFACE in m.__code__.co_names] for cls, own in methods.items()
    }
    for layer in model.modules():
        if not callers[type(layer)]:
            continue
        config = getattr(layer, "config", model.config)
        is_ours = chosen == NAME if config is model.config else config._attn_implementation == NAME
        if is_ours and (need := _beyond_the_kernels(layer, callers[type(layer)])):
            reason = f"{type(layer).__name__} {need}"
            if config is whole.config or config is whole.config.get_text_config():
                raise _refusal(whole, reason)
            # A side part, such as an image tokenizer, does not keep the rest from FlashCore.
            config._attn_implementation_internal = _alternative(model)
            chosen = _alternative(model) if config is model.config else chosen
            warnings.warn(f'{reason}, so it uses "{_alternative(model)}"', stacklevel=2)
    if model is whole and not any(callers.values()):
        _judge_own_code(model, methods)
    return chosen


def _judge_own_code(model: Any, methods: dict[Any, list[FunctionType]]) -> None:
    """For a model in which no layer would call FlashCore."""
    own = min((cls.__name__ for cls in methods if "Attention" in cls.__name__), default=None)
    if own is None:
        return
    reason = f"{own} computes attention by its own code"
    for cls, functions in methods.items():
        used = [f.__globals__.get(name) for f in functions for name in f.__code__.co_names]
        asks_for_masks = any(getattr(v, "__module__", None) == _MASKING for v in used)
        if any(map(_is_layer_table, used)) or (
            asks_for_masks and not expects_back_ends(cls.__module__)
        ):
            raise _refusal(model, reason)
    warnings.warn(f"{NAME} has no effect on {type(model).__name__}: {reason}", stacklevel=2)


def _refusal(model: Any, reason: str) -> ValueError:
    return ValueError(
        f'{type(model).__name__} cannot use attn_implementation="{NAME}": {reason}. '
        f'Load it with attn_implementation="{_alternative(model)}".'
    )


def _alternative(model: Any) -> str:
    return "sdpa" if model._supports_sdpa else "eager"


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


def _methods(cls: type) -> list[FunctionType]:
    members = (member for base in _own_bases(cls) for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return [method for method in methods if inspect.isfunction(method)]


def _layer_tables(cls: type) -> list[dict[str, type]]:
    """Those in the files that define a class and its bases."""
    files = (sys.modules.get(base.__module__) for base in _own_bases(cls))
    values = (value for file in files if file for value in list(vars(file).values()))
    return list(filter(_is_layer_table, values))


def _is_layer_table(value: object) -> bool:
    """Older models pick a layer's class from a dict, in which our name would be a `KeyError`."""
    return type(value) is dict and isinstance(value.get("eager"), type)


def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base not in PreTrainedModel.__mro__]


def _outermost(model: Any) -> Any:
    """The model that is building or switching this one as a part of itself, or else this one."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    models = [each for each in owners if isinstance(each, PreTrainedModel)]
    return [model, *(each for each in models if "config" in vars(each))][-1]


def _family(source: str) -> str:
    return source.rpartition(".")[0] or source


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
