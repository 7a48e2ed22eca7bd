"""The one description of a call, which every public signature is translated into.

The native module reads these fields by name, and the operators' schemas are made from them.
"""

from typing import NamedTuple

from torch import Tensor


class Options(NamedTuple):
    """All that decides a result, besides Q, K and V. The names are those of the Rust library."""

    scale: float | None = None
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    dropout_p: float = 0.0
    deterministic: bool = False
    heads_first: bool = False
    """Q, K, V and the output are (batch, heads, seq, dim) and not (batch, seq, heads, dim)."""
    top_left: bool = False
    sinks: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    seqused_k: Tensor | None = None
    block_table: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    left_padding: Tensor | None = None
    splits: int | None = None
    dropout_state: Tensor | None = None
    """The seed and the offset that decide which weights are dropped."""


class Append(NamedTuple):
    """Keys and values to write into the caches first, and the rotary embedding of them and Q."""

    k_new: Tensor
    v_new: Tensor
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool
