"""The call that each contender makes, through its library's public interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashcore
from flashcore import _hooks

from . import arguments, fp8, mask_calls, peers
from .arguments import Forward
from .cells import OURS, Contender
from .inputs import Inputs
from .problem import Problem

Results = tuple[torch.Tensor, ...]
"""The output or, in training, the gradients of Q, K, V and any bias."""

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
    if contender.kernel or contender.backward_kernel or contender.arch:
        return _hooks.forcing(
            kernel=contender.kernel,
            backward_kernel=contender.backward_kernel,
            kernels=contender.kernels,
            arch=contender.arch,
        )
    return nullcontext()


def make_call(contender: Contender, inputs: Inputs) -> Call:
    """A call with every argument ready, so that none of their preparation is timed."""
    forward = _forward_call(contender, inputs)
    if inputs.dout is None:
        return lambda: (forward(),)
    dout = inputs.dout.transpose(1, 2) if _has_heads_first(contender) else inputs.dout
    if contender.problem.packed_lengths:
        dout = dout[0]
    tensors, others = forward.args[:3], forward.args[3:]
    biases = ["attn_mask"] if contender.problem.modifier == "bias" else []

    def recorded() -> tuple[torch.Tensor, list[torch.Tensor]]:
        # Fresh leaves, since autograd ties a leaf to the stream on which it was first used.
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        learned = {name: forward.keywords[name].detach().requires_grad_() for name in biases}
        out = forward.func(*leaves, *others, **forward.keywords | learned)
        return out, [*leaves, *learned.values()]

    if contender.problem.backward_only:
        recorded_once = cache(recorded)
        return lambda: torch.autograd.grad(*recorded_once(), dout, retain_graph=True)
    return lambda: torch.autograd.grad(*recorded(), dout)


def in_layout_of_q(contender: Contender, out: torch.Tensor) -> torch.Tensor:
    """What a call returned, as (batch, seq, heads, dim)."""
    if _has_heads_first(contender):
        return out.transpose(1, 2)
    return out.reshape(contender.problem.batch, -1, *out.shape[-2:])


def _has_heads_first(contender: Contender) -> bool:
    """Whether the call has PyTorch's signature."""
    if contender.problem.pattern:
        return True
    if contender.backend == OURS:
        return bool(contender.problem.modifier or contender.problem.dropout)
    return (
        contender.backend in ("sdpa", "pytorch", *BACKENDS) and not contender.problem.packed_lengths
    )


def _forward_call(contender: Contender, inputs: Inputs) -> Forward:
    problem = contender.problem
    if problem.pattern:
        return mask_calls.forward_call(contender.backend, problem, inputs)
    if problem.fp8:
        return fp8.forward_call(contender, inputs)
    if contender.is_peer:
        return peers.forward_call(contender.backend, problem, inputs)
    if _has_heads_first(contender):
        return arguments.sdpa_call(flashcore.scaled_dot_product_attention, problem, inputs)
    if contender.backend == "qv":
        return peers.fa3_call(flashcore.fa3, problem, inputs)
    if (chosen := inputs.key_indices) is not None:
        return partial(flashcore.attention, inputs.q, inputs.k, inputs.v, key_indices=chosen)
    if contender.backend == "attention":
        return partial(flashcore.attention, inputs.q, inputs.k, inputs.v, causal=problem.causal)
    if problem.reads_cache:
        return _call_on_cache(problem, inputs)
    options = arguments.flash_attn_options(problem)
    if problem.alibi or problem.softcap:
        options |= {"alibi_slopes": inputs.slopes, "softcap": problem.softcap or 0.0}
    if problem.packed_lengths:
        varlen = flashcore.flash_attn_varlen_func
        return partial(varlen, *arguments.packed(problem, inputs), **options)
    return partial(flashcore.flash_attn_func, inputs.q, inputs.k, inputs.v, **options)


def _call_on_cache(problem: Problem, inputs: Inputs) -> Forward:
    k, v, table = arguments.cache(inputs)
    options: dict[str, Any] = {"block_table": table, "causal": problem.causal}
    if (q := arguments.as_batch(problem, inputs.q)) is not None:
        used = arguments.used_keys(problem, inputs)
        return partial(flashcore.flash_attn_with_kvcache, q, k, v, cache_seqlens=used, **options)
    return partial(
        flashcore.flash_attn_varlen_func,
        inputs.q[0],
        k,
        v,
        cu_seqlens_q=arguments.starts(problem.lengths_q, inputs),
        cu_seqlens_k=arguments.starts(problem.lengths_k, inputs),
        max_seqlen_q=max(problem.lengths_q),
        max_seqlen_k=max(problem.lengths_k),
        **options,
    )
