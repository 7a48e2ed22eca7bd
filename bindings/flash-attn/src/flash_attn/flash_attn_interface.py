"""flash-attn 2's functions, and the separate passes that ring attention libraries call."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from flashcore import (
    attention,
    attention_backward,
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from flashcore._dropout import seeded
from flashcore._flash_attn import score_options
from flashcore._options import Options

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

USE_TRITON_ROCM = False

Results = tuple[Tensor, Tensor, Tensor, Tensor]
"""The output, the LSE, an empty tensor in place of the weights, and the state of dropout."""

_NO_WEIGHTS = "FlashCore does not return the attention weights or flash-attn's dropout mask"


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    """The forward pass of `flash_attn_func`."""
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes, dropout_p)
    return _forward(q, k, v, options, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> Results:
    """The forward pass of `flash_attn_varlen_func`.

    With `zero_tensors`, rows outside every sequence have an output of 0 and an LSE of -inf.
    """
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes, dropout_p)
    options |= _packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options |= {"left_padding": leftpad_k, "seqused_k": seqused_k, "splits": num_splits or None}
    if block_table is not None:
        used = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        options |= {"block_table": block_table, "cu_seqlens_k": None, "seqused_k": used}
    out, lse, weights, state = _forward(q, k, v, options, return_softmax)
    if zero_tensors:
        rows = torch.arange(q.shape[0], device=q.device)
        outside = (rows < cu_seqlens_q[0]) | (rows >= cu_seqlens_q[-1])
        out, lse = out.masked_fill(outside[:, None, None], 0), lse.masked_fill(outside, -torch.inf)
    return out, lse, weights, state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    """Overwrites `dq`, `dk` and `dv`. Dropout needs the forward pass's `rng_state`."""
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes, dropout_p)
    options |= _backward_options(dropout_p, rng_state, deterministic)
    attention_backward(q, k, v, out, softmax_lse, dout, dq=dq, dk=dk, dv=dv, **options)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    """As `_flash_attn_backward`. Rows outside every sequence get 0, whatever `zero_tensors` is."""
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes, dropout_p)
    options |= _packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options |= _backward_options(dropout_p, rng_state, deterministic)
    attention_backward(q, k, v, out, softmax_lse, dout, dq=dq, dk=dk, dv=dv, **options)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> NoReturn:
    """Programs import this to decode flash-attn's dropout mask. Only calling it fails."""
    raise NotImplementedError(_NO_WEIGHTS)


def _forward(q: Tensor, k: Tensor, v: Tensor, options: Options, return_softmax: bool) -> Results:
    if return_softmax:
        raise NotImplementedError(f"return_softmax must be False: {_NO_WEIGHTS}")
    if "dropout" in options:
        options = seeded(q, k, v, options)
    out, lse = attention(q, k, v, return_lse=True, **options)
    if (state := options.get("dropout_state")) is None:
        state = out.new_empty(2, dtype=torch.int64)
    return out, lse, out.new_empty(0), state


def _backward_options(dropout_p: float, rng_state: Tensor | None, deterministic: bool) -> Options:
    if dropout_p and rng_state is None:
        raise ValueError("dropout_p needs rng_state, the last result of the forward pass")
    return {"dropout_state": rng_state if dropout_p else None, "deterministic": deterministic}


def _packing(starts_q: Tensor, starts_k: Tensor, longest_q: int, longest_k: int) -> Options:
    return {
        "cu_seqlens_q": starts_q,
        "cu_seqlens_k": starts_k,
        "max_seqlen_q": longest_q,
        "max_seqlen_k": longest_k,
    }
