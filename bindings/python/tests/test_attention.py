"""What `attention` and `attention_backward` offer beyond other libraries' signatures."""

import importlib.util
import math
import re
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import flashcore
from flashcore import _hooks, _native, attention, attention_backward, flash_attn_with_kvcache
from oracle import (
    DEVICE,
    assert_attention,
    assert_gradients,
    either_way,
    gradients,
    integers,
    normal,
    qkv,
    unfused,
)


@either_way
@pytest.mark.parametrize("window", [(7, None), [7, -1]])
def test_windows_and_heads_first(window):
    q, k, v = qkv(dim_v=32)
    transposed = (t.transpose(1, 2) for t in (q, k, v))
    out, lse = attention(*transposed, heads_first=True, scale=0.2, window=window, return_lse=True)
    assert_attention(out.transpose(1, 2), q, k, v, lse, softmax_scale=0.2, window_size=(7, -1))


@either_way
def test_top_left_alignment():
    q, k, v = qkv()
    out = attention(q, k, v, causal=True, alignment="top_left")
    assert_attention(out, q, k[:, :19], v[:, :19], causal=True)


def with_sinks(q, k, v, sinks):
    out, lse = unfused(q, k, v)
    return out * (lse - sinks[:, None].to(lse.dtype)).sigmoid().mT[..., None]


@either_way
def test_sinks_and_their_gradient():
    inputs, dout = (*qkv(), normal(4).float() + 2), normal(2, 19, 4, 64)
    actual = gradients(lambda q, k, v, sinks: attention(q, k, v, sinks=sinks), inputs, dout)
    assert_gradients((*actual[:3], actual[3].half()), with_sinks, inputs, dout)


def test_a_mask_on_the_used_part_of_a_paged_cache():
    q, pages, table = normal(1, 3, 4, 64), normal(2, 3, 16, 2, 64), integers([[2, 0]])
    mask = torch.arange(32, device=DEVICE) % 3 > 0
    out = attention(q, *pages, block_table=table, seqused_k=integers([25]), mask=mask)
    assert_attention(out, q, *pages[:, table].flatten(2, 3)[:, :, :25][:, :, mask[:25]])


@either_way
@pytest.mark.parametrize("layout", ["halves", "interleaved"])
def test_appending_with_a_rotary_embedding(layout):
    q, *new = qkv(seq_q=3, seq_k=3)
    ours, tables, used = normal(2, 2, 37, 2, 64), normal(2, 37, 16), integers([4, 30])
    theirs = ours.clone()
    out = attention(q, *ours.unbind(), append=new, rotary=(*tables, layout), seqused_k=used)
    interleaved = layout == "interleaved"
    expected = flash_attn_with_kvcache(
        q, *theirs, *new, *tables, used, rotary_interleaved=interleaved
    )
    assert torch.equal(out, expected)
    assert torch.equal(ours, theirs)


@either_way
@pytest.mark.parametrize("dim", [64, 20])
def test_out_is_filled_and_returned(dim):
    q, k, v = qkv(dim=dim)
    whole = normal(2, 19, 2, 4, dim)
    beside, out = whole[:, :, 0].clone(), whole[:, :, 1]
    assert attention(q, k, v, out=out) is out
    assert_attention(out, q, k, v)
    assert torch.equal(whole[:, :, 0], beside)


def test_out_carries_a_gradient():
    inputs, dout = qkv(), normal(2, 19, 4, 64)
    actual = gradients(lambda *x: attention(*x, out=torch.empty_like(dout)), inputs, dout)
    assert_gradients(actual, lambda *x: unfused(*x)[0], inputs, dout)


