"""Attention as its formula, on (batch, seq, heads, dim)."""

import torch


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def attention(
    q, k, v, scale=None, window=(99, 99), top_left=False, softcap=0, slopes=None, bias=0, sinks=None
):
    """The output and the LSE."""
    q, k, v = (x.double().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (q, k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (scale or q.shape[3] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    positions = torch.arange(q.shape[1]) + (0 if top_left else k.shape[1] - q.shape[1])
    ahead = torch.arange(k.shape[1]) - positions[:, None]
    if slopes is not None:
        scores = scores - slopes[..., None, None] * ahead.abs()
    scores = (scores + bias).masked_fill((ahead < -window[0]) | (ahead > window[1]), -torch.inf)
    lse = scores.logsumexp(3)
    if sinks is not None:
        lse = lse.logaddexp(sinks[:, None].double())
    return torch.einsum("bhij,bjhd->bihd", (scores - lse[..., None]).exp(), v), lse


def assert_close(actual, expected):
    """Tells one meaning of an argument from another. Other tests hold the accuracy bound."""
    torch.testing.assert_close(actual.double(), expected.double(), atol=1e-2, rtol=1e-2)
