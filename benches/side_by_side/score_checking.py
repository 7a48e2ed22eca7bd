"""The checks of training with a learned bias, and with dropout."""

from dataclasses import replace

import torch

from . import fp8
from .checking import GradientReference, Reference, bound_on, largest_error
from .inputs import Inputs
from .problem import Problem

DROPOUT_TOLERANCE = 0.15


class BiasGradientReference(GradientReference):
    """Also the gradient of the last head's bias, summed over the whole batch."""

    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        super().__init__(problem, inputs)
        self._exact_bias, rounded = (_of_bias(inputs, t) for t in (torch.float64, inputs.q.dtype))
        self._bias_bound = bound_on(self._exact_bias, rounded, times=3, floor=2e-4)

    def judge(self, *results: torch.Tensor) -> tuple[float, float]:
        """The last result is (1, seq_q, heads, seq_k)."""
        *others, dbias = results
        own = largest_error(dbias, dbias[0, :, -1], self._exact_bias), self._bias_bound
        return max(own, super().judge(*others), key=lambda pair: pair[0] / pair[1])


class DropoutReference(GradientReference):
    """Each library drops other weights. So its gradients must lie as far from those without dropout
    as float64's do, with weights dropped by PyTorch."""

    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        super().__init__(replace(problem, dropout=None), inputs)
        self._problem = problem
        self._distances = self._distances_of(self._gradients(inputs, torch.float64))

    def judge(self, *results: torch.Tensor) -> tuple[float, float]:
        """The largest relative difference in that distance, and its bound."""
        if not all(whole.isfinite().all() for whole in results):
            return torch.inf, DROPOUT_TOLERANCE
        own = self._distances_of([torch.cat(self._parts_of(whole), 1) for whole in results])
        return (own / self._distances - 1).abs().max().item(), DROPOUT_TOLERANCE

    def _distances_of(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        pairs = zip(gradients, self._exact, strict=True)
        return torch.stack([(gradient - exact).norm() for gradient, exact in pairs])


def reference_for(problem: Problem, inputs: Inputs) -> Reference | GradientReference:
    if problem.fp8:
        return fp8.reference_for(problem, inputs)
    if not problem.training:
        return Reference(problem, inputs)
    if problem.dropout:
        return DropoutReference(problem, inputs)
    kind = BiasGradientReference if problem.modifier == "bias" else GradientReference
    return kind(problem, inputs)


def _of_bias(inputs: Inputs, dtype: torch.dtype) -> torch.Tensor:
    assert inputs.attn_mask is not None
    assert inputs.dout is not None
    q, k, v, dout = (x[:, :, -1].to(dtype) for x in (inputs.q, inputs.k, inputs.v, inputs.dout))
    bias = inputs.attn_mask[0, -1].to(dtype).requires_grad_()
    out = (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v
    return torch.autograd.grad(out, bias, dout)[0]
