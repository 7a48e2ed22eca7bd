"""The calls on a sparse mask. All take (batch, heads, seq, dim), and a mask that is built."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import flashcore

from .arguments import Forward
from .cells import OURS
from .inputs import Inputs
from .mask_mods import mask_mod
from .patterns import Pattern
from .peers import MODULES
from .problem import Problem


def pytorch_block_mask(pattern: Pattern, seq: int, device: torch.device) -> BlockMask:
    return create_block_mask(mask_mod(pattern, seq, device), None, None, seq, seq, device)


def forward_call(backend: str, problem: Problem, inputs: Inputs) -> Forward:
    assert problem.pattern is not None
    assert inputs.attn_mask is not None
    tensors = [tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v)]
    ours = partial(flashcore.attention, *tensors, heads_first=True)
    if backend == OURS:
        return partial(ours, block_mask=flashcore.make_block_mask(inputs.attn_mask))
    if backend == "as-tensor":
        return partial(ours, mask=inputs.attn_mask)
    if backend == "flex-fa4":
        import_module(MODULES["fa4"])
    attend: Callable[..., Any] = flashcore.flex_attention
    return partial(
        attend if backend == "as-flex" else compiled_anew(flex_attention),
        *tensors,
        block_mask=pytorch_block_mask(problem.pattern, problem.seq, inputs.q.device),
        enable_gqa=problem.heads != problem.kv_heads,
        kernel_options={"BACKEND": "FLASH"} if backend == "flex-fa4" else None,
    )


def compiled_anew(function: Callable[..., Any]) -> Callable[..., Any]:
    """Past its limit of recompilations, PyTorch would run the unfused code without a word."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    return torch.compile(function, dynamic=False, fullgraph=True)
