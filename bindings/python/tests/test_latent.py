"""Latent attention (MLA), and chosen keys."""

from functools import partial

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
    lists = torch.tensor([[[30, 4, -1, 17, 32], [0, 9, 1 - 2**63, 2**32 + 7, 31]]], device=DEVICE)
    visible = (lists[..., None] == torch.arange(32, device=DEVICE)).any(-2)[:, None]
    out, lse = flashcore.attention(q, k, v, key_indices=lists, return_lse=True)
    assert_attention(out, q, k, v, lse, visible=visible)


@pytest.mark.parametrize("name", ["qv", "key_indices"])
def test_a_step_on_an_fp8_cache_may_have_no_queries(name):
    q, k, _ = latent()
    q, k = q[:, :0], k.to(torch.float8_e4m3fn)
    *inputs, qv = apart(q, k, k[..., :512]) if name == "qv" else (q, k, k[..., :512], None)
    lists = q.new_empty(1, 0, 5, dtype=torch.int32) if name == "key_indices" else None
    assert flashcore.attention(*inputs, qv=qv, key_indices=lists).shape == (1, 0, 8, 512)


@pytest.mark.parametrize(("dim", "first"), [(192, 0), (576, 0), (576, 64)])
def test_writes_to_columns_that_keys_and_values_share_must_agree(dim, first):
    q, new, _ = qkv(batch=1, seq_q=1, seq_k=1, heads=1, kv_heads=1, dim=dim)
    columns, slot = (..., slice(first, first + dim - 64)), integers([1])
    cache = new.new_zeros(1, 4, 1, dim).to(torch.float8_e4m3fn)
    write = partial(flashcore.write_cache, new[0], new[0][columns], cache, cache[columns], slot)
    half = torch.full((), 0.5, device=DEVICE)
    with pytest.raises(NotImplementedError, match="v_descale` must be the same tensor"):
        write(k_descale=half)
    write(k_descale=half, v_descale=half)
    assert torch.equal(cache[:, 1:2].float(), (2 * new).to(cache.dtype).float())
    if dim > 256:
        with pytest.raises(ValueError, match="`v` must be the same view"):
            flashcore.write_cache(new[0], -new[0][columns], cache, cache[columns], slot)

    cache, step = cache.half(), {"append": (new, new[columns]), "seqused_k": slot}
    attend = partial(flashcore.attention, q, cache, cache[columns], **step)
    with pytest.raises(NotImplementedError, match="rotary` would turn the values too"):
        attend(rotary=(*normal(2, 4, first // 2 + 8), "halves"))
    if first:
        attend(rotary=(*normal(2, 4, first // 2), "halves"))
        assert torch.equal(cache[:, 1:2][columns], new[columns])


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
