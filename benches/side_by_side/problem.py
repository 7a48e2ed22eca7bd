"""One attention problem as plain data, and the work that it stands for."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

from .patterns import Pattern, kept_scores

ELEMENT_BYTES = 2

Dtype = Literal["fp16", "bf16"]


@dataclass(frozen=True)
class Problem:
    """Attention over contiguous (batch, seq, heads, dim) tensors of unit normal values."""

    batch: int
    seq: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False
    dtype: Dtype = "fp16"
    decode: bool = False
    """One query against a cache of `seq` keys."""
    queries: int | None = None
    """Cross-attention: this many queries against the `seq` keys."""
    cache_slots: int | None = None
    """The `seq` keys are the first of a cache of this length."""
    page_rows: int | None = None
    """The cache is in shuffled pages of this size."""
    window: int | None = None
    """A causal query sees this many keys, its own included."""
    packed_lengths: tuple[int, ...] | None = None
    """The one batch entry holds sequences of these lengths, end to end."""
    modifier: Literal["bias", "mask", "padding"] | None = None
    """A bias for each head, a mask for each sequence, or a mask of each sequence's last keys."""
    pattern: Pattern | None = None
    """A sparse mask, the same for every sequence and head."""
    alibi: bool = False
    softcap: float | None = None
    dropout: float | None = None
    spread: int | None = None
    """Q is multiplied by this, which is then the standard deviation of the scores."""
    training: bool = False
    """The backward pass follows the forward one, with five products to its two. A bias learns."""
    backward_only: bool = False
    """In training, the forward pass is run beforehand, and is not measured."""
    deterministic: bool = False
    dim_v: int | None = None
    """The head dim of V, if it is not `dim`."""
    latent: bool = False
    """V is a view of K's first columns."""
    chosen_keys: int | None = None
    """Each query sees its own random choice of this many keys."""
    query_lengths: tuple[int, ...] | None = None
    """A serving step: only this many of each packed sequence's last tokens are queries."""
    fp8: Literal["cache", "all", "quantize"] | None = None
    """K and V are e4m3, or Q is too, or the call quantises all three."""

    @property
    def seq_q(self) -> int:
        return sum(self.lengths_q)

    @property
    def value_dim(self) -> int:
        return self.dim_v or self.dim

    @property
    def reads_cache(self) -> bool:
        return self.decode or self.query_lengths is not None

    @property
    def lengths_k(self) -> tuple[int, ...]:
        """The keys of each sequence in a batch entry."""
        return self.packed_lengths or (self.seq,)

    @property
    def lengths_q(self) -> tuple[int, ...]:
        if self.decode or self.queries:
            return (self.queries or 1,)
        return self.query_lengths or self.lengths_k

    @property
    def spans(self) -> list[tuple[slice, slice]]:
        """Where each sequence's queries and keys lie in a batch entry."""
        return list(zip(_spans(self.lengths_q), _spans(self.lengths_k), strict=True))

    @property
    def flops(self) -> float:
        forward = 0 if self.backward_only else self.dim + self.value_dim
        backward = 3 * self.dim + 2 * self.value_dim if self.training else 0
        return 2 * (forward + backward) * self.batch * self.heads * self._scores_per_head()

    @property
    def cache_bytes(self) -> int:
        width = 1 if self.fp8 in ("cache", "all") else ELEMENT_BYTES
        columns = self.dim if self.latent else self.dim + self.value_dim
        return self.batch * self.seq * self.kv_heads * columns * width

    @property
    def input_bytes(self) -> int:
        width = 1 if self.fp8 == "all" else ELEMENT_BYTES
        return self.batch * self.seq_q * self.heads * self.dim * width + self.cache_bytes

    @property
    def multiplies_in_fp8(self) -> bool:
        return self.fp8 in ("all", "quantize")

    def _scores_per_head(self) -> float:
        if self.chosen_keys is not None:
            return self.seq_q * self.chosen_keys
        if self.pattern is not None:
            return kept_scores(self.pattern, self.seq)
        if self.window is not None:
            window = min(self.window, self.seq)
            return window * (self.seq - window / 2)
        lengths = zip(self.lengths_q, self.lengths_k, strict=True)
        return sum(q * (k - q / 2 if self.causal else k) for q, k in lengths)


def _spans(lengths: tuple[int, ...]) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *accumulate(lengths)])]
