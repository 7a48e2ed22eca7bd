"""The modules of the distribution flashcore-flash-attn."""

import importlib.metadata
import math
from functools import partial

import pytest
import torch

import flashcore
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

flash_attn = pytest.importorskip("flash_attn")
if not flash_attn.flash_attn_func.__module__.startswith("flashcore"):
    pytest.skip("flash-attn itself is installed", allow_module_level=True)
fa2 = pytest.importorskip("flash_attn.flash_attn_interface")
fa3 = pytest.importorskip("flash_attn_interface")
padding = pytest.importorskip("flash_attn.bert_padding")
rotary = pytest.importorskip("flash_attn.layers.rotary")

SCORES = {"softmax_scale": 0.2, "causal": False, "window_size": (9, 3), "softcap": 2.0}
NO_SCORES = (None, False, -1, -1, 0.0, None)


def test_libraries_find_it_under_the_names_that_they_ask_for():
    providers = importlib.metadata.packages_distributions()
    assert "flash-attn" in providers["flash_attn"]
    assert "flash-attn-3" in providers["flash_attn_interface"]
    assert importlib.metadata.version("flash_attn") == flash_attn.__version__
    for name in flash_attn.__all__:
        assert getattr(flash_attn, name) is getattr(fa2, name) is getattr(flashcore, name)


def test_fa3_is_also_in_a_package():
    assert importlib.import_module("flash_attn_3.flash_attn_interface") is fa3
    package = importlib.import_module("flash_attn_3")
    assert package.flash_attn_interface is fa3
    assert package.__version__ == importlib.metadata.version("flash_attn_3")


