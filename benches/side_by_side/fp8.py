"""The calls of FP8 problems, and their check."""

import math
from dataclasses import replace
from functools import partial

import torch

import flashcore

from . import peers
from .arguments import Forward
from .cells import Contender
from .checking import Reference
from .inputs import DESCALE, DTYPES, Inputs, to_e4m3
from .problem import Problem

BOUND = 0.03
"""FlashCore's promise for FP8 products: the RMS of the error, over that of the output."""
PEER_BOUND = 0.2
"""A peer has not made that promise, and need only be computing the same thing."""


def forward_call(contender: Contender, inputs: Inputs) -> Forward:
    problem, q = contender.problem, inputs.q
    if problem.fp8 == "quantize":
        causal = problem.causal
        return partial(flashcore.attention, q, inputs.k, inputs.v, causal=causal, quantize=True)
    if contender.is_peer:
        call = peers.forward_call(contender.backend, problem, inputs)
    else:
        call = peers.fa3_call(flashcore.fa3, problem, inputs)
    shape = (problem.batch * len(problem.lengths_k), problem.kv_heads)
    descale = torch.full(shape, DESCALE, device=q.device)
    q_descale = descale if problem.fp8 == "all" else None
    return partial(call, q_descale=q_descale, k_descale=descale, v_descale=descale)


class ProductReference(Reference):
    """For weights that are rounded to e4m3 too."""

    def judge(self, *results: torch.Tensor) -> tuple[float, float]:
        """The sample's relative RMS error, or infinity if any row is not finite; and the bound."""
        (out,) = results
        error = (self._sampled(out) - self._exact).norm() / self._exact.norm()
        return error.item() if out.isfinite().all() else math.inf, BOUND


def reference_for(problem: Problem, inputs: Inputs) -> Reference:
    """Against float64 on the stored values."""

    def stored(tensor: torch.Tensor) -> torch.Tensor:
        # Any power of two rounds alike, so this need not be the scale that the call finds.
        tensor = to_e4m3(tensor) if problem.fp8 == "quantize" else tensor
        return tensor.to(DTYPES[problem.dtype]) * DESCALE if tensor.itemsize == 1 else tensor

    wide = replace(inputs, q=stored(inputs.q), k=stored(inputs.k), v=stored(inputs.v))
    return (ProductReference if problem.multiplies_in_fp8 else Reference)(problem, wide)
