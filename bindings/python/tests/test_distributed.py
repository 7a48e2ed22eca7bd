"""Context parallelism in real processes, against float64 and against one device."""

import functools
import math
import weakref
from itertools import pairwise, product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import flashcore
from flashcore import _hooks, distributed
from flashcore.distributed import _ring
from oracle import DEVICE, assert_within_bound, integers, needs_gpu, normal, qkv, unfused
from ranks import Processes, on_ranks

METHODS = ["ring", "ulysses"]
TOKENS = 48
DOCUMENTS = [0, 1, 5, 5, 30, 36, 41, TOKENS]
CASES = {
    "full": {"batch": 2},
    "causal": {"causal": True, "kv_heads": 2, "dtype": torch.bfloat16},
    "multi-query": {"causal": True, "scale": 0.3},
    "ungrouped": {"causal": True, "kv_heads": None, "dim": 20, "dim_v": 12},
    "short-window": {"causal": True, "window": (3, None), "batch": 2},
    "long-window": {"window": (19, 7)},
    "documents": {"starts": DOCUMENTS},
    "causal-documents-in-a-window": {"starts": DOCUMENTS, "causal": True, "window": (14, -1)},
    "sinks": {"causal": True, "window": (9, 0), "sinks": True, "softcap": 5.0},
    "peaked": {"causal": True, "gain": 12, "dtype": torch.bfloat16},
    "cross": {"seq_k": 2 * TOKENS},
}


def reference(q, k, v, sinks=None, *, starts, causal=False, window=(-1, -1), scale=None, **options):
    window = [-1 if side is None else side for side in window]
    spans = [slice(*span) for span in pairwise(starts) if span[0] < span[1]] or [slice(None)]
    parts = [unfused(q[:, s], k[:, s], v[:, s], scale, causal, window, **options) for s in spans]
    out, lse = torch.cat([out for out, _ in parts], 1), torch.cat([lse for _, lse in parts], 2)
    if sinks is None:
        return out, lse
    total = torch.logaddexp(lse, sinks[:, None])
    return out * (lse - total).exp().mT[..., None], total


def both_passes(function, inputs, seeds):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out, lse = function(*leaves)
    return out.detach(), lse.detach(), *torch.autograd.grad((out, lse), leaves, seeds)


def with_options(function, starts, options):
    """`function` of (batch, seq, heads, dim) tensors, which packs them if there are documents."""

    def call(q, k, v, sinks=None):
        if not starts:
            return function(q, k, v, sinks=sinks, return_lse=True, **options)
        packing = {"cu_seqlens_q": integers(starts), "cu_seqlens_k": integers(starts)}
        out, lse = function(q[0], k[0], v[0], sinks=sinks, return_lse=True, **packing, **options)
        return out[None], lse[None]

    return call


def agrees(group, method, batch=1, kv_heads=1, starts=(), sinks=False, gain=1, **options):
    # Ulysses on 3 ranks splits a group of query heads, and 4 ranks outnumber the KV heads.
    heads = math.lcm(2 * (kv_heads or 1), dist.get_world_size(group) if method == "ulysses" else 1)
    sizes = {"seq_q": TOKENS, "seq_k": options.get("seq_q", TOKENS)}
    sizes |= {
        x: options.pop(x) for x in ("seq_q", "seq_k", "dim", "dim_v", "dtype") if x in options
    }
    q, k, v = qkv(batch, heads=heads, kv_heads=kv_heads or heads, **sizes)
    q *= gain
    learned = [normal(heads, dtype=torch.float32)] if sinks else []
    if options.pop("alibi", False):
        options["alibi_slopes"] = normal(batch, heads, dtype=torch.float32).abs()
    dout = normal(*q.shape[:-1], v.shape[-1], dtype=q.dtype)
    dlse = normal(batch, heads, q.shape[1], dtype=torch.float32)

    how = {"group": group, "method": method}
    shares = [distributed.shard(x, **how) for x in (q, k, v)]
    seeds = distributed.shard(dout, **how), distributed.shard(dlse, dim=2, **how)
    call = with_options(functools.partial(distributed.attention, **how), starts, options)
    results = both_passes(call, shares + learned, seeds)
    wholes = [distributed.unshard(x, dim=1 + (x.ndim == 3), **how) for x in results[:5]]
    for dsinks in results[5:]:
        dist.all_reduce(dsinks, group=group)
        wholes.append(dsinks)
    if dist.get_rank(group):
        return

    inputs, seeds = [q, k, v, *learned], (dout, dlse)
    single = both_passes(with_options(flashcore.attention, starts, options), inputs, seeds)
    exact, rounded = (
        both_passes(
            functools.partial(reference, starts=starts, **options),
            *([x.to("cpu", dtype) for x in tensors] for tensors in (inputs, seeds)),
        )
        for dtype in (torch.float64, q.dtype)
    )
    assert_within_bound(wholes[0], exact[0], rounded[0])
    torch.testing.assert_close(wholes[1].cpu(), exact[1].float(), atol=2e-3, rtol=1e-4)
    for gradient, *references in zip(wholes[2:], exact[2:], rounded[2:], strict=True):
        assert_within_bound(gradient.to(q.dtype), *references, times=3, floor=2e-4)
    # A sink's gradient is one sum that mostly cancels, so its own size is no scale for its error.
    for ours, theirs in zip(wholes[:5], single[:5], strict=True):
        assert (ours - theirs).float().norm() <= 2 * torch.finfo(q.dtype).eps * theirs.norm()


