"""FlashAttention-3's signatures. Arguments go by position wherever that tests their order."""

import math

import pytest
import torch

from flashcore import fa3
from oracle import (
    DEVICE,
    assert_attention,
    assert_gradients,
    assert_step,
    gradients,
    integers,
    normal,
    paged,
    qkv,
    rotated,
    unfused,
)

NO_DESCALES = (None, None, None)
SCORES = {"softmax_scale": 0.2, "causal": True, "window_size": (9, 3), "softcap": 2.0}


@pytest.mark.parametrize("num_splits", [-1, 0, 3])
def test_dense(num_splits):
    q, k, v = qkv()
    rest = (num_splits, True, False, 0, True)
    out, lse = fa3.flash_attn_func(q, k, v, 0.2, True, None, *NO_DESCALES, (9, 3), 16, 2.0, *rest)
    assert_attention(out, q, k, v, lse, attention_chunk=16, **SCORES)


def test_dense_gradients():
    inputs, dout = qkv(batch=1), normal(1, 19, 4, 64)
    actual = gradients(lambda *x: fa3.flash_attn_func(*x, deterministic=True), inputs, dout)
    assert_gradients(actual, lambda *x: unfused(*x)[0], inputs, dout)


def test_varlen_with_used_lengths():
    q, k, v = qkv(batch=1)
    lengths = (*integers([[0, 7, 19], [0, 20, 37]]), 12, 20, *integers([[5, 12], [20, 14]]))
    scores = (0.2, True, None, *NO_DESCALES, (9, 3), 16, 2.0)
    out, lse = fa3.flash_attn_varlen_func(
        q[0], k[0], v[0], *lengths, *scores, 2, None, False, 0, True
    )
    for rows, keys in ((slice(5), slice(20)), (slice(7, 19), slice(20, 34))):
        inputs = (q[:, rows], k[:, keys], v[:, keys])
        assert_attention(out[None, rows], *inputs, lse[None, :, rows], attention_chunk=16, **SCORES)
    assert not out[5:7].any()


def test_varlen_takes_a_padded_batch():
    (q, k, v), used = qkv(), integers([30, 30])
    out = fa3.flash_attn_varlen_func(q, k, v, None, None, None, None, seqused_k=used)
    assert_attention(out, q, k[:, :30], v[:, :30])


def test_a_packed_step_that_appends_to_pages():
    (caches, table), q, (k, v) = paged(2, 24, 1), normal(5, 4, 64), normal(2, 5, 2, 64)
    starts, used, angles = integers([0, 4, 5]), integers([14, 20]), 6 * normal(30, 16)
    cos, sin, positions = angles.cos(), angles.sin(), [20, 21, 22, 23, 1]
    turned_q, turned_k = (rotated(x, cos[positions], sin[positions], False) for x in (q, k))
    metadata = fa3.get_scheduler_metadata(2, 4, 24, 4, 2, 64, used, q.dtype, cu_seqlens_q=starts)
    assert (metadata.dtype, metadata.device) == (torch.int32, used.device)

    layout = (used, None, None, table, starts, starts, 4, integers([20, 1]))
    scores = (0.2, True, (9, 3), 16, 2.0)
    rest = (False, metadata, 2, True, 0, True)
    out, lse, _, _ = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, None, cos, sin, *layout, *NO_DESCALES, *scores, *rest
    )
    written = torch.cat([table[0, 14:18], table[1, 20:21]])
    torch.testing.assert_close([cache[written, 0] for cache in caches], [turned_k, v])
    assert_step(out, turned_q, caches, table, starts, [18, 21], lse, attention_chunk=16, **SCORES)


def test_one_length_for_a_packed_step():
    (caches, table), q, starts = paged(2, 24, 8), normal(5, 4, 64), integers([0, 4, 5])
    layout = {"page_table": table, "cu_seqlens_q": starts, "max_seqlen_q": 4}
    out = fa3.flash_attn_with_kvcache(q, *caches, cache_seqlens=20, **layout)
    assert_step(out, q, caches, table, starts, [20, 20])