def test_a_ring_of_two_blocks_of_keys():
    inputs, dout = qkv(batch=1, seq_k=40), normal(1, 19, 4, 64)
    q, k, v = inputs
    blocks = list(zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
    parts = [fa2._flash_attn_forward(q, *kv, 0.0, *NO_SCORES, False)[:2] for kv in blocks]
    out, lse = flashcore.merge_attention_states(*zip(*parts, strict=True))
    dqs, dk, dv = normal(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for kv, *buffers in zip(blocks, dqs, dk.chunk(2, 1), dv.chunk(2, 1), strict=True):
        fa2._flash_attn_backward(dout, q, *kv, out, lse, *buffers, 0.0, *NO_SCORES, True)
    assert_attention(out, *inputs, lse)
    assert_gradients((dqs.sum(0), dk, dv), lambda *x: unfused(*x)[0], inputs, dout)


@pytest.mark.parametrize("is_varlen", [False, True])
def test_the_separate_passes_give_what_autograd_gives(is_varlen):
    inputs, dout, lengths = qkv(batch=1), normal(1, 19, 4, 64), ()
    whole, forward, backward = (
        fa2.flash_attn_func,
        fa2._flash_attn_forward,
        fa2._flash_attn_backward,
    )
    if is_varlen:
        inputs, dout = [x[0] for x in inputs], dout[0]
        lengths = (*integers([[0, 7, 19], [0, 20, 37]]), 12, 20)
        whole = fa2.flash_attn_varlen_func
        forward, backward = fa2._flash_attn_varlen_forward, fa2._flash_attn_varlen_backward
    slopes = normal(4).float().abs()
    scores = (*lengths, 0.3, 0.2, False, 9, 3, 2.0, slopes)
    buffers = [torch.empty_like(x) for x in inputs]
    torch.manual_seed(1)
    out, lse, _, state = forward(*inputs, *scores, False)
    backward(dout, *inputs, out, lse, *buffers, *scores, True, state)
    torch.manual_seed(1)
    rest = (*lengths, 0.3, *SCORES.values(), slopes, True)
    expected = gradients(lambda *x: whole(*x, *rest), inputs, dout)
    torch.testing.assert_close(buffers, list(expected), atol=0, rtol=0)
    with pytest.raises(ValueError, match="rng_state"):
        backward(dout, *inputs, out, lse, *buffers, *scores, True)
    with pytest.raises(NotImplementedError, match="return_softmax"):
        forward(*inputs, *scores, True)


def test_the_varlen_forward_pass_over_pages():
    (caches, table), q, starts = paged(2, 32, 16), normal(7, 4, 64), integers([0, 4, 5])
    lengths = (starts, integers([0, 32, 64]), 4, 32)
    rest = {"block_table": table, "seqused_k": integers([20, 9]), "zero_tensors": True}
    out, lse, _, _ = fa2._flash_attn_varlen_forward(q, *caches, *lengths, 0.0, None, True, **rest)
    assert_step(out, q, caches, table, starts, [20, 9], lse, causal=True)
    assert not out[5:].any()
    assert (lse[:, 5:] == -math.inf).all()


def test_the_separate_passes_of_flash_attention_3():
    inputs, dout = qkv(batch=1), normal(1, 19, 4, 64)
    scores = {"softmax_scale": 0.2, "window_size_left": 9, "window_size_right": 3, "softcap": 2.0}
    buffer, buffers = torch.empty_like(dout), [torch.empty_like(x) for x in inputs]
    out, lse, _, _ = fa3._flash_attn_forward(*inputs, out_=buffer, **scores)
    fa3._flash_attn_backward(dout, *inputs, out, lse, *[None] * 6, *buffers, **scores)
    assert out is buffer
    assert_attention(out, *inputs, lse, **SCORES)
    assert_gradients(buffers, lambda *x: unfused(*x, **SCORES)[0], inputs, dout)


def test_the_forward_pass_of_flash_attention_3_over_pages():
    (caches, table), q, starts = paged(2, 32, 16), normal(5, 4, 64), integers([0, 4, 5])
    layout = {"cu_seqlens_q": starts, "page_table": table, "seqused_k": integers([20, 9])}
    out, lse, _, _ = fa3._flash_attn_forward(q, *caches, causal=True, **layout)
    assert_step(out, q, caches, table, starts, [20, 9], lse, causal=True)
    with pytest.raises(NotImplementedError, match="seqused_q"):
        fa3._flash_attn_forward(q, *caches, seqused_q=integers([1, 1]), **layout)


def test_stacked_inputs_of_flash_attention_3():
    stacked = normal(1, 19, 6, 64)
    out = fa3.flash_attn_qkvpacked_func(stacked.unflatten(2, (3, 2)), 0.2, True)
    assert_attention(out, *stacked.chunk(3, 2), softmax_scale=0.2, causal=True)
    out = fa3.flash_attn_qkvpacked_func(stacked, num_heads_q=4, **SCORES)
    assert_attention(out, *stacked.split([4, 1, 1], 2), **SCORES)
    with pytest.raises(ValueError, match="num_heads_q is 3"):
        fa3.flash_attn_qkvpacked_func(stacked, num_heads_q=3)


def test_unpadding_and_padding():
    x = normal(2, 4, 3).requires_grad_()
    used, unused = integers([[[1, 1, 0, 0], [0, 1, 1, 1]], [[0, 0, 1, 0], [0, 0, 0, 0]]])
    packed, indices, starts, longest, lengths = padding.unpad_input(x, used, unused)
    assert [t.tolist() for t in (indices, starts, lengths)] == [
        [0, 1, 2, 5, 6, 7],
        [0, 3, 6],
        [2, 3],
    ]
    assert (longest, starts.dtype, lengths.dtype) == (3, torch.int32, torch.int32)
    padded, kept = padding.pad_input(packed, indices, 2, 4), (used | unused)[..., None]
    assert torch.equal(padded, x * kept)
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], kept.expand_as(x).half())


