"""Latent attention (MLA), and chosen keys."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import flashcore
from flashcore import _hooks, fa3
from oracle import DEVICE, assert_attention, either_way, gradients, integers, normal, qkv


def latent(rotary_dim=64, dim_v=512):
    """Queries and keys with the values' columns first, and the values as a view."""
    q, k, _ = qkv(batch=1, seq_q=2, seq_k=32, heads=8, kv_heads=1, dim=dim_v + rotary_dim)
    return q, k, k[..., :dim_v]


def apart(q, k, v):
    """Q, K, V and `qv` as FlashAttention-3 takes them."""
    split = v.shape[-1]
    return q[..., split:], k[..., split:], v, q[..., :split]


@either_way
def test_values_that_are_a_view_of_the_keys_run_on_a_latent_kernel():
    inputs = latent()
    with _hooks.recording_kernels() as kernels:
        out, lse = flashcore.attention(*inputs, causal=True, return_lse=True)
    assert "latent" in kernels[0]
    assert_attention(out, *inputs, lse, causal=True)


def by_pages(q, k, v, qv):
    pages = (x[0].unflatten(0, (2, 16)).flip(0) for x in (k, v))
    return fa3.flash_attn_with_kvcache(q, *pages, qv=qv, page_table=integers([[1, 0]]))


def by_lengths(q, k, v, qv):
    starts = integers([0, 2]), integers([0, 32])
    return fa3.flash_attn_varlen_func(q[0], k[0], v[0], *starts, 2, 32, qv=qv[0])[None]


def with_heads_first(*inputs):
    q, k, v, qv = (x.transpose(1, 2) for x in inputs)
    return flashcore.attention(q, k, v, qv=qv, heads_first=True).transpose(1, 2)


def dense(q, k, v, qv):
    return fa3.flash_attn_func(q, k, v, None, False, qv)


@pytest.mark.parametrize(
    ("function", "dims"),
    [
        (dense, (64, 512)),
        (dense, (32, 100)),
        (dense, (20, 128)),
        (by_pages, (64, 512)),
        (by_lengths, (64, 256)),
        (with_heads_first, (64, 512)),
        (torch.compile(dense, backend="aot_eager", fullgraph=True), (64, 512)),
    ],
)
def test_qv(function, dims):
    inputs = latent(*dims)
    assert_attention(function(*apart(*inputs)), *inputs)


@either_way
def test_chosen_keys():
    q, k, v = latent()
    lists = torch.tensor([[[30, 4, -1, 17, 32], [0, 9, 31, 1 << 20, 5]]], device=DEVICE)
    visible = (lists[..., None] == torch.arange(32, device=DEVICE)).any(-2)[:, None]
    out, lse = flashcore.attention(q, k, v, key_indices=lists, return_lse=True)
    assert_attention(out, q, k, v, lse, visible=visible)


def test_flops_count_the_chosen_keys_and_qv():
    q, k, v, qv = (x.to("meta") for x in apart(*latent()))
    with FlopCounterMode(display=False) as counter:
        flashcore.attention(q, k, v, qv=qv, key_indices=q.new_empty(1, 2, 5, dtype=torch.int32))
    assert counter.get_total_flops() == 2 * 2 * 8 * 5 * (576 + 512)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ValueError, {"qv": normal(1, 2, 8, 120)}),
        (ValueError, {"qv": normal(1, 2, 8, 125)}),
        (ValueError, {"qv": normal(1)[0]}),
        (TypeError, {"qv": normal(1, 2, 8, 128, dtype=torch.bfloat16)}),
        (TypeError, {"key_indices": normal(1, 2, 5)}),
        (ValueError, {"key_indices": integers([[1, 2]])}),
        (NotImplementedError, {"key_indices": integers([[[0] * 4097] * 2])}),
    ],
)
def test_a_bad_argument_is_named(kind, options):
    with pytest.raises(kind, match=next(iter(options))):
        flashcore.attention(*apart(*latent(64, 128))[:3], **options)


@pytest.mark.parametrize("name", ["qv", "key_indices"])
def test_neither_has_a_backward_pass_or_runs_on_older_cards(name):
    *inputs, qv = apart(*latent(64, 128))
    options = {name: qv if name == "qv" else integers([[[3], [4]]])}
    with pytest.raises(NotImplementedError, match=f"{name}.* no backward pass"):
        gradients(lambda *x: flashcore.attention(*x, **options), inputs, qv)
    with _hooks.forcing(arch="sm_80"), pytest.raises(NotImplementedError, match=name):
        flashcore.attention(*inputs, **options)
