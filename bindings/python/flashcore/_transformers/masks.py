"""From transformers' request for a mask to a `Pattern`.

The mask is that of eager attention, element for element. Unlike `sdpa`'s, a causal one is never
left out, since that would leave causality to a flag that some models set wrongly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import causal_mask_function, sdpa_mask
from transformers.utils import is_tracing

from .admission import expects_back_ends
from .documents import Documents
from .lazy import dense_mask, lazy_mask
from .pattern import Pattern

# transformers gives the mask as a closure over indices, which `torch.compile` cannot look into. The
# tensor operations that it performs tell which of the library's terms it is made of.
_CAUSAL = "le"
_BIDIRECTIONAL = "ge"
_WINDOW = ("gt", "abs")
_PACKED = "eq"
_CHUNKED = "floordiv"
_CONJUNCTION = ("new_ones", "and", "get", "to", "getitem", "sub")
_KNOWN = (_CAUSAL, _BIDIRECTIONAL, *_WINDOW, _PACKED, _CHUNKED, *_CONJUNCTION)


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **others: Any,
) -> Tensor | None:
    """Takes what transformers' `sdpa_mask` takes. `None` hides nothing."""
    device = torch.device(device)
    no_index = torch.empty(0, dtype=torch.long, device=device)
    may_wait = not is_tracing(no_index)
    pattern = _placed(batch_size, q_length, kv_length, q_offset - kv_offset, device, may_wait)
    terms = [] if use_vmap else _operations(mask_function, no_index)
    band = _band(pattern, terms, local_size)

    if band is None or _CHUNKED in terms or getattr(attention_mask, "ndim", 2) != 2:
        visible = sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        pattern = (pattern if band is None else band)._replace(kept=visible)
    else:
        pattern = _with_documents(band, mask_function, device) if _PACKED in terms else band
        if attention_mask is not None:
            # A negative width cuts. Like any result of `pad`, this is safe from later edits.
            surplus = attention_mask.shape[1] - kv_offset - kv_length
            kept = pad(attention_mask.bool(), (0, -surplus))[:, kv_offset:]
            pattern = pattern.padded(kept, may_wait and not is_tracing(kept))
        if allow_is_bidirectional_skip and _hides_nothing(pattern):
            return None

    # A model that knows only eager attention may add the mask to scores of its own.
    if config is None or expects_back_ends(type(config).__module__):
        dtype = torch.bool
    if _follows_subclasses(no_index):
        return lazy_mask(pattern, dtype, device)
    return dense_mask(pattern, dtype, device)


def _placed(
    batch: int,
    queries: int,
    keys: int,
    first_key: int | Tensor,
    device: torch.device,
    may_wait: bool,
) -> Pattern:
    """A step in a static cache has its place on the device, so that one graph serves all steps."""
    end = first_key + queries
    if isinstance(end, Tensor):
        end = int(end) if may_wait and queries > 1 else end.int().repeat(batch)
    elif queries == 1 and end < keys:
        end = torch.full((batch,), end, dtype=torch.int32, device=device)
    return Pattern(batch, queries, keys, end)


def _with_documents(
    band: Pattern, mask_function: Callable[..., Tensor], device: torch.device
) -> Pattern:
    """A document starts at each token that does not see the one before it."""
    rows = torch.arange(band.batch, device=device)[:, None]
    later = torch.arange(1, band.queries, device=device)[None]
    return band._replace(documents=Documents.starting_at(~mask_function(rows, 0, later, later - 1)))


def _hides_nothing(pattern: Pattern) -> bool:
    is_windowed = pattern.reach is not None and pattern.keys >= pattern.reach
    return (
        not (pattern.causal or is_windowed) and pattern.kept is None and pattern.documents is None
    )


def _band(pattern: Pattern, terms: list[str], local_size: int | None) -> Pattern | None:
    """The band that bounds a mask of these terms, if they are known and the kernels take it."""
    if not all(term in _KNOWN for term in terms):
        return None
    if (local_size is not None) != any(term in (*_WINDOW, _CHUNKED) for term in terms):
        return None
    is_square = pattern.starts_at_first_key() and pattern.queries == pattern.keys
    if _PACKED in terms and _CHUNKED not in terms and not is_square:
        return None
    if _BIDIRECTIONAL in terms:
        return pattern._replace(reach=local_size) if is_square or local_size is None else None
    end = pattern.end
    if _CAUSAL in terms and (isinstance(end, Tensor) or pattern.queries <= end <= pattern.keys):
        # A causal window counts the query's own key.
        return pattern._replace(causal=True, reach=None if local_size is None else local_size - 1)
    return None


class _Recording(TorchFunctionMode):
    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.names.append(func.__name__.strip("_"))
        return func(*args, **(kwargs or {}))


def _operations(mask_function: Callable[..., Tensor], no_index: Tensor) -> list[str]:
    names: list[str] = []
    with _Recording(names):
        mask_function(no_index, no_index, no_index, no_index)
    return names


def _follows_subclasses(fresh: Tensor) -> bool:
    """Among PyTorch's tracers, only `torch.compile`'s does."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return type(fresh) is Tensor and not (torch.compiler.is_compiling() or torch._C._is_tracing())