@either_way
@pytest.mark.parametrize("written", ["out", "cache", "dq"])
def test_autograd_notices_that_a_saved_tensor_was_overwritten(written):
    q, k, v = qkv(batch=1, seq_k=19, kv_heads=4)
    saved = torch.zeros_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * saved).sum()
    if written == "out":
        attention(q, k, v, out=saved)
    elif written == "cache":
        attention(q, saved, v, append=(k, k), seqused_k=integers([0]))
    else:
        attention_backward(q, k, v, *attention(q, k, v, return_lse=True), q, dq=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@either_way
@pytest.mark.parametrize("dim", [64, 20])
def test_the_backward_pass_by_hand_into_buffers(dim):
    inputs, dout = qkv(seq_k=19, kv_heads=4, dim=dim), normal(2, 19, 4, dim)
    out, lse = attention(*inputs, causal=True, return_lse=True)
    buffers = torch.full((2, 19, 3, 4, dim), math.nan, device=DEVICE).half().unbind(2)
    named = dict(zip(("dq", "dk", "dv"), buffers, strict=True))
    returned = attention_backward(*inputs, out, lse, dout, causal=True, **named)
    assert list(map(id, returned)) == list(map(id, buffers))
    assert_gradients(buffers, lambda *x: unfused(*x, causal=True)[0], inputs, dout)


def test_the_backward_pass_by_hand_with_sinks_and_dropout():
    inputs, dout = (*qkv(), normal(4).float()), normal(2, 19, 4, 64)
    *ordinary, sinks = inputs
    state = torch.tensor([1, 2], device=DEVICE)
    options = {"dropout": 0.3, "dropout_state": state, "deterministic": True}
    expected = gradients(lambda *x: attention(*x[:3], sinks=x[3], **options), inputs, dout)
    results = attention(*ordinary, sinks=sinks, return_lse=True, **options)
    actual = attention_backward(*ordinary, *results, dout, sinks=sinks, **options)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    with pytest.raises(ValueError, match="dropout_state"):
        attention_backward(*ordinary, *results, dout, dropout=0.3)


def test_parts_of_the_keys_give_their_own_gradients():
    (q, k, v), dout = qkv(), normal(2, 19, 4, 64)
    results = attention(q, k, v, return_lse=True)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    dq, dk, dv = zip(*(attention_backward(q, *kv, *results, dout) for kv in halves), strict=True)
    actual = (sum(dq), torch.cat(dk, 1), torch.cat(dv, 1))
    assert_gradients(actual, lambda *x: unfused(*x)[0], (q, k, v), dout)


@pytest.mark.parametrize("dynamic", [False, True])
def test_both_functions_compile_with_buffers(dynamic):
    def step(q, k, v, out, dk):
        options = {"window": (q.shape[1], 0), "deterministic": True, "alignment": "top_left"}
        _, lse = attention(q, k, v, out=out, return_lse=True, **options)
        return attention_backward(q, k, v, out, lse, q, dk=dk, **options)[0]

    torch.compiler.reset()
    q, k, v = qkv(batch=1)
    ours, theirs = ([torch.zeros_like(q), torch.zeros_like(k)] for _ in range(2))
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    actual, expected = compiled(q, k, v, *ours), step(q, k, v, *theirs)
    torch.testing.assert_close((actual, ours), (expected, theirs), atol=0, rtol=0)


def test_kernels_by_name():
    inputs, dout = qkv(batch=1), normal(1, 19, 4, 64)
    forward, backward = (
        next(name for name in names if name.startswith("ampere") and "_f16_d64" in name)
        for names in (_hooks.kernel_names(), _hooks.backward_kernel_names())
    )
    with _hooks.recording_kernels() as used:
        gradients(lambda *x: attention(*x, kernel=forward, backward_kernel=backward), inputs, dout)
    assert used == [forward, backward]


@either_way
@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        (lambda q: {"casual": True}, TypeError, "casual.*causal"),
        (lambda q: {"casual": None}, TypeError, "casual"),
        (lambda q: {"alignment": "top"}, ValueError, "alignment.*top_left"),
        (lambda q: {"window": 3}, ValueError, "window"),
        (lambda q: {"splits": 1.5}, TypeError, "splits"),
        (lambda q: {"out": q[:1].clone()}, ValueError, "out has shape"),
        (lambda q: {"out": q.float()}, TypeError, "out is torch.float32"),
        (lambda q: {"rotary": (q, q, "halves")}, ValueError, "rotary needs append"),
        (lambda q: {"append": (q, q), "rotary": (q, q)}, ValueError, "halves"),
        (lambda q: {"cu_seqlens_q": integers([0, 1])}, ValueError, r"q must be \(total"),
    ],
)
def test_refusals(options, kind, message):
    q, k, v = qkv()
    with pytest.raises(kind, match=message):
        attention(q, k, v, **options(q))


def test_an_option_that_one_language_lacks_stops_the_import(monkeypatch):
    names = _native.option_names()
    monkeypatch.setattr(_native, "option_names", lambda: [*names, "novelty"])
    spec = importlib.util.find_spec("flashcore._options")
    with pytest.raises(ImportError, match="novelty"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_every_method_of_the_builder_is_a_keyword():
    source = Path(__file__, "../../../../host/src/attention.rs").resolve()
    if not source.exists():
        pytest.skip("needs the Rust source")
    written_out_or_by_macro = r"pub fn (\w+)\(\s*mut self|^ +(?:settings|optional)\.(\w+): "
    methods = set(map("".join, re.findall(written_out_or_by_macro, source.read_text(), re.M)))
    keywords = {*_native.option_names(), *attention.__kwdefaults__, "dlse", "bias_gradient"}
    assert methods == keywords - {"heads_first", "out", "return_lse"}


def test_every_option_is_documented():
    assert [name for name in _native.option_names() if f" {name}: " not in attention.__doc__] == []


def flops(function, *inputs, **options):
    with FlopCounterMode(display=False) as counter:
        out = function(*inputs, **options)
        if out.requires_grad:
            out.sum().backward()
    return counter.get_total_flops()


def test_flops_are_counted():
    q, k, v = qkv(dim_v=32)
    products = 2 * 4 * (64 + 32)
    assert flops(attention, q, k, v) == 2 * 19 * 37 * products
    assert flops(attention, q, k, v, seqused_k=integers([5, 9])) == 19 * 14 * products
    appending = {"seqused_k": integers([5, 9]), "append": (k[:, :2] + 1, v[:, :2] + 1)}
    assert flops(attention, q, k, v, **appending) == 19 * 18 * products
    assert flops(attention, q, k, v, seqused_q=integers([3, 40])) == 22 * 37 * products
    appending |= {"append": (k[0, :3] + 1, v[0, :3] + 1), "cu_seqlens_k_new": integers([0, 0, 3])}
    assert flops(attention, q, k, v, **appending) == 19 * 17 * products
    packed = {"cu_seqlens_q": integers([0, 4, 19]), "cu_seqlens_k": integers([0, 30, 37])}
    assert flops(attention, q[0], k[0], v[0], **packed) == (4 * 30 + 15 * 7) * products
    q, k, v = (t.transpose(1, 2).requires_grad_() for t in qkv(kv_heads=4))
    assert flops(flashcore.scaled_dot_product_attention, q, k, v) == 14 * 2 * 4 * 19 * 37 * 64
