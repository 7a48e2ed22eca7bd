"""Which keys each query sees, said in the kernels' terms and not as a (queries, keys) tensor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .documents import Documents


class Span(NamedTuple):
    """Each row's one run of keys that are no padding. A side that no row pads is `None`."""

    begin: Tensor | None
    end: Tensor | None


class Pattern(NamedTuple):
    """A query sees the keys that the band, `kept` and `documents` all allow."""

    batch: int
    queries: int
    keys: int
    end: int | Tensor
    """Query `i` stands at key `end - queries + i`. A static cache has an int32 (batch,) of it."""
    causal: bool = False
    reach: int | None = None
    """How far from its own key a query sees."""
    kept: Tensor | None = None
    """Bool, and broadcasts to (batch, 1, queries, keys). For padding alone it has one row."""
    span: Span | None = None
    """If given, it says all that `kept` does."""
    documents: Documents | None = None

    def first_key(self) -> int | Tensor:
        """Where the first query stands."""
        return (self.end[0] if isinstance(self.end, Tensor) else self.end) - self.queries

    def keys_in_use(self) -> int:
        """As far as the host knows."""
        if self.causal and not isinstance(self.end, Tensor):
            return min(self.end, self.keys)
        return self.keys

    def starts_at_first_key(self) -> bool:
        return not isinstance(self.end, Tensor) and self.end == self.queries

    def dense(self, device: torch.device) -> Tensor:
        """The bool (batch, 1, queries, keys) mask, in memory of its own."""
        mask = torch.ones(self.batch, 1, self.queries, self.keys, dtype=torch.bool, device=device)
        own_key = torch.arange(self.queries, device=device)[:, None] + self.first_key()
        key = torch.arange(self.keys, device=device)
        if self.causal:
            mask &= key <= own_key
        if self.reach is not None:
            mask &= (key >= own_key - self.reach) & (key <= own_key + self.reach)
        beyond_band = self.beyond_band()
        return mask if beyond_band is None else mask & beyond_band

    def beyond_band(self) -> Tensor | None:
        """What must be read from a mask, if causality and the window are given apart."""
        if self.documents is None:
            return self.kept
        together = self.documents.dense(self.keys, self.first_key())
        return together if self.kept is None else together & self.kept

    def band(self) -> dict[str, Any]:
        reach = -1 if self.reach is None else self.reach
        return {"causal": self.causal, "window": (reach, reach)}

    def keywords(self, batch: int, may_skip_keys: bool) -> dict[str, Any]:
        """Those of `flashcore.attention`, for K and V cut to `keys_in_use`.

        Keys count from the end of their left padding, which shifts a bias and dropout's mask. A
        call with either must not skip keys.
        """
        keywords = self.band()
        if not self.causal or self.queries > self.keys:
            keywords["alignment"] = "top_left"
        elif isinstance(self.end, Tensor):
            keywords["seqused_k"] = self.end.expand(batch)

        span = self.span if self.documents is None else None
        if span is not None and (may_skip_keys or span.begin is None):
            if span.begin is not None:
                keywords["left_padding"] = span.begin.expand(batch)
            if span.end is not None:
                keywords.update(seqused_k=span.end.expand(batch), alignment="top_left")
        elif (mask := self.beyond_band()) is not None:
            keywords["mask"] = mask[..., : self.keys_in_use()]
        return keywords

    def padded(self, kept: Tensor, may_wait: bool) -> "Pattern":
        """With the keys hidden where the (batch, keys) `kept` is false.

        Learning whether a span would do, or nothing is hidden, means waiting for the device.
        """
        by_mask = self._replace(kept=kept[:, None, None])
        if not may_wait:
            return by_mask
        if kept.all():
            return self
        key = torch.arange(self.keys, device=kept.device)
        limit = self.first_key() + self.queries if self.causal else self.keys
        kept = kept & (key < limit)
        begin = (kept.cumsum(1) == 0).sum(1, dtype=torch.int32)
        end = begin + kept.sum(1, dtype=torch.int32)
        late = kept & (key >= end[:, None])
        facts = torch.stack([late.any(), (begin > 0).any(), (end < limit).any()])
        has_holes, on_left, on_right = facts.tolist()
        if not (has_holes or on_left or on_right):
            return self
        if has_holes or not self._stays_aligned(on_left, on_right):
            return by_mask
        return by_mask._replace(span=Span(begin if on_left else None, end if on_right else None))

    def _stays_aligned(self, on_left: bool, on_right: bool) -> bool:
        """Whether the kernels can place the band from a corner that the padding leaves alone."""
        if not self.causal and self.reach is None:
            return True
        if on_right:
            return not on_left and self.starts_at_first_key()
        return self.causal

    def to(self, device: torch.device) -> "Pattern":
        def move(value: Any) -> Any:
            return value.to(device) if isinstance(value, Tensor) else value

        return self._replace(
            end=move(self.end),
            kept=move(self.kept),
            span=self.span and Span(*map(move, self.span)),
            documents=self.documents and self.documents.to(device),
        )
