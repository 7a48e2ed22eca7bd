"""The launches as PyTorch operators, which is how autograd and the compiler see them."""

from collections.abc import Callable
from typing import Any, get_type_hints

import torch
from torch import Tensor

from . import _autograd, _launch
from ._options import Append, Options

_SCHEMA_TYPES = {
    bool: "bool",
    float: "float",
    float | None: "float?",
    int | None: "SymInt?",
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
}


def _parameters(record: type) -> str:
    fields = get_type_hints(record).items()
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields)


def _define(
    name: str, parameters: str, real: Callable[..., Any], fake: Callable[..., Any], results: int = 2
) -> None:
    name, returned = f"flashcore::{name}", ", ".join(["Tensor"] * results)
    torch.library.define(name, f"({parameters}) -> ({returned})", tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(name, "default", real)
    torch.library.register_fake(name, fake)


def _forward(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    """`fields` are those of `Options`, and then those of `Append` if there is one."""
    count = len(Options._fields)
    options, append = Options(*fields[:count]), Append(*fields[count:]) if fields[count:] else None
    lse = _launch.empty_lse(q, options)
    return _launch.forward(q, k, v, lse, options, append), lse


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    options = Options(*fields[: len(Options._fields)])
    return _launch.empty_output(q, v), _launch.empty_lse(q, options)


def _backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, *fields: Any
) -> _launch.Gradients:
    return _launch.backward(q, k, v, out, lse, dout, Options(*fields))


def _fake_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, *fields: Any
) -> _launch.Gradients:
    return _launch.empty_gradients(q, k, v, Options(*fields))


_define("forward", f"Tensor q, Tensor k, Tensor v, {_parameters(Options)}", _forward, _fake_forward)
_define(
    "append_and_forward",
    f"Tensor q, Tensor(a!) k, Tensor(b!) v, {_parameters(Options)}, {_parameters(Append)}",
    _forward,
    _fake_forward,
)
_define(
    "backward",
    f"Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, {_parameters(Options)}",
    _backward,
    _fake_backward,
    results=4,
)
_define("merge", "Tensor[] outs, Tensor[] lses", _launch.merge, _launch.empty_merged)
torch.library.register_autograd(
    "flashcore::forward", _autograd.backward, setup_context=_autograd.save
)
torch.library.register_autograd("flashcore::backward", _autograd.second_backward)
torch.library.register_autograd("flashcore::merge", _autograd.merge_backward)

forward = torch.ops.flashcore.forward.default
append_and_forward = torch.ops.flashcore.append_and_forward.default
merge = torch.ops.flashcore.merge.default
