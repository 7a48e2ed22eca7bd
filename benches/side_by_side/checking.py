"""Holds sampled rows of outputs and gradients to FlashCore's accuracy bound, against float64."""

import math
import random
from dataclasses import dataclass, replace

import torch

from .inputs import Inputs
from .problem import Problem

SAMPLED_HEADS = 6
SAMPLED_ROWS = 32


@dataclass(frozen=True)
class _Sample:
    """Some queries of one head of one sequence, which lies in batch entry `entry`."""

    entry: int
    head: int
    rows: torch.Tensor
    queries: slice
    keys: slice


class Reference:
    """The exact result for a sample of rows, and the error that they may have."""

    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        self._samples = _choose_samples(problem, inputs.q.device)

        def computed_in(dtype: torch.dtype) -> torch.Tensor:
            return torch.cat([_unfused(problem, inputs, s, dtype) for s in self._samples])

        self._exact = computed_in(torch.float64)
        self._bound = bound_on(self._exact, computed_in(inputs.q.dtype), times=2, floor=1e-5)

    def judge(self, *results: torch.Tensor) -> tuple[float, float]:
        """The sample's largest error, or infinity if any row is not finite; and the bound."""
        (out,) = results
        return largest_error(out, self._sampled(out), self._exact), self._bound

    def _sampled(self, out: torch.Tensor) -> torch.Tensor:
        return torch.cat([out[s.entry, s.rows, s.head] for s in self._samples])


