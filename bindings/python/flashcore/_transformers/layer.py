"""The attention function that a model's layers call."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import attention
from .._sdpa import autocast, mask_or_bias
from . import NAME, packing
from .admission import expects_back_ends
from .documents import number_tokens
from .lazy import LazyMask
from .pattern import Pattern

_HALVES = (torch.float16, torch.bfloat16)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, seq, dim) and returns (batch, seq, heads, dim), with no weights."""
    _refuse_unsupported(others)
    query, key, value = autocast(query, key, value)
    q, k, v = (tensor.transpose(1, 2) for tensor in _as_kernels_take(module, query, key, value))
    keywords = {
        "scale": scaling,
        "softcap": softcap or None,
        "sinks": None if s_aux is None else s_aux.float(),
        "dropout": float(dropout),
        "deterministic": bool(others.get("deterministic")),
    }

    pattern, lazy = None, None
    if attention_mask is None:
        pattern = _pattern_of_flags(module, q, k, is_causal, sliding_window)
    elif isinstance(attention_mask, LazyMask) and _is_described(attention_mask, q, k):
        pattern, lazy, attention_mask = attention_mask.pattern, attention_mask, None
    elif isinstance(attention_mask, LazyMask):
        attention_mask = attention_mask[...]
    mask, bias = mask_or_bias(attention_mask, q)
    if position_bias is not None:
        if position_bias.stride(-1) > 1:
            # T5's has the heads innermost, and the kernels would read it an element at a time.
            position_bias = position_bias.contiguous()
        _, bias = mask_or_bias(position_bias if bias is None else position_bias + bias, q)
    if others.get("indices") is not None:
        mask = _both(mask, _selected(others["indices"], k.shape[1]))

    if pattern is None:
        out = _attend_by_mask(q, k, v, mask, bias, others, keywords)
    else:
        has_lengths = others.get("cu_seq_lens_q") is not None
        if has_lengths and mask is None and bias is None and packing.lengths_suffice(pattern, lazy):
            used = pattern.keys if lazy is None else pattern.keys_in_use()
            out = _attend_by_lengths(q, k[:, :used], v[:, :used], pattern, others, keywords)
        elif has_lengths and not packing.is_self_attention(pattern):
            mask = _both(mask, pattern.dense(q.device))
            out = _attend_by_mask(q, k, v, mask, bias, others, keywords)
        else:
            pattern = packing.with_documents(pattern, len(q), module, lazy, others)
            out = _attend_by_pattern(q, k, v, pattern, mask, bias, keywords)
    return out.to(value.dtype).contiguous(), None


def _attend_by_pattern(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    mask: Tensor | None,
    bias: Tensor | None,
    keywords: dict[str, Any],
) -> Tensor:
    used = pattern.keys_in_use()
    if used != pattern.keys:
        k, v, mask, bias = k[:, :used], v[:, :used], _cut(mask, used), _cut(bias, used)
    is_plain = mask is None and bias is None
    documents = pattern.documents
    if is_plain and pattern.kept is None and documents is not None and documents.fits(q):
        return documents.attend(q, k, v, pattern.first_key(), **pattern.band(), **keywords)
    placement = pattern.keywords(len(q), may_skip_keys=is_plain and not keywords["dropout"])
    mask = _both(mask, placement.pop("mask", None))
    out: Tensor = attention(q, k, v, mask=mask, bias=bias, **placement, **keywords)
    return out


def _attend_by_lengths(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    others: dict[str, Any],
    keywords: dict[str, Any],
) -> Tensor:
    batch, queries = q.shape[:2]
    starts_q, starts_k = packing.given_lengths(others)
    # Tokens past the last document form one more, or their output would not be written.
    bounds_q = bounds_k = pad(starts_q, (0, 1), value=batch * queries)
    if starts_k is not starts_q:
        bounds_k = torch.cat([starts_k, starts_k[-1:] + bounds_q[-2:].diff()])
    out = attention(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        cu_seqlens_q=bounds_q,
        cu_seqlens_k=bounds_k,
        max_seqlen_q=others.get("max_length_q"),
        max_seqlen_k=others.get("max_length_k"),
        **pattern.band(),
        **keywords,
    )
    return out.unflatten(0, (batch, queries))  # type: ignore[no-any-return]


