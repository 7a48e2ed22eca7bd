"""The verdict on one model type.

The model runs in float32 with only its attention in float16. Rounding then stays far below what a
wrong mask does, and a control with wrong masks shows that for each model. A last run, all in
float16, must not fail.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from transformers import AttentionInterface

from . import tiny

NAME = "rust_attention"
TOLERANCE = 0.01
"""Of the largest error in any result, as a share of that result's largest value."""
SEEDS = 3
"""Rounding can tip a model's choice of experts or boxes. A wrong mask fails with every seed."""
FAILURES = ("wrong", "crashed")
_DECODE = "and decode"

Record = dict[str, Any]
Wrapper = Callable[..., tuple[Tensor, Any]]


def judge(model_type: str, device: str) -> Record:
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            cls = tiny.model_class(model_type)
            default = transformers.CONFIG_MAPPING[model_type]()
        except Exception as error:
            return {"verdict": "not built", "why": _brief(error)}
        # At its real width, since a tiny model's heads are never too wide.
        try:
            with torch.device("meta"):
                tiny.build(cls, tiny.shrunk(default, tiny.DEPTH), NAME)
        except Exception as error:
            if refusal := _refusal(error):
                return {"class": cls.__name__} | refusal
        reasons = []
        for sizes in tiny.RECIPES:
            try:
                config = tiny.shrunk(default, sizes)
                if tiny.count_weights(cls, config) > tiny.MOST_WEIGHTS:
                    raise MemoryError("too many weights")
                eager = tiny.build(cls, config, "eager")
                tiny.randomize(eager, seed=0)
                variants = _runnable_variants(eager)
            except Exception as error:
                reasons.append(_brief(error))
                continue
            # Inputs were tried on the CPU, where an index out of range does no lasting harm.
            eager = eager.to(device)
            return {"class": cls.__name__} | _compare(cls, config, eager, variants)
        return {"verdict": "not built", "why": reasons[0]}


def _compare(cls: Any, config: Any, eager: Any, variants: Record) -> Record:
    try:
        ours = tiny.build(cls, config, NAME).to(eager.device)
        calls: list[bool] = []
        record = _best_of_seeds(eager, ours, variants, calls)
        if max(record["errors"].values()) > TOLERANCE:
            # In a few models it is eager attention that is at fault, and differs from the default.
            default = tiny.build(cls, config, None).to(eager.device)
            tiny.randomize(default, seed=0)
            errors = _best_of_seeds(default, ours, variants, [])["errors"]
            verdict = (
                "wrong" if max(errors.values()) > TOLERANCE else "matches sdpa, as eager does not"
            )
            return {"verdict": verdict, "errors": record["errors"], "errors_from_sdpa": errors}
        if not calls:
            return {"verdict": "unaffected"} | record
        record["dense_mask"] = any(calls)
        inputs = list(variants.values())[-1]
        with _wrapping_attention(_with_wrong_mask):
            control = _run(eager, inputs)
        record["control"] = _distance(control, _run(eager, inputs))
        if _succeeds(eager.half(), inputs) and not _is_finite(_run(ours.half(), inputs)):
            raise FloatingPointError("a result in float16 is not finite")
    except Exception as error:
        return _refusal(error) or {"verdict": "crashed", "why": _brief(error)}
    return {"verdict": "matches" if record["control"] > 2 * TOLERANCE else "inconclusive"} | record


def _best_of_seeds(reference: Any, ours: Any, variants: Record, calls: list[bool]) -> Record:
    for seed in range(SEEDS):
        if seed:
            tiny.randomize(reference, seed)
        ours.load_state_dict(reference.state_dict())
        errors = {name: _error(reference, ours, inputs, calls) for name, inputs in variants.items()}
        if max(errors.values()) <= TOLERANCE:
            break
    return {"errors": errors, "seed": seed}


def _refusal(error: Exception) -> Record | None:
    is_ours = isinstance(error, ValueError) and f'use attn_implementation="{NAME}"' in str(error)
    return {"verdict": "refused", "why": str(error)} if is_ours else None


def _runnable_variants(eager: Any) -> Record:
    """The first inputs that eager attention runs, in each way of padding that it runs."""
    failure: Exception = LookupError("no known input fits")
    for inputs in tiny.candidate_inputs(eager):
        try:
            if not _is_finite(_run(eager, inputs)):
                raise FloatingPointError("eager attention gives no finite result")
        except Exception as error:
            failure = error
            continue
        if _succeeds(eager, inputs | {_DECODE: True}):
            inputs[_DECODE] = True
        variants = tiny.paddings(eager, inputs).items()
        return {name: each for name, each in variants if each is inputs or _succeeds(eager, each)}
    raise failure


