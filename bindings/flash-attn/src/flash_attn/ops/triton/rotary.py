"""RoPE under the name that vLLM and others import. It is made of PyTorch's operations."""

import torch
from torch import Tensor


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates the first `rotary_dim` elements of each head by its token's position, in float32.

    Args:
        x: (batch, seq, heads, dim), or (total, heads, dim) with `cu_seqlens`.
        cos: (positions, rotary_dim / 2), as is `sin`.
        seqlen_offsets: The position of each sequence's first token: an int, or (batch,). If a
            tensor puts a token outside the tables, that token is not rotated.
        cu_seqlens: (batch + 1,): where each sequence starts.
        max_seqlen: With `cu_seqlens`, the longest sequence, which the tables must cover.
        interleaved: Rotate neighbours (0, 1), (2, 3)..., or else the two halves.
        inplace: Overwrite `x` with the result, too.
        conjugate: Rotate the other way.
    """
    _check(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen)
    positions = _positions(x, seqlen_offsets, cu_seqlens)[..., None]
    rows = positions.clamp(0, cos.shape[0] - 1)
    is_outside = (rows != positions)[..., None]
    cos, sin = cos[rows].float().masked_fill(is_outside, 1), sin[rows].float()
    sin = (-sin if conjugate else sin).masked_fill(is_outside, 0)

    half = cos.shape[-1]
    pair_shape, pair_dim = ((half, 2), -1) if interleaved else ((2, half), -2)
    a, b = x[..., : 2 * half].unflatten(-1, pair_shape).float().unbind(pair_dim)
    turned = torch.stack((a * cos - b * sin, a * sin + b * cos), pair_dim).flatten(-2)
    out = torch.cat((turned.to(x.dtype), x[..., 2 * half :]), -1)
    return overwrite(x, out) if inplace else out


def overwrite(x: Tensor, result: Tensor) -> Tensor:
    """Puts `result` into `x`, and returns whichever of the two autograd can follow.

    Callers rotate leaves and the parts of a `split` in place, which autograd would not allow.
    """
    if not result.requires_grad:
        return x.copy_(result)
    x.data.copy_(result.detach())
    return result


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    rows = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return rows + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    sequences = torch.searchsorted(cu_seqlens[1:-1].contiguous(), rows, right=True)
    return rows + (offsets - cu_seqlens[:-1])[sequences]


def _check(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None,
    max_seqlen: int | None,
) -> None:
    if x.ndim != (4 if cu_seqlens is None else 3):
        layout = "batch, seq" if cu_seqlens is None else "total"
        raise ValueError(f"x must be ({layout}, heads, dim), but its shape is {tuple(x.shape)}")
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must both be (positions, at most {x.shape[-1] // 2}), "
            f"but they are {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    batch, seq = x.shape[:2] if cu_seqlens is None else (cu_seqlens.shape[0] - 1, max_seqlen)
    if seq is None:
        raise ValueError("cu_seqlens needs max_seqlen")
    if not isinstance(offsets, Tensor):
        seq += offsets
    elif offsets.shape != (batch,):
        raise ValueError(f"seqlen_offsets must be ({batch},), not {tuple(offsets.shape)}")
    if seq > cos.shape[0]:
        raise ValueError(f"cos and sin have {cos.shape[0]} positions, and x needs {seq}")
