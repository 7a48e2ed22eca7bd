"""Inputs, unfused attention, and the accuracy bound."""

import math
from itertools import pairwise

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
either_way = pytest.mark.usefixtures("_either_way")


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape).to(DEVICE, dtype)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def qkv(batch=2, seq_q=19, seq_k=37, heads=4, kv_heads=2, dim=64, dim_v=None, dtype=torch.float16):
    return (
        normal(batch, seq_q, heads, dim, dtype=dtype),
        normal(batch, seq_k, kv_heads, dim, dtype=dtype),
        normal(batch, seq_k, kv_heads, dim_v or dim, dtype=dtype),
    )


def unfused(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0,
    alibi_slopes=None,
    factors=1,
    attention_chunk=0,
    visible=None,
):
    """The output and LSE of `flash_attn_func`, computed in the tensors' own type.

    The weights are multiplied by `factors`, as dropout does. `visible` is a bool mask.
    """
    k, v = (cache.repeat_interleave(q.shape[2] // cache.shape[2], 2) for cache in (k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    seq_q, seq_k = scores.shape[2:]
    age = torch.arange(seq_k - seq_q, seq_k)[:, None] - torch.arange(seq_k)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.cpu()[..., None, None] * age.abs()).to(q.dtype)
    left, right = (math.inf if reach < 0 else reach for reach in window_size)
    scores = scores.masked_fill((age > left) | (-age > (0 if causal else right)), -math.inf)
    if attention_chunk:
        keys = torch.arange(seq_k)
        is_apart = (age + keys) // attention_chunk != keys // attention_chunk
        scores = scores.masked_fill(is_apart, -math.inf)
    if visible is not None:
        scores = scores.masked_fill(~visible.cpu(), -math.inf)
    weights = (scores.softmax(-1).nan_to_num() * factors).to(q.dtype)
    return torch.einsum("bhij,bjhd->bihd", weights, v), scores.logsumexp(-1)


def rotated(x, cos, sin, interleaved):
    half = cos.shape[-1]
    pair = (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    first, second = pair if interleaved else (slice(half), slice(half, 2 * half))
    cos, sin, result = cos[:, None].double(), sin[:, None].double(), x.double()
    a, b = result[..., first].clone(), result[..., second].clone()
    result[..., first], result[..., second] = a * cos - b * sin, a * sin + b * cos
    return result.to(x.dtype)


def assert_within_bound(out, exact, rounded, times=2, floor=1e-5):
    """At most `times` the error of the `rounded` computation, plus a rounding step and `floor`."""
    assert (out.shape, out.dtype) == (exact.shape, rounded.dtype)
    if exact.numel():
        _, exponent = math.frexp(exact.abs().max())
        step = 2.0 ** (exponent - 1) * torch.finfo(out.dtype).eps
        bound = times * (rounded.double() - exact).abs().max() + step + floor
        assert (out.cpu().double() - exact).abs().max() <= bound


def assert_attention(out, q, k, v, lse=None, **options):
    exact, exact_lse = unfused(*(t.detach().cpu().double() for t in (q, k, v)), **options)
    rounded, _ = unfused(*(t.detach().cpu() for t in (q, k, v)), **options)
    assert_within_bound(out.detach(), exact, rounded)
    if lse is not None:
        torch.testing.assert_close(lse.detach().cpu(), exact_lse.float(), atol=2e-3, rtol=1e-4)


def assert_step(out, q, caches, table, starts, used, lse=None, **options):
    """Holds each request of a packed step over a paged cache to the bound."""
    for pages, (start, end), length in zip(table, pairwise(starts.tolist()), used, strict=True):
        k, v = (cache[pages].flatten(0, 1)[None, :length] for cache in caches)
        rows = slice(start, end)
        own_lse = None if lse is None else lse[None, :, rows]
        assert_attention(out[None, rows], q[None, rows], k, v, own_lse, **options)


def paged(batch, slots, page_size, dim=64):
    """K and V side by side in shuffled pages, as two views, and the block table."""
    pages = -(-slots // page_size)
    cache = normal(batch * pages, 2, page_size, 2 * dim)
    table = torch.randperm(batch * pages).view(batch, pages).to(DEVICE, torch.int32)
    return cache.transpose(1, 2).split(dim, -1), table


def gradients(function, inputs, dout):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*leaves), leaves, dout)


def assert_gradients(actual, function, inputs, dout):
    """Holds gradients to the bound, against autograd through `function` on the CPU."""
    exact, rounded = (
        gradients(function, [t.to("cpu", dtype) for t in inputs], dout.to("cpu", dtype))
        for dtype in (torch.float64, dout.dtype)
    )
    for trio in zip(actual, exact, rounded, strict=True):
        assert_within_bound(*trio, times=3, floor=2e-4)