def test_cache_entries_and_left_padding():
    q, (_, k, v) = normal(1, 1, 4, 64), qkv(batch=3)
    out = fa3.flash_attn_with_kvcache(q, k, v, *[None] * 5, *integers([[30], [2], [11]]))
    assert_attention(out, q, k[2:, 11:30], v[2:, 11:30])


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_combine(dtype):
    q, k, v = (tensor.cpu().double() for tensor in qkv(dim=20))
    parts = [unfused(q, *kv) for kv in zip(k.chunk(3, 1), v.chunk(3, 1), strict=True)]
    parts.append((parts[0][0] * math.nan, parts[0][1] - math.inf))
    outs, lses = (torch.stack(each).to(DEVICE, torch.float32) for each in zip(*parts, strict=True))
    exact, exact_lse = unfused(q, k, v)
    lses[:, 1, :, 5], exact[1, 5], exact_lse[1, :, 5] = -math.inf, 0, -math.inf
    buffer = dtype and torch.empty_like(outs[0], dtype=dtype)
    out, lse = fa3.flash_attn_combine(outs, lses.mT, buffer, dtype)
    assert buffer is None or out is buffer
    torch.testing.assert_close(out.cpu(), exact.to(dtype or torch.float32))
    torch.testing.assert_close(lse.cpu(), exact_lse.mT.float())


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        (lambda outs: {"out_partial": outs.half()}, TypeError),
        (lambda outs: {"out_partial": outs[0]}, ValueError),
        (lambda outs: {"lse_partial": outs[..., 0].mT}, ValueError),
        (lambda outs: {"out": outs[0].half()}, TypeError),
        (lambda outs: {"out": outs.clone()}, ValueError),
        (lambda outs: {"out_dtype": torch.int32}, TypeError),
    ],
)
def test_what_combine_refuses(changes, kind):
    outs = normal(2, 1, 3, 4, 8).float()
    (name,) = changed = changes(outs)
    with pytest.raises(kind, match=f"^{name} "):
        fa3.flash_attn_combine(**{"out_partial": outs, "lse_partial": outs[..., 0]} | changed)


@pytest.mark.parametrize(
    "function",
    [
        fa3.flash_attn_func,
        fa3.flash_attn_with_kvcache,
        lambda *inputs, **given: fa3.flash_attn_varlen_func(*inputs, *[None] * 4, **given),
    ],
)
def test_refusals_name_the_argument(function):
    q, k, v = qkv()
    for name in ("q_descale", "k_descale", "v_descale"):
        with pytest.raises(NotImplementedError, match=f"^`{name}` is for e4m3"):
            function(q, k, v, **{name: q.new_ones(1, dtype=torch.float32)})
    with pytest.raises(TypeError, match=r"^k is torch\.float8_e5m2"):
        function(q, k.to(torch.float8_e5m2), v)
    for name in ("attention_chunk", "sm_margin"):
        with pytest.raises(ValueError, match=name):
            function(q, k, v, **{name: -1})
    with pytest.raises(ValueError, match="num_splits"):
        function(q, k, v, num_splits=257)


def test_it_compiles_to_one_graph():
    def calls(q, k, v, used):
        out, lse = fa3.flash_attn_func(q, k, v, attention_chunk=8, return_attn_probs=True)
        combined, _ = fa3.flash_attn_combine(out[None].float(), lse.mT[None])
        padded = fa3.flash_attn_varlen_func(q, k, v, None, None, None, None, used, used)
        metadata = fa3.get_scheduler_metadata(1, 19, 37, 4, 2, 64, used)
        given = {"cache_seqlens": used, "scheduler_metadata": metadata}
        return combined, padded, fa3.flash_attn_with_kvcache(q, k, v, **given)

    torch.compiler.reset()
    inputs = (*qkv(batch=1), integers([9]))
    compiled = torch.compile(calls, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), calls(*inputs), atol=0, rtol=0)


def test_rotary_positions_need_no_tables():
    q, k, v = qkv(seq_q=1)
    used = integers([30, 7])
    expected = fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=used)
    actual = fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=used, rotary_seqlens=used)
    assert torch.equal(actual, expected)
