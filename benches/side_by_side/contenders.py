"""The call that each contender makes, through its library's public interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashcore
from flashcore import _hooks

from .inputs import Inputs, in_pages
from .problem import Problem
from .suites import OURS, Contender

Results = tuple[torch.Tensor, ...]
"""The output or, in training, the gradients of Q, K and V."""

Call = Callable[[], Results]

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def selecting(contender: Contender) -> AbstractContextManager[object]:
    """Within this, calls reach the contender's back end or kernel."""
    if contender.backend in BACKENDS:
        return sdpa_kernel(BACKENDS[contender.backend])
    if contender.kernel or contender.arch:
        return _hooks.forcing(
            kernel=contender.kernel, kernels=contender.kernels, arch=contender.arch
        )
    return nullcontext()


def make_call(contender: Contender, inputs: Inputs) -> Call:
    """A call with every argument ready, so that none of their preparation is timed."""
    forward = _forward_call(contender, inputs)
    if inputs.dout is None:
        return lambda: (forward(),)
    dout = in_layout_of_q(contender, inputs.dout)  # A transposition is its own inverse.

    def both_passes() -> Results:
        # Fresh leaves, since autograd ties a leaf to the stream on which it was first used.
        leaves = [tensor.detach().requires_grad_() for tensor in forward.args[:3]]
        return torch.autograd.grad(forward.func(*leaves, **forward.keywords), leaves, dout)

    return both_passes


def _forward_call(contender: Contender, inputs: Inputs) -> partial[torch.Tensor]:
    problem = contender.problem
    if _uses_flash_attn_interface(contender):
        return _flash_attn_call(problem, inputs)
    library = flashcore if is_ours(contender) else torch.nn.functional
    return partial(
        library.scaled_dot_product_attention,
        *(tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v)),
        attn_mask=inputs.attn_mask,
        is_causal=problem.causal,
        enable_gqa=problem.heads != problem.kv_heads,
    )


def in_layout_of_q(contender: Contender, out: torch.Tensor) -> torch.Tensor:
    """What a call returned, as (batch, seq, heads, dim)."""
    if not _uses_flash_attn_interface(contender):
        return out.transpose(1, 2)
    return out[None] if contender.problem.packed_lengths else out


def is_ours(contender: Contender) -> bool:
    return contender.backend in (OURS, "sdpa")


def _uses_flash_attn_interface(contender: Contender) -> bool:
    return contender.backend == OURS and contender.problem.modifier is None


def _flash_attn_call(problem: Problem, inputs: Inputs) -> partial[torch.Tensor]:
    q, k, v = inputs.q, inputs.k, inputs.v
    integers = partial(torch.tensor, dtype=torch.int32, device=q.device)
    if problem.decode:
        table = None
        if problem.page_rows:
            k, v, table = in_pages(inputs, problem.page_rows)
        used = integers([problem.seq] * problem.batch)
        return partial(
            flashcore.flash_attn_with_kvcache, q, k, v, cache_seqlens=used, block_table=table
        )
    if lengths := problem.packed_lengths:
        starts, longest = integers([0, *accumulate(lengths)]), max(lengths)
        arguments = (q[0], k[0], v[0], starts, starts, longest, longest)
        return partial(flashcore.flash_attn_varlen_func, *arguments, causal=problem.causal)
    window = (problem.window - 1, 0) if problem.window else (-1, -1)
    return partial(flashcore.flash_attn_func, q, k, v, causal=problem.causal, window_size=window)
