"""PyTorch's attention operators, computed by FlashCore.

Each has the arguments of its operator in `torch.ops.aten`. It raises one of `REFUSALS`, before it
launches anything, for a call that PyTorch must take.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.functional import linear, pad

from .. import _devices, _sdpa
from .._attention import attention
from .._backward import attention_backward
from .._options import Options

WIDEST_HEAD = 512
# Other cards have no backward pass for wider heads, and a forward pass that scores each key twice.
WIDEST_HEAD_OFF_HOPPER = 256
WIDEST_FLASH_HEAD = 256
_PLAIN = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    _require(torch.backends.cuda.flash_sdp_enabled(), "the flash back end is switched off")
    _require_inputs(query, key, value)
    _require_dims(query, query.shape[-1], value.shape[-1])
    _require(0 <= dropout_p < 1, "dropout_p is not below 1")
    if attn_mask is not None:
        _require(type(attn_mask) in _PLAIN, f"attn_mask is a {type(attn_mask).__name__}")
        is_usual = attn_mask.dtype in (torch.bool, torch.float32, query.dtype)
        _require(is_usual, f"attn_mask is {attn_mask.dtype}")
    return _sdpa.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )


def native_multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None]:
    """What `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in inference."""
    _require(not need_weights, "need_weights is True")
    _require(torch.backends.cuda.flash_sdp_enabled(), "the flash back end is switched off")
    _require(query is key is value, "query, key and value are not one tensor")
    _require_inputs(query)
    _require_dims(query, embed_dim // heads)
    tokens, options = query, Options()
    if mask is not None:
        # Whatever its type, this mask hides the keys where it is not 0. Type 1 is (batch, seq).
        options["mask"] = (mask[:, None, None] if mask_type == 1 else mask) == 0
    if query.is_nested:
        # `nn.TransformerEncoder` has taken the padding out.
        query = query.contiguous()
        sizes = query._nested_tensor_size()
        tokens, lengths = query.values().view(-1, embed_dim), sizes[:, 0]
        starts = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)).to(query.device)
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = starts
        options["max_seqlen_q"] = options["max_seqlen_k"] = int(lengths.max())
    q, k, v = linear(tokens, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1)).unbind(-3)
    out = linear(attention(q, k, v, **options).flatten(-2), proj_weight, proj_bias)
    if query.is_nested:
        layout = sizes, query._nested_tensor_strides(), query._nested_tensor_storage_offsets()
        out = torch._nested_view_from_buffer(out.flatten(), *layout)
    return out, None


def flash_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    """What `varlen_attn` and nested tensors call."""
    _require(not return_debug_mask, "return_debug_mask is True")
    lengths = cum_seq_q, cum_seq_k, max_q, max_k
    options = _flash_options((query, key, value), lengths, dropout_p, is_causal, **keywords)
    out, lse = attention(query.detach(), key.detach(), value.detach(), return_lse=True, **options)
    rng_state, unused = (out.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return out, lse, rng_state, unused, out.new_empty(0)


def flash_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    lengths = cum_seq_q, cum_seq_k, max_q, max_k
    options = _flash_options((query, key, value), lengths, dropout_p, is_causal, **keywords)
    inputs = (tensor.detach() for tensor in (query, key, value, out, logsumexp, grad_out))
    return attention_backward(*inputs, **options)


def _flash_options(
    inputs: tuple[Tensor, Tensor, Tensor],
    lengths: tuple[Tensor | None, Tensor | None, int, int],
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: object,
) -> Options:
    _require_inputs(*inputs)
    # The patch may end between the two passes. PyTorch has no wider heads, and could not redraw
    # our mask.
    widest = max(tensor.shape[-1] for tensor in inputs)
    _require(widest <= WIDEST_FLASH_HEAD, f"a head dim is over {WIDEST_FLASH_HEAD}")
    _require(not dropout_p, "PyTorch's flash operator is given dropout")
    for name, value in others.items():
        _require(value is None, f"PyTorch's flash operator is given {name}")
    window = window_size_left, window_size_right
    options: Options = {"scale": scale, "causal": is_causal, "window": window}
    if lengths[0] is not None:
        options["cu_seqlens_q"], options["cu_seqlens_k"] = lengths[:2]
        options["max_seqlen_q"], options["max_seqlen_k"] = lengths[2:]
    return options


def _require_inputs(query: Tensor, *others: Tensor) -> None:
    """A compiler runs no kernel as it traces, so the kernels' limits are checked here too."""
    for tensor in (query, *others):
        _require(type(tensor) in _PLAIN, f"an input is a {type(tensor).__name__}")
        _require(tensor.dtype == query.dtype, "the inputs differ in type")
        _require(tensor.ndim > 1 and tensor.numel() != 0, "an input is empty, or no matrix")
    _require(query.dtype in (torch.float16, torch.bfloat16), f"the inputs are {query.dtype}")
    if query.is_cuda:
        _require(_has_kernels(query.device), "the GPU is older than sm_80")
    else:
        is_simulated = query.is_cpu and _devices.CPU in _devices.opened
        _require(is_simulated, f"the inputs are on {query.device.type}")


def _require_dims(query: Tensor, *dims: int) -> None:
    if any(dim > WIDEST_HEAD_OFF_HOPPER for dim in dims):
        is_hopper = _devices.is_hopper(query.get_device())
        limit = WIDEST_HEAD if is_hopper else WIDEST_HEAD_OFF_HOPPER
        _require(all(dim <= limit for dim in dims), f"a head dim is over {limit}")


@functools.cache
def _has_kernels(gpu: torch.device) -> bool:
    return torch.cuda.get_device_capability(gpu) >= (8, 0)


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise NotImplementedError(reason)
