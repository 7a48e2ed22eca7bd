"""The seed of dropout, from PyTorch's generator."""

from typing import Any

import torch
from torch import Tensor
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

from ._options import Options, require_tensor

SEEDS = 2**62


def seeded(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Options:
    """Draws the seed on the device, by an ordinary random operation. PyTorch then sees to it that a
    graph's replay draws anew, and that a checkpoint's second pass draws the same."""
    require_tensor("q", q)
    if torch.compiler.is_dynamo_compiling() and _may_be_redrawn(q, k, v, options.get("sinks")):
        return {**options, "dropout_state": checkpoint(_draw_intact, q, use_reentrant=False)}
    return {**options, "dropout_state": torch.randint(SEEDS, (2,), device=q.device)}


def _draw_intact(q: Tensor) -> Any:
    """Inductor replaces the usual overload by operations that are outside the checkpoint."""
    return torch.ops.aten.randint.low_generator(0, SEEDS, (2,), generator=None, device=q.device)


def _may_be_redrawn(*inputs: Tensor | None) -> bool:
    """To save memory, the compiler may repeat any operation in the backward pass. It restores the
    generator first only for those in a checkpoint."""
    saves_memory = config.activation_memory_budget < 1 or config.aggressive_recomputation
    needs_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    return saves_memory and needs_gradient and torch.is_grad_enabled()
