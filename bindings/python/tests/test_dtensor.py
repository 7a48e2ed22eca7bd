"""The local functions on DTensors, against the same calls on whole tensors."""

import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import flashcore
from oracle import DEVICE, integers, normal, qkv
from ranks import on_ranks

# PyTorch's functional collectives, which DTensor uses, crash on GPU tensors under gloo.
pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="needs one GPU for each rank")

BATCH, SEQ, HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


@functools.cache
def mesh():
    return init_device_mesh(DEVICE, (2, 2))


def placed(x, *placements):
    return distribute_tensor(x.detach(), mesh(), placements).requires_grad_(x.requires_grad)


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        whole = ours.full_tensor() if isinstance(ours, DTensor) else ours
        torch.testing.assert_close(whole, theirs, atol=4e-3, rtol=4e-3)


def both_passes(_, of_q, of_kv, kv_heads):
    inputs = [x.requires_grad_() for x in qkv(2, 9, 11, 4, kv_heads)]
    sinks, dout = normal(4, dtype=torch.float32).requires_grad_(), normal(2, 9, 4, 64)
    bias = normal(1, 4, 9, 11).requires_grad_()
    options = {"sinks": sinks, "seqused_k": integers([11, 7]), "causal": True, "return_lse": True}
    options |= {"alibi_slopes": normal(2, 4).float(), "bias": bias}
    shards = [placed(inputs[0], *of_q), *(placed(x, *of_kv) for x in inputs[1:])]
    ours, theirs = (flashcore.attention(*x, **options) for x in (shards, inputs))
    assert ours[0].placements == of_q
    assert_same(ours, theirs)
    assert_same(
        torch.autograd.grad(ours[0], [*shards, sinks, bias], placed(dout, *of_q)),
        torch.autograd.grad(theirs[0], [*inputs, sinks, bias], dout),
    )


@pytest.mark.parametrize(
    ("of_q", "of_kv", "kv_heads"),
    [
        ((BATCH, HEADS), (BATCH, HEADS), 2),
        ((WHOLE, HEADS), (WHOLE, HEADS), 4),
        ((BATCH, HEADS), (BATCH, WHOLE), 1),
        ((HEADS, HEADS), (WHOLE, WHOLE), 2),
    ],
)
def test_both_passes(of_q, of_kv, kv_heads):
    on_ranks(4, both_passes, of_q, of_kv, kv_heads)


def by_hand(q, k, v, sinks):
    out, lse = flashcore.attention(q, k, v, sinks=sinks, return_lse=True)
    merged = flashcore.merge_attention_states([out, v], [lse, lse / 2])
    return *merged, *flashcore.attention_backward(q, k, v, out, lse, q, sinks=sinks)


def appended(q, k, v):
    k, v = k.clone(), v.clone()
    return flashcore.flash_attn_with_kvcache(q, k, v, q[:, :2], q[:, 2:4], cache_seqlens=3), k, v


def other_functions(_):
    inputs, sinks = qkv(2, 8, 8, 2, 2), normal(2, dtype=torch.float32)
    functions = [
        functools.partial(by_hand, sinks=sinks),
        appended,
        lambda *x: [flashcore.flash_attn_func(*x, causal=True)],
        lambda *x: [flashcore.scaled_dot_product_attention(*(t.transpose(1, 2) for t in x))],
        lambda *x: [flashcore.attention(*x, out=torch.empty_like(x[0]))],
        torch.compile(lambda *x: [flashcore.attention(*x)], backend="aot_eager", fullgraph=True),
    ]
    lists = integers([[[0, 5]] * 8, [[7, 2]] * 8])
    functions.append(lambda *x: [flashcore.attention(*x, qv=x[1], key_indices=lists)])
    for function in functions:
        assert_same(function(*(placed(x, BATCH, HEADS) for x in inputs)), function(*inputs))
    starts, packed = integers([0, 3, 8]), [x[0] for x in inputs]
    varlen = (
        flashcore.flash_attn_varlen_func(*x, starts, starts, 5, 5)
        for x in ([placed(x, WHOLE, Shard(1)) for x in packed], packed)
    )
    assert_same(*([out] for out in varlen))


def test_other_functions():
    on_ranks(4, other_functions)


def dropped(_):
    same = placed(normal(1, 8, 1, 64).repeat(2, 1, 2, 1), BATCH, HEADS)
    return flashcore.attention(same, same, same, scale=0, dropout=0.5).to_local().flatten().tolist()


def test_each_shard_has_its_own_dropout_mask():
    assert len(set(map(tuple, on_ranks(4, dropped)))) == 4


def refusals(_):
    q, k, v = qkv(2, 8, 8, 6, 3)
    by_batch, by_heads = ([placed(x, WHOLE, cut) for x in (q, k, v)] for cut in (BATCH, HEADS))
    with pytest.raises(NotImplementedError, match=r"flashcore\.distributed for a sharded sequence"):
        flashcore.attention(*(placed(x, WHOLE, SEQ) for x in (q, k, v)))
    with pytest.raises(ValueError, match="2 ranks do not divide the heads of k, 3"):
        flashcore.attention(*by_heads)
    with pytest.raises(TypeError, match="so k must be one too"):
        flashcore.attention(by_batch[0], k, v)
    with pytest.raises(RuntimeError, match="Tensor and DTensor"):
        flashcore.attention(q, *by_batch[1:])
    with pytest.raises(NotImplementedError, match="cannot go with a sharded batch"):
        flashcore.attention(*by_batch, cache_batch_idx=integers([1, 0]))
    with pytest.raises(TypeError, match=r"q\.to_local"):
        flashcore.distributed.attention(*by_batch)


def test_refusals():
    on_ranks(4, refusals)