class GradientReference:
    """The exact gradients, in all their rows, for a few KV heads of a few sequences."""

    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        self._problem = problem
        spans, lengths = [queries for queries, _ in problem.spans], problem.lengths_k
        self._parts = [(0, spans[0], 0), (problem.batch - 1, spans[-1], problem.kv_heads - 1)]
        if problem.packed_lengths:
            self._parts += [(0, spans[lengths.index(end(lengths))], 0) for end in (min, max)]
        self._exact, rounded = (self._gradients(inputs, t) for t in (torch.float64, inputs.q.dtype))
        pairs = zip(self._exact, rounded, strict=True)
        self._bounds = [bound_on(*pair, times=3, floor=2e-4) for pair in pairs]

    def judge(self, *results: torch.Tensor) -> tuple[float, float]:
        """The error and the bound of the gradient that comes nearest to its bound."""
        pairs = zip(results, self._exact, strict=True)
        errors = [
            largest_error(whole, torch.cat(self._parts_of(whole), 1), exact)
            for whole, exact in pairs
        ]
        return max(zip(errors, self._bounds, strict=True), key=lambda pair: pair[0] / pair[1])

    def _parts_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Each part as a batch of one sequence, with the heads that belong to one KV head."""
        groups = tensor.unflatten(2, (self._problem.kv_heads, -1))
        return [groups[entry, rows, kv_head][None] for entry, rows, kv_head in self._parts]

    def _gradients(self, inputs: Inputs, dtype: torch.dtype) -> list[torch.Tensor]:
        assert inputs.dout is not None
        tensors = (inputs.q, inputs.k, inputs.v, inputs.dout)
        gradients = [
            self._differentiate(
                self._of_heads(inputs, entry, kv_head), *(x.to(dtype) for x in part)
            )
            for (entry, _, kv_head), *part in zip(
                self._parts, *map(self._parts_of, tensors), strict=True
            )
        ]
        return [torch.cat(parts, 1) for parts in zip(*gradients, strict=True)]

    def _of_heads(self, inputs: Inputs, entry: int, kv_head: int) -> Inputs:
        """With the mask and the slopes of one part."""
        problem, mask, slopes = self._problem, inputs.attn_mask, inputs.slopes
        if mask is not None:
            mask = mask.expand(problem.batch, problem.heads, -1, -1)[entry]
            mask = mask.chunk(problem.kv_heads)[kv_head][None]
        slopes = None if slopes is None else slopes.chunk(problem.kv_heads)[kv_head]
        return replace(inputs, attn_mask=mask, slopes=slopes)

    def _differentiate(
        self, inputs: Inputs, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dout: torch.Tensor
    ) -> list[torch.Tensor]:
        leaves = replace(inputs, q=q.requires_grad_(), k=k.requires_grad_(), v=v.requires_grad_())
        _, length, heads, _ = q.shape
        part = replace(self._problem, batch=1, heads=heads, kv_heads=1)
        rows, whole = torch.arange(length, device=q.device), slice(0, length)
        for head in range(heads):
            out = _unfused(part, leaves, _Sample(0, head, rows, whole, whole), q.dtype)
            out.backward(dout[0, :, head])
        return [leaf.grad for leaf in (q, k, v) if leaf.grad is not None]


def bound_on(exact: torch.Tensor, unfused: torch.Tensor, times: int, floor: float) -> float:
    binade = 2.0 ** math.floor(math.log2(exact.abs().max().item()))
    step = binade * torch.finfo(unfused.dtype).eps
    return times * (unfused.double() - exact).abs().max().item() + step + floor


def largest_error(whole: torch.Tensor, sampled: torch.Tensor, exact: torch.Tensor) -> float:
    return (sampled.double() - exact).abs().max().item() if whole.isfinite().all() else math.inf


def _choose_samples(problem: Problem, device: torch.device) -> list[_Sample]:
    """The first and the last of everything, random draws between them, and the longest."""
    draw = random.Random(0)

    def spread(choices: range, count: int) -> list[int]:
        return [choices[0], choices[-1], *draw.choices(choices, k=count - 2)]

    spans = problem.spans
    entries, heads, sequences = (
        spread(range(count), SAMPLED_HEADS) for count in (problem.batch, problem.heads, len(spans))
    )
    sequences[-2:] = (each.index(max(each)) for each in (problem.lengths_q, problem.lengths_k))
    samples = []
    for entry, head, sequence in zip(entries, heads, sequences, strict=True):
        queries, keys = spans[sequence]
        rows = sorted(set(spread(range(queries.start, queries.stop), SAMPLED_ROWS)))
        samples.append(_Sample(entry, head, torch.tensor(rows, device=device), queries, keys))
    return samples


def _unfused(problem: Problem, inputs: Inputs, sample: _Sample, dtype: torch.dtype) -> torch.Tensor:
    kv_head = sample.head // (problem.heads // problem.kv_heads)
    q = inputs.q[sample.entry, sample.rows, sample.head].to(dtype)
    k, v = (cache[sample.entry, sample.keys, kv_head].to(dtype) for cache in (inputs.k, inputs.v))
    scores: torch.Tensor = q @ k.T * problem.dim**-0.5

    positions = sample.rows + (sample.keys.stop - sample.queries.stop)
    age = positions[:, None] - torch.arange(sample.keys.start, sample.keys.stop, device=q.device)
    if problem.softcap:
        scores = (scores / problem.softcap).tanh() * problem.softcap
    if inputs.slopes is not None:
        scores = scores - (inputs.slopes[sample.head] * age.abs()).to(dtype)
    if problem.causal:
        scores.masked_fill_(age < 0, -math.inf)
    if problem.window:
        scores.masked_fill_(age >= problem.window, -math.inf)
    if inputs.key_indices is not None:
        chosen = inputs.key_indices[sample.entry, sample.rows].long()
        scores = scores + torch.full_like(scores, -math.inf).scatter(1, chosen, 0.0)
    if inputs.attn_mask is not None:
        whole = inputs.attn_mask.expand(problem.batch, problem.heads, problem.seq_q, problem.seq)
        rows = whole[sample.entry, sample.head, sample.rows]
        scores = scores.masked_fill(~rows, -math.inf) if rows.dtype == torch.bool else scores + rows
    return torch.nn.functional.dropout(scores.softmax(-1), problem.dropout or 0.0) @ v
