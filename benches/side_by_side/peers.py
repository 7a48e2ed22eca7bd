"""The calls of the other libraries. Each raises an exception for a problem that it lacks."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any

import torch

from . import arguments
from .arguments import Forward
from .inputs import Inputs
from .problem import Problem

MODULES = {"fa3": "flash_attn_interface", "fa4": "flash_attn.cute"}


def absent(peers: Iterable[str]) -> dict[str, str]:
    """The peers that cannot be imported, and why."""
    reasons = {}
    for peer in sorted(MODULES.keys() & peers):
        try:
            import_module(MODULES[peer])
        except Exception as error:  # A broken installation can raise anything.
            reasons[peer] = str(error)
    return reasons


def forward_call(peer: str, problem: Problem, inputs: Inputs) -> Forward:
    if problem.chosen_keys:
        raise NotImplementedError("it has no argument for chosen keys")
    if peer not in MODULES:
        return _pytorch(peer, problem, inputs)
    if problem.modifier:
        raise NotImplementedError("it has no argument for a mask or a bias")
    return (fa3_call if peer == "fa3" else _fa4)(import_module(MODULES[peer]), problem, inputs)


def _pytorch(backend: str, problem: Problem, inputs: Inputs) -> Forward:
    is_plain = not (problem.page_rows or problem.window or problem.deterministic)
    if problem.packed_lengths and is_plain and backend in ("pytorch", "flash"):
        # What `varlen_attn` calls, whose own signature differs from release to release.
        varlen = _output_of(torch.ops.aten._flash_attention_forward)
        return partial(varlen, *arguments.packed(problem, inputs), 0.0, problem.causal, False)
    return arguments.sdpa_call(torch.nn.functional.scaled_dot_product_attention, problem, inputs)


def fa3_call(library: Any, problem: Problem, inputs: Inputs) -> Forward:
    if problem.reads_cache:
        k, v, table = arguments.cache(inputs)
        used = arguments.used_keys(problem, inputs)
        q, queries = _queries(problem, inputs)
        if problem.latent:
            split = problem.value_dim
            q, k, queries["qv"] = q[..., split:], k[..., split:], q[..., :split]
        return partial(
            library.flash_attn_with_kvcache,
            *(q, k, v),
            cache_seqlens=used,
            page_table=table,
            causal=problem.causal,
            **queries,
        )
    options = arguments.flash_attn_options(problem)
    if problem.packed_lengths:
        varlen = library.flash_attn_varlen_func
        return partial(varlen, *arguments.packed(problem, inputs), **options)
    return partial(library.flash_attn_func, inputs.q, inputs.k, inputs.v, **options)


def _fa4(library: Any, problem: Problem, inputs: Inputs) -> Forward:
    varlen = _output_of(library.flash_attn_varlen_func)
    options = arguments.flash_attn_options(problem)
    if problem.reads_cache:
        k, v, table = arguments.cache(inputs)
        used = arguments.used_keys(problem, inputs)
        q, queries = _queries(problem, inputs)
        options |= {"seqused_k": used, "page_table": table, "num_splits": 0}
        return partial(varlen, q, k, v, **queries, **options)
    if problem.packed_lengths:
        q, k, v, *lengths = arguments.packed(problem, inputs)
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        return partial(varlen, q, k, v, **dict(zip(names, lengths, strict=True)), **options)
    return partial(_output_of(library.flash_attn_func), inputs.q, inputs.k, inputs.v, **options)


def _queries(problem: Problem, inputs: Inputs) -> tuple[torch.Tensor, dict[str, Any]]:
    """The queries of requests on a cache, and the arguments that say whose they are."""
    if (batch := arguments.as_batch(problem, inputs.q)) is not None:
        return batch, {}
    cu_seqlens = arguments.starts(problem.lengths_q, inputs)
    return inputs.q[0], {"cu_seqlens_q": cu_seqlens, "max_seqlen_q": max(problem.lengths_q)}


def _output_of(function: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    """For a function that returns the LSE too."""
    return lambda *given, **named: function(*given, **named)[0]
