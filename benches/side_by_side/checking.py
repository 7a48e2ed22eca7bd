"""Holds sampled rows of an output to FlashCore's accuracy bound, against float64."""

import math
import random
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from .inputs import Inputs
from .problem import Problem

SAMPLED_HEADS = 6
SAMPLED_ROWS = 32


@dataclass(frozen=True)
class _Sample:
    """Some queries of one head of one sequence, whose keys are `keys` of batch entry `entry`."""

    entry: int
    head: int
    rows: torch.Tensor
    keys: slice


class Reference:
    """The exact result for a sample of rows, and the error that they may have."""

    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        self._samples = _choose_samples(problem, inputs.q.device)

        def computed_in(dtype: torch.dtype) -> torch.Tensor:
            return torch.cat([_unfused(problem, inputs, s, dtype) for s in self._samples]).double()

        self._exact = computed_in(torch.float64)
        unfused_error = (computed_in(inputs.q.dtype) - self._exact).abs().max().item()
        binade = 2.0 ** math.floor(math.log2(self._exact.abs().max().item()))
        self.bound = 2 * unfused_error + binade * torch.finfo(inputs.q.dtype).eps + 1e-5

    def error(self, out: torch.Tensor) -> float:
        """The largest error among the sampled rows, or infinity if any row is not finite."""
        if not out.isfinite().all():
            return math.inf
        sampled = torch.cat([out[s.entry, s.rows, s.head] for s in self._samples])
        return (sampled.double() - self._exact).abs().max().item()


def _choose_samples(problem: Problem, device: torch.device) -> list[_Sample]:
    """The first and the last of everything, and random draws between them."""
    draw = random.Random(0)

    def spread(choices: range, count: int) -> list[int]:
        return [choices[0], choices[-1], *draw.choices(choices, k=count - 2)]

    spans = list(pairwise([0, *accumulate(problem.packed_lengths or [problem.seq])]))
    entries, heads, sequences = (
        spread(range(count), SAMPLED_HEADS) for count in (problem.batch, problem.heads, len(spans))
    )
    samples = []
    for entry, head, sequence in zip(entries, heads, sequences, strict=True):
        rows = [0] if problem.decode else spread(range(*spans[sequence]), SAMPLED_ROWS)
        keys = slice(*spans[sequence])
        samples.append(_Sample(entry, head, torch.tensor(rows, device=device), keys))
    return samples


def _unfused(problem: Problem, inputs: Inputs, sample: _Sample, dtype: torch.dtype) -> torch.Tensor:
    kv_head = sample.head // (problem.heads // problem.kv_heads)
    q = inputs.q[sample.entry, sample.rows, sample.head].to(dtype)
    k, v = (cache[sample.entry, sample.keys, kv_head].to(dtype) for cache in (inputs.k, inputs.v))
    scores: torch.Tensor = q @ k.T * problem.dim**-0.5

    age = sample.rows[:, None] - torch.arange(sample.keys.start, sample.keys.stop, device=q.device)
    if problem.causal:
        scores.masked_fill_(age < 0, -math.inf)
    if problem.window:
        scores.masked_fill_(age >= problem.window, -math.inf)
    if inputs.attn_mask is not None:
        whole = inputs.attn_mask.expand(problem.batch, problem.heads, problem.seq_q, problem.seq)
        rows = whole[sample.entry, sample.head, sample.rows]
        scores = scores.masked_fill(~rows, -math.inf) if rows.dtype == torch.bool else scores + rows
    return scores.softmax(-1) @ v
