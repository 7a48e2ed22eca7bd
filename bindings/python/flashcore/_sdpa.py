"""PyTorch's signature."""

import math

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from ._attention import attend
from ._fp8 import refuse_fp8
from ._native import needs_no_broadcast
from ._options import Options, require_tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`.

    A query that sees no key gives zeros.

    Args:
        query: (..., heads, seq_q, dim) on a GPU; float16 or bfloat16, or under autocast.
        key: (..., kv_heads, seq_k, dim). Leading dims broadcast, and may be missing.
        value: (..., kv_heads, seq_k, dim_v).
        attn_mask: Broadcasts to (..., heads, seq_q, seq_k). A bool mask keeps the keys where it is
            true; one of float32 or of the query's type is added to the scores, and may need a
            gradient. It may also be `causal_lower_right` or `causal_upper_left` of
            `torch.nn.attention.bias`.
        dropout_p: How likely each weight is to be dropped; below 1. PyTorch's generator seeds it.
        is_causal: Query `i` sees the keys up to `i`. Applies together with `attn_mask`.
        scale: What each `q·k` is multiplied by; by default `dim ** -0.5`.
        enable_gqa: Let `kv_heads` be any divisor of `heads`.

    Returns:
        (..., heads, seq_q, dim_v).
    """
    leading = None
    if is_dynamo_compiling() or not needs_no_broadcast(query, key, value, enable_gqa):
        leading, query, key, value = _to_native_shape(query, key, value, enable_gqa)
    if _is_any_autocast_enabled():
        query, key, value = autocast(query, key, value)
    options: Options = {"heads_first": True}
    if scale is not None:
        options["scale"] = scale
    if dropout_p:
        options["dropout"] = dropout_p
    if is_causal:
        options["causal"], options["alignment"] = True, "top_left"
    if attn_mask is None:
        pass
    elif type(attn_mask).__name__ != "CausalBias":
        options["mask"], options["bias"] = mask_or_bias(attn_mask, query, leading)
    elif is_causal:
        raise ValueError("is_causal cannot be combined with a CausalBias as attn_mask")
    else:
        is_top_left = attn_mask.variant.name == "UPPER_LEFT"  # type: ignore[attr-defined]
        options["causal"], options["alignment"] = True, "top_left" if is_top_left else None
    out: Tensor = attend(query, key, value, options)
    return out if leading is None else out.reshape(*leading, *out.shape[-2:])


def autocast(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    device_type = "cuda" if query.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return query, key, value
    dtype = torch.get_autocast_dtype(device_type)

    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    return cast(query), cast(key), cast(value)


def mask_or_bias(
    attn_mask: Tensor | None, query: Tensor, leading: tuple[int, ...] | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """`attn_mask` in four dims, in the place that its type gives it."""
    if attn_mask is None:
        return None, None
    if require_tensor("attn_mask", attn_mask).ndim > (4 if leading is None else len(leading) + 2):
        raise ValueError(f"attn_mask has more dims than the scores: {tuple(attn_mask.shape)}")
    if attn_mask.ndim < 4:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
    if leading is not None and len(leading) > 2:
        # Left unexpanded, a bias that all batch dims share gets a gradient of its own size.
        is_shared = math.prod(attn_mask.shape[:-3]) == 1
        batch = attn_mask.shape[:-3] if is_shared else leading[:-1]
        attn_mask = _in_one_batch_dim(attn_mask, batch, attn_mask.shape[-3])
    if attn_mask.dtype == torch.bool:
        return attn_mask, None
    if not attn_mask.is_floating_point():
        raise TypeError(f"attn_mask is {attn_mask.dtype}; make a mask of 0 and 1 bool with .bool()")
    if attn_mask.dtype in (torch.float16, torch.bfloat16) and attn_mask.dtype != query.dtype:
        attn_mask = attn_mask.float()
    return None, attn_mask


def _require_matrices(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if require_tensor(name, tensor).is_nested:
            raise NotImplementedError(f"{name} is a nested tensor: use flash_attn_varlen_func")
        if tensor.ndim < 2:
            raise ValueError(
                f"{name} must be (..., seq, dim), but its shape is {tuple(tensor.shape)}"
            )


def _to_native_shape(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor]:
    """The output's dims before `seq`, and the tensors as (batch, heads, seq, dim)."""
    _require_matrices(query=query, key=key, value=value)
    refuse_fp8("only flashcore.attention takes its scales", query=query, key=key, value=value)
    if enable_gqa and min(query.ndim, key.ndim, value.ndim) > 2:
        kv_heads = key.shape[-3]
        if value.shape[-3] != kv_heads:
            kv_heads = math.lcm(kv_heads, value.shape[-3])
            key, value = (_repeat_heads(tensor, kv_heads) for tensor in (key, value))
        heads = query.shape[-3]
        leading = (*_broadcast(query, key, value, kept_dims=3), heads)
    else:
        leading = _broadcast(query, key, value, kept_dims=2)
        heads = leading[-1] if leading else 1
        shared = all(tensor.ndim == 2 or tensor.shape[-3] == 1 for tensor in (key, value))
        kv_heads = 1 if shared else heads
    return (
        leading,
        _in_one_batch_dim(query, leading[:-1], heads),
        _in_one_batch_dim(key, leading[:-1], kv_heads),
        _in_one_batch_dim(value, leading[:-1], kv_heads),
    )


def _broadcast(query: Tensor, key: Tensor, value: Tensor, kept_dims: int) -> tuple[int, ...]:
    try:
        return tuple(torch.broadcast_shapes(*[t.shape[:-kept_dims] for t in (query, key, value)]))
    except RuntimeError:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        hint = "; fewer KV heads than query heads need enable_gqa=True" if kept_dims == 2 else ""
        raise ValueError(f"query, key and value do not broadcast: {shapes}{hint}") from None


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    own = tensor.shape[-3]
    return tensor if own in (1, heads) else tensor.repeat_interleave(heads // own, -3)


def _in_one_batch_dim(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    inner = (heads, *tensor.shape[-2:])
    if len(batch) == 1 and tensor.shape == (*batch, *inner):
        return tensor
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)
