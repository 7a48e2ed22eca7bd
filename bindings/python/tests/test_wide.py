"""Head dims above 256, through each interface."""

import pytest
import torch

import flashcore
from flashcore import _hooks, fa3
from oracle import assert_attention, assert_gradients, gradients, integers, normal, qkv, unfused


def wide(dim=512, dim_v=None):
    return qkv(batch=1, seq_q=9, seq_k=21, heads=2, kv_heads=1, dim=dim, dim_v=dim_v)


def heads_first(sdpa):
    def attend(*inputs):
        return sdpa(*(x.transpose(1, 2) for x in inputs), enable_gqa=True).transpose(1, 2)

    return attend


def packed(q, k, v):
    starts = (integers([0, x.shape[1]]) for x in (q, k))
    return flashcore.flash_attn_varlen_func(q[0], k[0], v[0], *starts, 9, 21)[None]


def patched(*inputs):
    with flashcore.patch_torch():
        return heads_first(torch.nn.functional.scaled_dot_product_attention)(*inputs)


@pytest.mark.parametrize(
    ("function", "dims"),
    [
        (flashcore.attention, (512,)),
        (flashcore.flash_attn_func, (300,)),
        (packed, (264,)),
        (fa3.flash_attn_func, (64, 512)),
        (heads_first(flashcore.scaled_dot_product_attention), (384,)),
        (patched, (512,)),
    ],
)
def test_both_passes(function, dims):
    inputs = [x.requires_grad_() for x in wide(*dims)]
    with _hooks.recording_kernels() as kernels:
        out = function(*inputs)
        dout = normal(*out.shape)
        actual = torch.autograd.grad(out, inputs, dout)
    assert [name.startswith("wide") for name in kernels] == [True, True]
    assert_attention(out, *inputs)
    assert_gradients(actual, lambda *x: unfused(*x)[0], [x.detach() for x in inputs], dout)


def test_a_learned_bias():
    inputs, dout = (*wide(), normal(1, 2, 9, 21)), normal(1, 9, 2, 512)

    def exact(q, k, v, bias):
        scores = torch.einsum("bihd,bjd->bhij", q, k[:, :, 0]) * 512**-0.5 + bias
        return torch.einsum("bhij,bjd->bihd", scores.softmax(-1), v[:, :, 0])

    actual = gradients(lambda q, k, v, bias: flashcore.attention(q, k, v, bias=bias), inputs, dout)
    assert_gradients(actual, exact, inputs, dout)


def test_a_decode_step_appends_to_a_cache():
    q, k, v = wide()
    caches = [x.clone() for x in (k, v)]
    for cache in caches:
        cache[:, 20] = 0
    new = k[:, 20:], v[:, 20:]
    out = flashcore.flash_attn_with_kvcache(q[:, :1], *caches, *new, cache_seqlens=20)
    assert_attention(out, q[:, :1], k, v)


def test_older_cards_have_only_the_forward_pass():
    inputs = wide(328)
    with _hooks.forcing(arch="sm_86"):
        assert_attention(flashcore.attention(*inputs), *inputs)
        with pytest.raises(NotImplementedError, match="backward pass on sm_86 takes up to 256"):
            gradients(flashcore.attention, inputs, inputs[0])


def test_on_older_cards_the_patch_leaves_them_to_pytorch():
    with _hooks.forcing(arch="sm_86"), flashcore.patch_torch() as patch:
        heads_first(torch.nn.functional.scaled_dot_product_attention)(*wide())
    assert [fallback.reason for fallback in patch.fallbacks] == ["a head dim is over 256"]


@pytest.mark.parametrize(("dims", "limit"), [((640, 512), 576), ((512, 520), 512)])
def test_wider_heads_are_refused_with_the_limit(dims, limit):
    with pytest.raises(NotImplementedError, match=str(limit)):
        flashcore.attention(*wide(*dims))