def _attend_by_mask(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    others: dict[str, Any],
    keywords: dict[str, Any],
) -> Tensor:
    """Whoever made the mask has said what `position_ids` mean, so only given lengths add to it."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    if others.get("cu_seq_lens_q") is not None:
        starts_q, starts_k = packing.given_lengths(others)
        of_query = number_tokens(starts_q, batch, queries)
        of_key = number_tokens(starts_k, batch, keys)
        mask = _both(mask, of_query[:, None, :, None] == of_key[:, None, None])
    used = None
    if queries == 1 and mask is not None and mask.shape[3] == keys > 0:
        # The slots of a static cache that lie past the last visible one need not be read.
        counts = torch.arange(1, keys + 1, dtype=torch.int32, device=q.device)
        used = (mask * counts).amax((1, 2, 3)).expand(batch)
    out: Tensor = attention(q, k, v, mask=mask, bias=bias, seqused_k=used, **keywords)
    return out


def _is_described(mask: LazyMask, q: Tensor, k: Tensor) -> bool:
    pattern = mask.pattern
    return mask.filled is None and pattern.queries == q.shape[1] and pattern.keys == k.shape[1]


def _pattern_of_flags(
    module: torch.nn.Module, q: Tensor, k: Tensor, is_causal: bool | None, window: int | None
) -> Pattern:
    """Without a mask, eager attention hides nothing, and other back ends go by a layer's flags."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    if is_causal is None and not _has_sound_flags(module):
        return Pattern(batch, queries, keys, queries)
    causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    # Several queries start at the first slot, even of a longer cache; a single one is last.
    end = keys if queries == 1 and causal else queries
    # An encoder may give a pair of widths that only flash attention follows, and eager does not.
    reach = None if window is None or isinstance(window, tuple | list) else window - 1
    return Pattern(batch, queries, keys, end, causal, reach)


def _has_sound_flags(module: torch.nn.Module) -> bool:
    """Nothing tests the flags of a model that runs only on eager attention. And some encoders of
    transformers were copied from decoders, `is_causal` and all; they have no place in a cache."""
    source = type(module).__module__
    is_encoder = source.startswith("transformers.") and not hasattr(module, "layer_idx")
    return not is_encoder and expects_back_ends(source)


def _selected(indices: Tensor, keys: int) -> Tensor:
    """The mask of a sparse layer's (batch, [heads,] queries, count) keys; -1 is none."""
    indices = indices if indices.ndim == 4 else indices[:, None]
    indices = indices.where((indices >= 0) & (indices < keys), keys).long()
    nothing = indices.new_zeros((*indices.shape[:3], keys + 1), dtype=torch.bool)
    return nothing.scatter(3, indices, True)[..., :keys]


def _both(mask: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if mask is None else mask if other is None else mask & other


def _cut(scores: Tensor | None, keys: int) -> Tensor | None:
    return None if scores is None else scores[..., :keys]


def _as_kernels_take(module: torch.nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
    """A 16-bit model may widen Q, K or V on the way, and learned queries have no batch."""
    q, k, v = tensors
    if q.dtype == k.dtype == v.dtype and q.dtype in _HALVES and q.shape[0] == k.shape[0]:
        return tensors
    dtypes = [tensor.dtype for tensor in (v, *module.parameters())]
    dtype = next((dtype for dtype in dtypes if dtype in _HALVES), v.dtype)
    batch = max(q.shape[0], k.shape[0])
    return tuple(tensor.to(dtype).expand(batch, -1, -1, -1) for tensor in tensors)


def _refuse_unsupported(others: dict[str, Any]) -> None:
    unsupported = [name for name in ("head_mask", "block_indices") if others.get(name) is not None]
    if type(others.get("cache")).__name__ == "PagedAttentionCache":
        unsupported.append("continuous batching's cache")
    if unsupported:
        raise NotImplementedError(
            f'{NAME} does not support {unsupported[0]}: use attn_implementation="sdpa"'
        )
    if others.get("output_attentions"):
        warnings.warn(f'{NAME} returns no attention weights; "eager" does', stacklevel=2)
