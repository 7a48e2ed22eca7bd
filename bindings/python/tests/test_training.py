"""Gradients and dropout, against PyTorch's autograd through unfused attention."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import flashcore
from flashcore import flash_attn_func, scaled_dot_product_attention
from oracle import (
    DEVICE,
    assert_attention,
    assert_gradients,
    gradients,
    integers,
    needs_gpu,
    normal,
    qkv,
    unfused,
)


def reference(**options):
    return lambda q, k, v: unfused(q, k, v, **options)[0]


def check(ours, theirs, inputs, dout=None):
    dout = torch.randn_like(ours(*inputs)) if dout is None else dout
    assert_gradients(gradients(ours, inputs, dout), theirs, inputs, dout)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {}),
        ({"dtype": torch.bfloat16, "dim": 128}, {"causal": True, "softmax_scale": 0.2}),
        ({"dim": 20, "dim_v": 13}, {"window_size": (9, 2)}),
        ({"dim": 256, "batch": 1}, {"softcap": 2.0, "alibi_slopes": [0.5, 0.1, 0.0, 0.2]}),
        ({"seq_k": 0}, {}),
    ],
)
def test_dense(shape, options):
    if "alibi_slopes" in options:
        options = options | {"alibi_slopes": torch.tensor(options["alibi_slopes"], device=DEVICE)}
    check(partial(flash_attn_func, **options), reference(**options), qkv(**shape))


def test_stacked_inputs_and_the_gradient_of_a_sum():
    stacked = normal(2, 19, 3, 2, 64)
    dout = torch.ones((), device=DEVICE, dtype=torch.float16).expand(2, 19, 2, 64)
    check(
        flashcore.flash_attn_qkvpacked_func,
        lambda qkv: reference()(*qkv.unbind(2)),
        [stacked],
        dout,
    )


def test_packed_sequences_and_the_rows_after_them():
    bounds = [0, 7, 7, 30]
    starts = integers(bounds)

    def ours(q, k, v):
        return flashcore.flash_attn_varlen_func(q, k, v, starts, starts, 23, 23, causal=True)[:30]

    def theirs(*inputs):
        parts = [[t[None, start:end] for t in inputs] for start, end in pairwise(bounds)]
        return torch.cat([reference(causal=True)(*part)[0] for part in parts])

    check(ours, theirs, [t[0] for t in qkv(batch=1, seq_q=35, seq_k=35)])


def test_the_used_part_of_a_cache():
    ours = partial(flashcore.flash_attn_with_kvcache, cache_seqlens=20)
    check(ours, lambda q, k, v: reference()(q, k[:, :20], v[:, :20]), qkv())


@pytest.mark.parametrize("mask", ["bool", "bias"])
def test_pytorch_signature_with_broadcast_keys(mask):
    scores = normal(19, 37) > -1 if mask == "bool" else normal(19, 37)
    inputs = (normal(2, 4, 19, 64), normal(1, 2, 37, 64), normal(1, 2, 37, 64))

    def theirs(q, k, v):
        k, v = (cache.repeat_interleave(2, 1) for cache in (k, v))
        logits, given = q @ k.mT / 8, scores.cpu()
        logits = logits.masked_fill(~given, -torch.inf) if mask == "bool" else logits + given
        return logits.softmax(-1) @ v

    check(partial(scaled_dot_product_attention, attn_mask=scores, enable_gqa=True), theirs, inputs)


def test_autocast_gives_float32_gradients():
    inputs, dout = [normal(1, 2, 19, 64).float() for _ in "qkv"], normal(1, 2, 19, 64)
    with torch.autocast(DEVICE, torch.float16):
        ours = gradients(scaled_dot_product_attention, inputs, dout)
    with sdpa_kernel(SDPBackend.MATH):
        theirs = gradients(torch.nn.functional.scaled_dot_product_attention, inputs, dout.float())
    torch.testing.assert_close(ours, theirs, atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize("switch", ["argument", "pytorch"])
def test_deterministic_gradients_have_the_same_bits(switch, request):
    if switch == "pytorch":
        torch.use_deterministic_algorithms(True)
        request.addfinalizer(partial(torch.use_deterministic_algorithms, False))
    inputs = qkv(batch=1, seq_q=64, seq_k=8192 if DEVICE == "cuda" else 500, heads=2)
    attend = partial(flash_attn_func, deterministic=switch == "argument")
    dout = normal(1, 64, 2, 64)
    first = gradients(attend, inputs, dout)
    for _ in range(200 if DEVICE == "cuda" else 1):
        assert all(map(torch.equal, first, gradients(attend, inputs, dout)))


def kept(q, k, dropout_p):
    """Which weights the next call keeps: with one-hot values, the output is the weights."""
    batch, seq_k, kv_heads, _ = k.shape
    one_hot = torch.eye(seq_k, device=DEVICE).half()[None, :, None].repeat(batch, 1, kv_heads, 1)
    return flash_attn_func(torch.zeros_like(q), k, one_hot, dropout_p).transpose(1, 2) > 0


def test_dropout_keeps_its_share_and_follows_the_generator():
    q, k, _ = qkv(seq_q=64, seq_k=64)
    torch.manual_seed(1)
    first, second = kept(q, k, 0.25), kept(q, k, 0.25)
    assert first.float().mean().item() == pytest.approx(0.75, abs=0.01)
    assert (first == second).float().mean().item() == pytest.approx(0.75**2 + 0.25**2, abs=0.01)
    torch.manual_seed(1)
    assert torch.equal(kept(q, k, 0.25), first)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_has_one_mask_in_both_passes(checkpointed):
    inputs, dout = qkv(), normal(2, 19, 4, 64)
    attend = partial(flash_attn_func, dropout_p=0.5, causal=True)

    def ours(*inputs):
        torch.manual_seed(1)
        return checkpoint(attend, *inputs, use_reentrant=False) if checkpointed else attend(*inputs)

    torch.manual_seed(1)
    options = {"causal": True, "factors": 2 * kept(*inputs[:2], 0.5).cpu()}
    assert_attention(ours(*inputs), *inputs, **options)
    check(ours, reference(**options), inputs, dout)


@needs_gpu
def test_each_replay_of_a_graph_drops_what_an_eager_call_would():
    inputs, dout = qkv(), normal(2, 19, 4, 64)
    step = partial(
        gradients, partial(flash_attn_func, dropout_p=0.5, deterministic=True), inputs, dout
    )
    torch.manual_seed(1)
    eager = [step(), step()]
    assert not torch.equal(eager[0][0], eager[1][0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    torch.manual_seed(1)
    for expected in eager:
        graph.replay()
        assert all(map(torch.equal, replayed, expected))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("backend", "dropout_p"), [("aot_eager", 0.3), ("inductor", 0.0)])
def test_both_passes_compile(backend, dropout_p):
    torch.compiler.reset()
    inputs, dout = qkv(batch=1), normal(1, 19, 4, 64)

    def attend(q, k, v):
        return flash_attn_func(q, k, v, dropout_p, causal=True, deterministic=True)

    def seeded(function):
        torch.manual_seed(1)
        return gradients(function, inputs, dout)

    compiled = torch.compile(
        attend, fullgraph=True, dynamic=backend == "aot_eager", backend=backend
    )
    torch.testing.assert_close(seeded(compiled), seeded(attend), atol=0, rtol=0)


def test_opcheck_of_both_passes():
    inputs, sinks = qkv(batch=1, seq_q=3, seq_k=9), normal(4).float()
    state = torch.tensor([5, 6], device=DEVICE)
    options = {"dropout": 0.2, "deterministic": True, "sinks": sinks, "dropout_state": state}
    operators = torch.ops.flashcore
    out, lse = operators.attention(*inputs, **options)
    results = torch.library.opcheck(
        operators.attention_backward, (*inputs, out, lse, -out, None), options
    )
    assert set(results.values()) == {"SUCCESS"}
    for tensor in (*inputs, sinks):
        tensor.requires_grad_()
    results = torch.library.opcheck(operators.attention, inputs, options)
    assert set(results.values()) == {"SUCCESS"}


def test_what_has_no_gradient_is_refused_and_not_dropped():
    q = normal(1, 16, 1, 64).requires_grad_()
    slopes = normal(1).float().requires_grad_()
    out = flash_attn_func(q, q, q)
    refused = {
        "alibi_slopes needs a gradient": flash_attn_func(q, q, q, alibi_slopes=slopes),
        "block_table": flashcore.flash_attn_with_kvcache(q, q, q, block_table=integers([[0]])),
        "gradients of its gradients": torch.autograd.grad(out.sum(), q, create_graph=True)[0],
    }
    for message, result in refused.items():
        with pytest.raises(NotImplementedError, match=message):
            result.sum().backward()
