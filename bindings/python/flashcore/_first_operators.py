"""The operators of version 0.1, which programs exported with it call. Each calls a current one."""

from typing import Any

from torch import Tensor

from . import _operators
from ._operators import APPEND, BACKWARD_INPUTS, library

_OPTIONS = (
    "float? scale, bool causal, SymInt? window_left, SymInt? window_right, float? softcap, "
    "Tensor? alibi_slopes, float dropout_p, bool deterministic, bool heads_first, bool top_left, "
    "Tensor? sinks, Tensor? mask, Tensor? bias, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, Tensor? seqused_k, Tensor? block_table, "
    "Tensor? cache_batch_idx, Tensor? left_padding, SymInt? splits, Tensor? dropout_state"
)
_NAMES = [parameter.split()[1] for parameter in _OPTIONS.split(", ")]


def _keywords(values: tuple[Any, ...]) -> dict[str, Any]:
    given = dict(zip(_NAMES, values, strict=False))
    sides = given.pop("window_left"), given.pop("window_right")
    given["window"] = [-1 if side is None else side for side in sides]
    given["alignment"] = "top_left" if given.pop("top_left") else "bottom_right"
    given["dropout"] = given.pop("dropout_p")
    return given


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    return _operators.attention(q, k, v, **_keywords(rest))


def _append_and_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    return _operators.append_and_attend(q, k, v, *rest[len(_NAMES) :], **_keywords(rest))


def _backward(*given: Any) -> Any:
    return _operators.attention_backward(*given[:6], None, **_keywords(given[6:]))


for _schema, _function in {
    f"forward(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)": _forward,
    f"append_and_forward(Tensor q, Tensor(a!) k, Tensor(b!) v, {_OPTIONS}, {APPEND})"
    " -> (Tensor, Tensor)": _append_and_forward,
    f"backward({BACKWARD_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)": _backward,
}.items():
    library.impl(library.define(_schema), _function, "CompositeImplicitAutograd")
