"""The launches as PyTorch operators, which is how compilers, modes and transforms see them.

Exported programs name these, so a schema only ever gains arguments, at its end and with defaults.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload

from . import _launch, _listing
from ._options import SCHEMA, Append, from_arguments

library = torch.library.Library("flashcore", "DEF")

BACKWARD_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout"
APPEND = (
    "Tensor k_new, Tensor v_new, Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved"
)


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> OpOverload:
    def checked_fake(*arguments: Any) -> Any:
        # One meta tensor among real ones brings a call here too.
        named = zip(operator._schema.arguments, arguments, strict=False)
        places = [(formal.name, x.device) for formal, x in named if isinstance(x, Tensor)]
        for (first, wanted), (argument, place) in product(places[:1], places):
            if place != wanted:
                raise ValueError(f"{argument} is on {place}; move it to {wanted}, where {first} is")
        return fake(*arguments)

    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = cast(OpOverload, getattr(torch.ops.flashcore, name).default)
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, checked_fake, lib=library)
    return operator


attention = _define(
    f"attention(Tensor q, Tensor k, Tensor v, {SCHEMA}) -> (Tensor, Tensor)",
    lambda q, k, v, *rest: _launch.forward(q, k, v, from_arguments(rest), None),
    lambda q, k, v, *rest: _launch.empty_results(q, v, from_arguments(rest)),
)
append_and_attend = _define(
    f"append_and_attend(Tensor q, Tensor(a!) k, Tensor(b!) v, {APPEND}, {SCHEMA})"
    " -> (Tensor, Tensor)",
    lambda q, k, v, *rest: _launch.forward(q, k, v, from_arguments(rest[5:]), Append(*rest[:5])),
    lambda q, k, v, *rest: _launch.empty_results(q, v, from_arguments(rest[5:])),
)
attention_backward = _define(
    f"attention_backward({BACKWARD_INPUTS}, Tensor? dlse, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *given: _launch.backward(given[:6], given[6], from_arguments(given[7:])),
    lambda q, k, v, *rest: _launch.empty_gradients(q, k, v, from_arguments(rest[4:])),
)
backward_with_dbias = _define(
    f"backward_with_dbias({BACKWARD_INPUTS}, Tensor? dlse, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda *given: _launch.backward(given[:6], given[6], from_arguments(given[7:]), True),
    lambda q, k, v, *rest: _launch.empty_gradients(q, k, v, from_arguments(rest[4:]), True),
)
merge = _define(
    "merge(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)", _launch.merge, _launch.empty_merged
)
write_cache = _define(
    "write_cache(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, "
    "Tensor? k_descale=None, Tensor? v_descale=None) -> ()",
    _launch.write_cache,
    lambda *_: None,
)
list_mask = _define("list_mask(Tensor mask) -> Tensor", _listing.storage, _listing.empty_storage)

CACHES = {append_and_attend: slice(1, 3), write_cache: slice(2, 4)}
"""For each operator that writes to caches: where they are among its arguments."""


def _write_with_negated_views(operator: OpOverload, *arguments: Any) -> Any:
    """PyTorch resolves a lazy negation for the other operators, which write to no argument."""
    resolved = [x.resolve_neg() if isinstance(x, Tensor) else x for x in arguments]
    results = operator(*resolved)
    caches = CACHES[operator]
    for cache, written in zip(arguments[caches], resolved[caches], strict=True):
        if cache.is_neg():
            cache.copy_(written)
    return results


for _writer in CACHES:
    library.impl(_writer, partial(_write_with_negated_views, _writer), "Negative")
