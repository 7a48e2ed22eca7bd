import inspect
import math
from functools import partial

import pytest
import torch

import flashcore
from flashcore import attention, flash_attn_func
from oracle import DEVICE, assert_attention, gradients, normal, qkv


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("causal", [False, True])
def test_output_and_lse(dtype, causal):
    q, k, v = qkv(seq_q=70, seq_k=150, dtype=dtype)
    out, lse, probabilities = flash_attn_func(q, k, v, causal=causal, return_attn_probs=True)
    assert_attention(out, q, k, v, lse, causal=causal)
    assert probabilities is None
    assert torch.equal(flash_attn_func(q, k, v, causal=causal, deterministic=True), out)


@pytest.mark.parametrize(
    "options",
    [
        {"softmax_scale": 0.3},
        {"softmax_scale": 0.0, "causal": True},
        {"softmax_scale": -0.2, "causal": True},
        {"window_size": (5, 2)},
        {"window_size": [0, 0]},
        {"window_size": (5, 9), "causal": True},
        {"window_size": (2**40, 3)},
        {"softcap": 1.5},
    ],
    ids=str,
)
def test_options(options):
    q, k, v = qkv()
    assert_attention(flash_attn_func(q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_alibi_slopes(shape):
    q, k, v = qkv()
    slopes = torch.rand(shape, device=DEVICE)
    assert_attention(flash_attn_func(q, k, v, alibi_slopes=slopes), q, k, v, alibi_slopes=slopes)


def test_a_window_unbounded_to_the_left_is_causal():
    q, k, v = qkv()
    assert_attention(flash_attn_func(q, k, v, window_size=(-1, 0)), q, k, v, causal=True)


def test_rows_that_see_no_key_are_zero():
    q, k, v = qkv(seq_q=34, seq_k=1)
    out, lse, _ = flash_attn_func(q * 0, k, torch.ones_like(v), causal=True, return_attn_probs=True)
    assert (out[:, :33] == 0).all()
    assert (out[:, 33] == 1).all()
    assert (lse[..., :33] == -math.inf).all()


@pytest.mark.parametrize("empty", ["batch", "seq_q", "seq_k"])
def test_empty_problems(empty):
    q, k, v = qkv(**{empty: 0})
    assert torch.equal(flash_attn_func(q, k, v), torch.zeros_like(q))


@pytest.mark.parametrize(("dim", "dim_v"), [(1, 1), (20, 20), (64, 12), (80, 80), (192, 128)])
def test_head_dims(dim, dim_v):
    q, k, v = qkv(batch=1, dim=dim, dim_v=dim_v)
    assert_attention(flash_attn_func(q, k, v), q, k, v)


VIEWS = {
    "transposed": lambda: normal(2, 4, 19, 64).transpose(1, 2),
    "cut from a fused tensor": lambda: normal(2, 19, 3, 4, 64)[:, :, 1],
    "broadcast over the batch": lambda: normal(1, 19, 4, 64).expand(2, -1, -1, -1),
    "broadcast over the rows": lambda: normal(2, 1, 4, 64).expand(-1, 19, -1, -1),
    "one element into its storage": lambda: normal(2 * 19 * 4 * 64 + 1)[1:].view(2, 19, 4, 64),
    "with an odd stride": lambda: normal(2, 19, 4, 65)[..., :64],
    "with strided rows": lambda: normal(2, 19, 64, 4).transpose(2, 3),
    "with an odd stride on a dim of one": lambda: normal(4864).as_strided(
        (1, 19, 4, 64), (3, 256, 64, 1)
    ),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_give_what_copies_give(view):
    q, k, v = (VIEWS[view]() for _ in "qkv")
    copies = (t.clone(memory_format=torch.contiguous_format) for t in (q, k, v))
    assert torch.equal(flash_attn_func(q, k, v), flash_attn_func(*copies))


def test_stacked_forms():
    stacked = normal(2, 19, 3, 2, 64)
    q, k, v = stacked.unbind(2)
    arguments = (0.0, 0.2, True, (7, 0))
    expected = flash_attn_func(q, k, v, *arguments)
    assert_attention(expected, q, k, v, softmax_scale=0.2, causal=True, window_size=(7, 0))
    assert torch.equal(flashcore.flash_attn_qkvpacked_func(stacked, *arguments), expected)
    assert torch.equal(
        flashcore.flash_attn_kvpacked_func(q, stacked[:, :, 1:], *arguments), expected
    )


COMMON = (
    "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic "
    "return_attn_probs"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
FLASH_ATTN_2 = {
    "flash_attn_func": f"q k v {COMMON}",
    "flash_attn_qkvpacked_func": f"qkv {COMMON}",
    "flash_attn_kvpacked_func": f"q kv {COMMON}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {COMMON} block_table",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {COMMON}",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {COMMON}",
    "flash_attn_with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens "
    "cache_batch_idx cache_leftpad block_table softmax_scale causal window_size softcap "
    "rotary_interleaved alibi_slopes num_splits return_softmax_lse",
}


@pytest.mark.parametrize("name", FLASH_ATTN_2)
def test_arguments_are_in_the_order_of_flash_attn_2(name):
    assert (
        list(inspect.signature(getattr(flashcore, name)).parameters) == FLASH_ATTN_2[name].split()
    )


def test_one_dominant_key_in_bf16():
    q, k, v = qkv(batch=1, seq_q=64, seq_k=1024, heads=1, kv_heads=1, dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = 8, 0
    k[0, -1, 0, 0] = 24
    # In one part, so that the last key comes after the row's maximum was first taken.
    attend = partial(attention, splits=1)
    assert torch.equal(attend(q, k, v), v[:, -1:].expand_as(q))
    dq, _, _ = gradients(attend, (q, k, v), torch.randn_like(q))
    assert dq.abs().max() < 1e-3