def _error(eager: Any, ours: Any, inputs: Record, calls: list[bool]) -> float:
    """Adds to `calls`, for each one of FlashCore, whether it was given a dense mask."""

    def in_half(attend: Wrapper, module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if module.config._attn_implementation != NAME:
            return attend(module, *args, **kwargs)
        mask = _bound(module, *args, **kwargs)[1]
        calls.append(mask is not None and getattr(mask, "filled", mask) is not None)
        with torch.autocast(ours.device.type, torch.float16):
            return attend(module, *args, **kwargs)[0].float(), None

    with _wrapping_attention(in_half):
        result = _run(ours, inputs)
    error = _distance(result, _run(eager, inputs))
    if error <= TOLERANCE:
        return error
    with _wrapping_attention(_as_ours_may_differ):
        return min(error, _distance(result, _run(eager, inputs)))


def _run(model: Any, inputs: Record) -> list[Tensor]:
    """The results of a forward pass and, if asked, of decoding one more token on its cache."""

    def call(**inputs: Any) -> Any:
        torch.manual_seed(0)
        inputs.pop(_DECODE, None)
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                dtype = model.dtype if value.is_floating_point() else value.dtype
                inputs[name] = value.to(model.device, dtype, copy=True)
        return model(**inputs)

    output = call(**inputs)
    results = tiny.tensors_of(output)
    parts = output.items() if isinstance(output, dict) and _DECODE in inputs else ()
    cache = {name: part for name, part in parts if isinstance(part, transformers.Cache)}
    if cache and "decoder_input_ids" in inputs:
        step = {"decoder_input_ids": inputs["decoder_input_ids"][:, :1]}
        results += tiny.tensors_of(call(**inputs | step | cache))
    elif cache and "input_ids" in inputs:
        step = {"input_ids": inputs["input_ids"][:, :1]}
        if "attention_mask" in inputs:
            step["attention_mask"] = torch.nn.functional.pad(
                inputs["attention_mask"], (0, 1), value=1
            )
        results += tiny.tensors_of(call(**step | cache))
    return results


@contextlib.contextmanager
def _wrapping_attention(wrapper: Wrapper) -> Iterator[None]:
    """Layers call `wrapper(attend, ...)` where they would call `attend(...)`."""
    look_up = AttentionInterface.get_interface

    def wrapped(*arguments: Any) -> Wrapper:
        return functools.partial(wrapper, look_up(*arguments))

    with mock.patch.object(AttentionInterface, "get_interface", wrapped):
        yield


def _bound(*args: Any, **kwargs: Any) -> tuple[list[Any], Tensor | None, Record]:
    """A call's module, Q, K and V, its mask, and its other arguments."""
    named = [kwargs.pop(name) for name in ("query", "key", "value") if name in kwargs]
    return [*args[:4], *named], args[4] if len(args) > 4 else kwargs.pop("attention_mask"), kwargs


def _with_wrong_mask(attend: Wrapper, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    """Drops a mask, or adds a causal one where there is none."""
    (module, q, k, v), mask, others = _bound(*args, **kwargs)
    causal = q.new_full((1, 1, q.shape[2], k.shape[2]), torch.finfo(q.dtype).min).triu(1)
    hides_keys = mask is not None and bool((mask < -1000).any())
    return attend(module, q, k, v, causal * 0 if hides_keys else causal, **others)


def _as_ours_may_differ(attend: Wrapper, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    """Rounds Q, K and V to float16, which counts where scores are huge. And padding on the left
    sees no key: eager attention gives it the mean of all values, and FlashCore zeros."""
    (module, *qkv), mask, others = _bound(*args, **kwargs)
    out, weights = attend(module, *(tensor.half().float() for tensor in qkv), mask, **others)
    if mask is not None and mask.ndim == 4:
        out = out.masked_fill((mask < -1e30).all(3, keepdim=True).transpose(1, 2), 0)
    return out, weights


def _distance(results: list[Tensor], expected: list[Tensor]) -> float:
    worst = 0.0
    for result, exact in zip(results, expected, strict=True):
        # Some results mark entries with the largest or an infinite value.
        counts = exact.abs() < 1e30
        error = (result - exact).where(counts, 0).abs().max().nan_to_num(nan=1e9, posinf=1e9)
        worst = max(worst, float(error / exact.where(counts, 0).abs().max().clamp(min=1e-6)))
    return float(f"{worst:.2g}")


def _is_finite(results: list[Tensor]) -> bool:
    return bool(results) and not any(result.isnan().any() for result in results)


def _succeeds(model: Any, inputs: Record) -> bool:
    try:
        return _is_finite(_run(model, inputs))
    except Exception:
        return False


def _brief(error: Exception) -> str:
    """Without the paths that some messages quote."""
    return re.sub(r"/\S+", "...", f"{type(error).__name__}: {' '.join(str(error).split())}")[:160]