def groups_and_cases():
    """In the simulator, which is slow, most cases get one size of group."""
    for (index, case), ranks in product(enumerate(CASES), (2, 3, 4)):
        if DEVICE == "cuda" or case.startswith("causal") or ranks == 2 + index % 3:
            yield ranks, case


@pytest.mark.parametrize(("ranks", "case"), list(groups_and_cases()))
@pytest.mark.parametrize("method", METHODS)
def test_both_passes(ranks, method, case):
    on_ranks(ranks, agrees, method, **CASES[case])


def test_chunks_of_several_tiles():
    on_ranks(2, agrees, "ring", seq_q=4 * 135, window=(150, 0))


def test_what_only_ulysses_does():
    on_ranks(2, agrees, "ulysses", batch=2, seq_k=2 * TOKENS, causal=True, alibi=True)


@needs_gpu
def test_nccl_with_one_rank():
    processes = Processes(1, "nccl")
    try:
        for method in METHODS:
            for case in CASES.values():
                assert processes.run(1, agrees, method, **case) == [None]
    finally:
        processes.close()


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made under this mode ever hold."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.live |= {x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)}
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def memory_of_a_share(group):
    inputs = [x.requires_grad_() for x in qkv(1, 64, 64, 2, 1)]
    with PeakMemory() as memory:
        distributed.attention(*inputs, group=group).backward(inputs[0])
    return memory.peak


def test_the_rings_memory_follows_the_share_and_not_the_sequence():
    assert max(on_ranks(4, memory_of_a_share)) <= 1.05 * max(on_ranks(3, memory_of_a_share))


def margins(group, arch=None, **options):
    """The `sm_margin` of each call that the ring makes, in the forward and the backward pass."""
    inputs = [x.requires_grad_() for x in qkv(1, 4, 4, 1, 1)]
    with (
        _hooks.forcing(arch=arch),
        mock.patch.object(_ring, "attend", wraps=_ring.attend) as forward,
        mock.patch.object(_ring, "differentiate", wraps=_ring.differentiate) as backward,
    ):
        distributed.attention(*inputs, group=group, **options).sum().backward()
    return [call.args[-1]["sm_margin"] for call in forward.mock_calls + backward.mock_calls]


@pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper"
)
def test_sms_are_left_free_during_transfers():
    assert on_ranks(2, margins) == [[4, 0, 4, 4]] * 2
    assert on_ranks(2, margins, sm_margin=1) == [[1, 0, 1, 1]] * 2
    assert on_ranks(2, margins, "sm_80") == [[0, 0, 0, 0]] * 2


def layouts(group, method):
    tokens = torch.arange(12.0, device=DEVICE).expand(2, 12).requires_grad_()
    share = distributed.shard(tokens, group=group, method=method)
    whole = distributed.unshard(share, group=group, method=method)
    assert torch.equal(whole, tokens)
    assert torch.equal(torch.autograd.grad(whole, share, tokens)[0], share)
    assert torch.equal(distributed.shard(tokens[0], group=group, method=method, dim=-1), share[0])
    return share[0].tolist()


def test_layouts():
    assert on_ranks(3, layouts, "ring") == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]
    assert on_ranks(3, layouts, "ulysses") == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def spellings(group, method):
    call = functools.partial(distributed.attention, group=group, method=method, causal=True)
    q, k, v = (distributed.shard(x, group=group, method=method) for x in qkv(1, 16, 16, 2, 1))
    expected = call(q, k, v)
    flipped = call(*(x.transpose(1, 2) for x in (q, k, v)), heads_first=True)
    assert torch.equal(flipped.transpose(1, 2), expected)
    idle = {"window": (None, -2), "dropout": 0.0, "mask": None} if dist.get_rank(group) else {}
    assert torch.equal(call(q, k, v, **idle), expected)
    with torch.inference_mode():
        assert torch.equal(call(q, k, v), expected)
    assert torch.equal(torch.compile(lambda x: call(x, k, v) * 2, backend="eager")(q), expected * 2)
    assert call(q[:, :0], k[:, :0], v[:, :0]).shape == (1, 0, 2, 64)

    def gradients(function, index):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        results = function(*leaves, return_lse=True, deterministic=True)
        loss = results[index].sum() + (0 * results[1 - index].sum() if function is call else 0)
        return torch.autograd.grad(loss, leaves)

    checkpointed = functools.partial(torch.utils.checkpoint.checkpoint, call, use_reentrant=False)
    for used in (0, 1):
        torch.testing.assert_close(gradients(checkpointed, used), gradients(call, used))


@pytest.mark.parametrize("method", METHODS)
def test_other_ways_to_call(method):
    on_ranks(2, spellings, method)