def test_unpadding_rows_of_several_sequences():
    x, lengths = normal(2, 4, 3), integers([[1, 2, 0, 0], [4, 0, 0, 0]])
    packed, indices, starts, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    assert torch.equal(packed, x.flatten(0, 1)[indices])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(interleaved):
    x, angles, offsets = normal(2, 3, 2, 24), 6 * normal(9, 8), integers([6, 1])
    cos, sin = angles.cos(), angles.sin()
    turn = partial(rotary.apply_rotary_emb, cos=cos, sin=sin, interleaved=interleaved)
    at = [6, 7, 8, 1, 2, 3]
    expected = rotated(x.flatten(0, 1), cos[at], sin[at], interleaved)
    torch.testing.assert_close(turn(x, seqlen_offsets=offsets).flatten(0, 1), expected)
    torch.testing.assert_close(turn(x, seqlen_offsets=6)[0], expected[:3])
    packing = {"cu_seqlens": integers([0, 3, 3, 6]), "max_seqlen": 3}
    packed = turn(x.flatten(0, 1), seqlen_offsets=integers([6, 0, 1]), **packing)
    torch.testing.assert_close(packed, expected)
    assert torch.equal(turn(x, seqlen_offsets=integers([8, 0]))[0, 1:], x[0, 1:])
    with pytest.raises(ValueError, match="9 positions, and x needs 10"):
        turn(x, seqlen_offsets=7)


@pytest.mark.parametrize("layout", ["qkv", "grouped", "q and kv"])
def test_the_rotary_module_turns_q_and_k_in_place_and_has_gradients(layout):
    before, dout = normal(2, 1, 5, 3, 2, 16, dtype=torch.float32)
    leaf, module = before.clone().requires_grad_(), rotary.RotaryEmbedding(8, 100, device=DEVICE)
    if layout == "qkv":
        out = module(leaf, seqlen_offset=2)
    elif layout == "grouped":
        out = module(leaf.flatten(2, 3), seqlen_offset=2, num_heads_q=2).view_as(leaf)
    else:
        q, kv = module(leaf[:, :, 0], leaf[:, :, 1:], integers([2]), max_seqlen=7)
        out = torch.cat([q[:, :, None], kv], 2)
    angles = torch.outer(torch.arange(2.0, 7), 100 ** -(torch.arange(4) / 4)).to(DEVICE)

    def turned(x, sign):
        q, k = (rotated(x[:, :, n], angles.cos(), sign * angles.sin(), False) for n in (0, 1))
        return torch.stack([q, k, x[:, :, 2]], 2)

    torch.testing.assert_close([out, leaf], [turned(before, 1)] * 2)
    torch.testing.assert_close(torch.autograd.grad(out, leaf, dout)[0], turned(dout, -1))


@pytest.mark.parametrize("page_size", [1, 16])
def test_left_padding_in_pages(page_size):
    (_, table), q, (k, v) = paged(3, 32, page_size), normal(3, 2, 4, 64), normal(2, 3, 2, 2, 64)
    caches, angles = normal(2, table.numel(), page_size, 2, 64), 6 * normal(33, 16)
    cos, sin, expected = angles.cos(), angles.sin(), caches.clone()
    entries, used, skipped = [2, 0, 1], [15, 30, 31], [3, 18, 5]
    layout = (*integers([used, entries, skipped]), table)
    out = fa3.flash_attn_with_kvcache(q, *caches, k, v, None, cos, sin, *layout, causal=True)
    for n, (entry, end, start) in enumerate(zip(entries, used, skipped, strict=True)):
        turned_q, turned_k = (rotated(x[n], cos[end:][:2], sin[end:][:2], True) for x in (q, k))
        rows = expected[:, table[entry]].flatten(1, 2)
        # The last sequence has room for only one of its new rows.
        rows[:, end : end + 2] = torch.stack([turned_k, v[n]])[:, : 32 - end]
        expected[:, table[entry]] = rows.unflatten(1, (-1, page_size))
        if end + 2 <= 32:
            seen = rows[:, None, start : end + 2]
            assert_attention(out[None, n], turned_q[None], *seen, causal=True)
    torch.testing.assert_close(caches, expected)


def test_left_padding_needs_pages_with_evenly_spaced_rows():
    (caches, table), q = paged(1, 32, 16), normal(1, 1, 4, 64)
    with pytest.raises(NotImplementedError, match=r"cache_leftpad .* evenly spaced"):
        fa3.flash_attn_with_kvcache(q, *caches, cache_leftpad=integers([3]), page_table=table)
