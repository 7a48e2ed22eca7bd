"""The options of a call, declared once.

The keywords of `attention` and `attention_backward`, the operators' schemas and the conversions all
come from `Options`. A new one is a line here and a line in `src/options.rs`.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from . import _native

Indices = Annotated[Tensor | None, "of any integer type, with any strides"]
Window = tuple[int | None, int | None]


class BlockMask(NamedTuple):
    """What `make_block_mask` returns. Its fields are private to one version of FlashCore."""

    storage: Tensor
    extent: Tensor
    """Has no elements. Its sizes carry the shape through whatever handles tensors."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(batch or 1, heads or 1, seq_q, seq_k)."""
        return tuple(self.extent.shape[:4])


class Options(TypedDict, total=False):
    """All that decides a result, besides Q, K and V. `None` is the same as leaving one out.

    Compiled programs pass these by position, so a new one goes at the end.
    """

    scale: float | None
    causal: bool | None
    alignment: Literal["bottom_right", "top_left"] | None
    window: Window | None
    softcap: float | None
    heads_first: bool | None
    dropout: float | None
    dropout_state: Tensor | None
    deterministic: bool | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None
    bias: Tensor | None
    cu_seqlens_q: Indices
    cu_seqlens_k: Indices
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    seqused_k: Indices
    block_table: Indices
    cache_batch_idx: Indices
    left_padding: Indices
    splits: int | None
    kernel: str | None
    backward_kernel: str | None
    seqused_q: Indices
    attention_chunk: int | None
    tree_mask: Tensor | None
    sm_margin: int | None
    cu_seqlens_k_new: Indices
    rotary_seqlens: Indices
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    out_dtype: torch.dtype | None
    quantize: bool | None
    qv: Tensor | None
    key_indices: Indices
    block_mask: BlockMask | None


class Append(NamedTuple):
    """Keys and values to write into the caches first, and the rotary embedding of them and Q."""

    k_new: Tensor
    v_new: Tensor
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_interleaved: bool = False


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    return value


def require_integers(name: str, value: object) -> Tensor:
    indices = require_tensor(name, value)
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"{name} is {indices.dtype}; it must hold integers")
    return indices


def _indices(name: str, value: object) -> Tensor:
    indices = require_integers(name, value)
    if indices.element_size() > 4:
        # Narrowing could wrap a number that is out of range, and means "none", into the range.
        indices = indices.long().clamp(-(2**31), 2**31 - 1)
    return indices.to(torch.int32).contiguous()


def integer(name: str, value: Any) -> int:
    # The compiler cannot trace `operator.index` on a tensor, which NumPy's integers are to it, and
    # on a dynamic size it would pin the present value.
    if not isinstance(value, (int, torch.SymInt)) and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, (int, torch.SymInt)):
        return cast(int, value)
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def _real(name: str, value: Any) -> float:
    if isinstance(value, Tensor):
        refuse_tangents(value)
        if value.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(without_gradient(name))
    elif not isinstance(value, (int, float)) and not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    return value


def _dtype(name: str, value: object) -> torch.dtype:
    if not isinstance(value, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, not {value!r}")
    return value


def _window(name: str, value: Any) -> tuple[int, int]:
    try:
        left, right = value
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be (left, right), not {value!r}") from None
    left, right = (integer(name, -1 if side is None else side) for side in (left, right))
    return left, right


def _block_mask(name: str, value: object) -> list[Tensor]:
    if not isinstance(value, BlockMask):
        kind = f"{type(value).__module__}.{type(value).__name__}"
        raise TypeError(f"{name} must come from make_block_mask, but is a {kind}")
    return [value.storage, value.extent]


def refuse_tangents(*values: object) -> None:
    if forward_ad._current_level < 0:
        return
    for value in tree_leaves(values):
        if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise NotImplementedError("FlashCore has no forward mode: use reverse-mode autograd")


def without_gradient(name: str) -> str:
    return f"{name} needs a gradient, which FlashCore does not compute: detach it"


# For each annotation: its type in a schema, and what converts a caller's value to that.
_KINDS: dict[object, tuple[str, Callable[[str, Any], object]]] = {
    bool | None: ("bool", lambda name, value: bool(value)),
    int | None: ("SymInt", integer),
    float | None: ("float", _real),
    str | None: ("str", _text),
    Literal["bottom_right", "top_left"] | None: ("str", _text),
    Window | None: ("SymInt[]", _window),
    torch.dtype | None: ("ScalarType", _dtype),
    Tensor | None: ("Tensor", require_tensor),
    Indices: ("Tensor", _indices),
    BlockMask | None: ("Tensor[]", _block_mask),
}
_DECLARED = {
    name: _KINDS[hint] for name, hint in get_type_hints(Options, include_extras=True).items()
}
if _unmatched := set(_DECLARED) ^ set(_native.option_names()):
    raise ImportError(f"only one of _options.py and options.rs declares {sorted(_unmatched)}")

# Inductor passes an operator's keywords through a function that has a `kernel` of its own.
_ARGUMENTS = {name: name for name in _DECLARED} | {"kernel": "forward_kernel"}
SCHEMA = ", ".join(f"{kind}? {_ARGUMENTS[name]}=None" for name, (kind, _) in _DECLARED.items())
TENSOR_OPTIONS = frozenset(name for name, (kind, _) in _DECLARED.items() if kind == "Tensor")
PUBLIC_NAMES = {name: _native.public_name(name) for name in _DECLARED}
_CONVERSIONS = {name: convert for name, (_, convert) in _DECLARED.items()}


def converted(options: Mapping[str, object]) -> dict[str, Any]:
    """The options that are given, as an operator's keywords."""
    for name in options:
        if name not in _CONVERSIONS:
            raise TypeError(f"unexpected keyword {name!r}; there are {', '.join(_CONVERSIONS)}")
    return {
        _ARGUMENTS[name]: _CONVERSIONS[name](PUBLIC_NAMES[name], value)
        for name, value in options.items()
        if value is not None
    }


def from_arguments(values: tuple[Any, ...]) -> Options:
    """The options among an operator's arguments. PyTorch leaves out the last ones if `None`."""
    named = zip(_DECLARED, values, strict=False)
    options = {name: value for name, value in named if value is not None}
    if "window" in options:
        options["window"] = tuple(options["window"])
    if "block_mask" in options:
        options["block_mask"] = BlockMask(*options["block_mask"])
    return cast(Options, options)
