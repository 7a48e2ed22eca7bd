"""Rotary position embedding (RoPE). Arguments are as in `ops.triton.rotary.apply_rotary`."""

import torch
from torch import Tensor

from ..ops.triton.rotary import apply_rotary, overwrite


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates each token of `x` by its position."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates Q and K in place. K has the tables of Q unless it is given its own.

    `qkv` is (batch, seq, 3, heads, dim), or (batch, seq, num_heads_q + 2 * kv_heads, dim).
    """
    q: int | slice = 0
    k: int | slice = 1
    if qkv.ndim != 5:
        if num_heads_q is None or (qkv.shape[2] - num_heads_q) % 2:
            raise ValueError(f"num_heads_q is {num_heads_q}, and cannot split {tuple(qkv.shape)}")
        q, k = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    out = qkv.clone()
    out[:, :, q] = apply_rotary(qkv[:, :, q], cos, sin, seqlen_offsets, interleaved=interleaved)
    out[:, :, k] = apply_rotary(qkv[:, :, k], cos_k, sin_k, seqlen_offsets, interleaved=interleaved)
    return overwrite(qkv, out)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates K in place in `kv`, which is (batch, seq, 2, kv_heads, dim)."""
    k, v = kv.unbind(2)
    k = apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved)
    return overwrite(kv, torch.stack((k, v), 2))


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for the first `dim` elements of each head. XPos is refused.

    Subclasses in models' own code use the private names, so those are flash-attn's too.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if scale_base is not None:
            raise NotImplementedError("scale_base is for XPos, which is not provided")
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale = self.scale_base = None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = torch.empty(0)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates in place. With `kv`, `qkv` is Q alone, and both are returned.

        If `seqlen_offset` is a tensor, `max_seqlen` of this call or an earlier one must cover it.
        """
        if max_seqlen is None:
            is_unknown = isinstance(seqlen_offset, Tensor)
            max_seqlen = self._seq_len_cached if is_unknown else qkv.shape[1] + int(seqlen_offset)
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        cos, sin, interleaved = self._cos_cached, self._sin_cached, self.interleaved
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, None, None, interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, cos, sin, interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos, sin, interleaved, seqlen_offset)

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        steps = torch.arange(0, self.dim, 2, device=device, dtype=torch.float32)
        return torch.pow(self.base, steps / self.dim).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached
        if seqlen <= self._seq_len_cached and (kept.device, kept.dtype) == (device, dtype):
            return
        # `model.half()` has rounded the buffer too coarsely for late positions.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
        angles = torch.arange(seqlen, device=device)[:, None] * frequencies
        self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)
        self._seq_len_cached = seqlen
