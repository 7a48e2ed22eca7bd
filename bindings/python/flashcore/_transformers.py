"""FlashCore as an attention implementation of Hugging Face transformers.

Models get the masks that they get under `sdpa`: a (batch, 1, seq_q, seq_k) tensor that says
everything, or `None` where causality alone does. Models that edit their masks thus keep working.
"""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._attention import attend
from ._options import Options
from ._sdpa import autocast, mask_or_bias

# transformers gives a name that contains "flash" or "sdpa" the treatment of those libraries.
NAME = "rust_attention"

_REFUSED = ("head_mask", "indices", "block_indices", "cache")


def register_transformers() -> None:
    """Makes `attn_implementation="rust_attention"` available to transformers' models."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention)
    # With no mask function of the same name, transformers would drop padding without a word.
    AttentionMaskInterface.register(NAME, make_mask)


class _Band(NamedTuple):
    """A causal window that holds all that a mask keeps, so the tiles outside it can be skipped."""

    used_keys: int
    """A static cache has more slots than this."""
    window_left: int | None
    is_whole_mask: bool
    left_padding: Tensor | None = None
    """For each sequence, if hiding that many keys is all that the mask adds to the band."""


def make_mask(**arguments: Any) -> Tensor | None:
    """The mask of `sdpa`, with its band attached. A tensor computed from it has no band."""
    from transformers.masking_utils import sdpa_mask
    from transformers.utils import is_tracing

    mask: Tensor | None = sdpa_mask(**arguments)
    # Finding the band waits for the device, which pays only for several queries.
    if mask is not None and not is_tracing(mask) and mask.shape[2] > 1:
        first_query = int(arguments.get("q_offset", 0) - arguments.get("kv_offset", 0))
        band = _find_band(mask, first_query, arguments.get("local_size"))
        mask.flashcore_band = band  # type: ignore[attr-defined]
    return mask


def _find_band(mask: Tensor, first_query: int, sliding_window: int | None) -> _Band | None:
    queries, keys = mask.shape[2:]
    if not 0 <= first_query <= keys - queries:
        return None
    window_left = _reach(sliding_window)
    band = mask.new_ones((queries, keys)).tril_(first_query)
    if window_left is not None:
        band.triu_(first_query - window_left)
    if (mask > band).any():
        return None
    found = _Band(first_query + queries, window_left, bool((mask == band).all()))
    if found.is_whole_mask:
        return found
    after_padding = mask.any(2, keepdim=True).cumsum(3) > 0
    if (mask != band & after_padding).any():
        return found
    padding = (~after_padding[..., : found.used_keys]).sum((1, 2, 3), dtype=torch.int32)
    return found._replace(left_padding=padding)


def _reach(sliding_window: int | None) -> int | None:
    """A sliding window counts the query's own key."""
    return None if sliding_window is None else sliding_window - 1


def attention(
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
    q, k, v = (tensor.transpose(1, 2) for tensor in autocast(query, key, value))
    mask, bias = mask_or_bias(attention_mask, q)
    if position_bias is not None:
        _, bias = mask_or_bias(position_bias if bias is None else position_bias + bias, q)
    sinks = None if s_aux is None else s_aux.float()
    options = Options(
        scale=scaling, softcap=softcap or None, dropout=dropout, sinks=sinks, mask=mask, bias=bias
    )

    if attention_mask is None:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        reach = _reach(sliding_window)
        options |= Options(causal=causal, window=(reach, reach))
        if others.get("cu_seq_lens_q") is not None:
            return _attend_packed(q, k, v, options, others), None
        # Several queries start at the first slot, even of a longer cache; a single one is last.
        if q.shape[1] > 1:
            options |= Options(alignment="top_left")
    elif band := getattr(attention_mask, "flashcore_band", None):
        k, v = k[:, : band.used_keys], v[:, : band.used_keys]
        options |= Options(causal=True, window=(band.window_left, None), mask=None)
        if bias is not None:
            options |= Options(bias=bias[..., : band.used_keys])
        # Padding spares the kernel the mask, but keys then count from its end. That would shift a
        # bias, and dropout against a checkpoint's second pass, whose mask may have lost its band.
        if band.left_padding is not None and bias is None and not dropout:
            options |= Options(left_padding=band.left_padding.expand(len(q)).contiguous())
        elif not band.is_whole_mask:
            options |= Options(mask=attention_mask[..., : band.used_keys])
    return attend(q, k, v, options).contiguous(), None


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, options: Options, others: dict[str, Any]
) -> Tensor:
    if options["bias"] is not None:
        raise NotImplementedError(f"{NAME} cannot combine position_bias with cu_seq_lens_q")
    options |= Options(
        cu_seqlens_q=others["cu_seq_lens_q"].int(),
        cu_seqlens_k=others["cu_seq_lens_k"].int(),
        max_seqlen_q=others.get("max_length_q"),
        max_seqlen_k=others.get("max_length_k"),
    )
    out: Tensor = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), options)
    return out.contiguous().view(*q.shape[:3], v.shape[3])


def _refuse_unsupported(others: dict[str, Any]) -> None:
    for name in _REFUSED:
        if others.get(name) is not None:
            raise NotImplementedError(
                f'{NAME} does not support {name}: use attn_implementation="sdpa"'
            )
    if others.get("output_attentions"):
        warnings.warn(f'{NAME} returns no attention weights; "eager" does', stacklevel=2)
