"""A problem's inputs as the arguments that attention libraries have in common."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from .inputs import Inputs
from .problem import Problem

Forward = partial[torch.Tensor]
"""A forward pass with every argument ready. The first three are Q, K and V."""


def integers(values: Iterable[int], inputs: Inputs) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=inputs.q.device)


def starts(lengths: Iterable[int], inputs: Inputs) -> torch.Tensor:
    return integers(accumulate(lengths, initial=0), inputs)


def used_keys(problem: Problem, inputs: Inputs) -> torch.Tensor:
    return integers(problem.lengths_k * problem.batch, inputs)


def cache(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """K and V as they are stored and, if that is in pages, their table."""
    pages = inputs.pages
    return (pages.k, pages.v, pages.table) if pages else (inputs.k, inputs.v, None)


def as_batch(problem: Problem, q: torch.Tensor) -> torch.Tensor | None:
    """Q with an entry for each request, if they all have the same number of queries."""
    counts = set(problem.lengths_q)
    return q.view(-1, counts.pop(), *q.shape[2:]) if len(counts) == 1 else None


def packed(problem: Problem, inputs: Inputs) -> tuple[Any, ...]:
    """The first arguments of a varlen function: the tensors, `cu_seqlens` and `max_seqlen`."""
    cu_seqlens, longest = starts(problem.lengths_k, inputs), max(problem.lengths_k)
    return inputs.q[0], inputs.k[0], inputs.v[0], cu_seqlens, cu_seqlens, longest, longest


def flash_attn_options(problem: Problem) -> dict[str, Any]:
    window = {"window_size": (problem.window - 1, 0)} if problem.window else {}
    return {"causal": problem.causal, "deterministic": problem.deterministic, **window}


def sdpa_call(function: Callable[..., torch.Tensor], problem: Problem, inputs: Inputs) -> Forward:
    """A call with the signature of PyTorch's `scaled_dot_product_attention`."""
    if problem.packed_lengths or problem.page_rows or problem.window or problem.deterministic:
        raise NotImplementedError("it has no argument for lengths, pages, windows or determinism")
    return partial(
        function,
        *(tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v)),
        attn_mask=inputs.attn_mask,
        dropout_p=problem.dropout or 0.0,
        is_causal=problem.causal,
        enable_gqa=problem.heads != problem.kv_heads,
    )
