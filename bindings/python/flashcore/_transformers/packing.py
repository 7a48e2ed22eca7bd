"""Finds the documents that a layer's arguments speak of: `cu_seq_lens_q` or `position_ids`."""

from typing import Any

import torch
from torch import Tensor

from .documents import Documents
from .lazy import LazyMask
from .pattern import Pattern


def is_self_attention(pattern: Pattern) -> bool:
    return pattern.causal or pattern.keys == pattern.queries


def lengths_suffice(pattern: Pattern, lazy: LazyMask | None) -> bool:
    """Whether `cu_seq_lens_k` counts the very keys that are given, and says all but the band."""
    if lazy is None:
        return True
    return pattern.kept is None and (not pattern.causal or pattern.starts_at_first_key())


def with_documents(
    pattern: Pattern,
    batch: int,
    module: torch.nn.Module,
    lazy: LazyMask | None,
    others: dict[str, Any],
) -> Pattern:
    """transformers looks for documents only if there is no cache and no `attention_mask`."""
    lengths, positions = others.get("cu_seq_lens_q"), others.get("position_ids")
    if pattern.queries < 2 or not is_self_attention(pattern):
        return pattern
    if lengths is None and (pattern.documents is not None or not _fits(positions, batch, pattern)):
        return pattern
    source: Any = positions if lengths is None else lengths
    # Finding them waits for the device. The layer that did so does it again in the next pass.
    lazy = None if torch.compiler.is_dynamo_compiling() else lazy
    if lazy is not None and lazy.found and lazy.found[0] is not module and lazy.found[1] is source:
        return lazy.found[2]
    kept: Any = _kept_queries(pattern)
    if lengths is None:
        documents = Documents.of_positions(source.expand(batch, -1), kept)
    else:
        documents = Documents.of_lengths(source, batch, pattern.queries)
    pattern = pattern._replace(documents=documents)
    if documents is not None and pattern.span is not None and pattern.starts_at_first_key():
        # Padding at an end is then one more document, and needs no mask.
        restarts = documents.starts[:, 1:] | kept.diff()
        pattern = pattern._replace(kept=None, span=None, documents=Documents.starting_at(restarts))
    if lazy is not None:
        lazy.found = (module, source, pattern)
    return pattern


def _fits(positions: object, batch: int, pattern: Pattern) -> bool:
    """Images have positions on a grid, and a part of a model may be given those of another."""
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.is_floating_point():
        return False
    return positions.shape[1] == pattern.queries and len(positions) in (1, batch)


def _kept_queries(pattern: Pattern) -> Tensor | None:
    """(batch, queries): whether a query sees its own key, as padding does not."""
    if pattern.kept is None:
        return None
    query = torch.arange(pattern.queries, device=pattern.kept.device)
    own_key = (query + pattern.first_key()).clamp(0, pattern.keys - 1)
    return pattern.kept.expand(-1, -1, pattern.queries, pattern.keys)[:, 0, query, own_key]


def given_lengths(others: dict[str, Any]) -> tuple[Tensor, Tensor]:
    starts_q, starts_k = others["cu_seq_lens_q"], others.get("cu_seq_lens_k")
    return starts_q, starts_q if starts_k is None else starts_k
