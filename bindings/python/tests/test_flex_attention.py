"""FlexAttention's signature and its `BlockMask`."""

import inspect
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

import flashcore
from flashcore._flex import conversion, reuse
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

SEQ_Q, SEQ_K = 150, 270


def causal(batch, head, query, key):
    return key <= query + (SEQ_K - SEQ_Q)


def create(mask_mod, batch=None, heads=None, seq_q=SEQ_Q, **others):
    return flex.create_block_mask(mask_mod, batch, heads, seq_q, SEQ_K, DEVICE, **others)


def attend(q, k, v, block_mask, **others):
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    out = flashcore.flex_attention(*tensors, block_mask=block_mask, enable_gqa=True, **others)
    return out.transpose(1, 2)


def assert_sees(block_mask, visible, batch=1, heads=1, function=attend):
    """`visible` is a `mask_mod` or a tensor."""
    seq_q, seq_k = block_mask.shape[-2:]
    tensors = qkv(batch, seq_q, seq_k, heads, kv_heads=1, dim=16)
    if callable(visible):
        visible = flex.create_mask(visible, batch, heads, seq_q, seq_k, DEVICE)
    assert_attention(function(*tensors, block_mask), *tensors, visible=visible)


@pytest.fixture
def conversions(monkeypatch):
    """The number of tiles on which each conversion evaluated its `mask_mod`."""
    counts, of_tiles = [], conversion.of_tiles

    def counting(tiles, bits, *lengths):
        counts.append(len(bits))
        return of_tiles(tiles, bits, *lengths)

    monkeypatch.setattr(conversion, "of_tiles", counting)
    return counts


def test_the_signature_is_pytorchs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (flashcore.flex_attention, flex.flex_attention)
    )
    assert ours == theirs


def test_gradients_with_grouped_heads_a_scale_and_the_lse():
    tensors = qkv(1, SEQ_Q, SEQ_K, heads=2, kv_heads=1)
    block_mask, dout = create(causal), normal(1, SEQ_Q, 2, 64)

    def ours(*x):
        options = {"scale": 0.2, "enable_gqa": True, "return_aux": flex.AuxRequest(lse=True)}
        x = (tensor.transpose(1, 2) for tensor in x)
        out, aux = flashcore.flex_attention(*x, block_mask=block_mask, **options)
        return out.transpose(1, 2) + aux.lse.mT[..., None].half()

    def exact(*x):
        out, lse = unfused(*x, softmax_scale=0.2, causal=True)
        return out + lse.mT[..., None]

    assert_gradients(gradients(ours, tensors, dout), exact, tensors, dout)


def test_no_mask_and_keys_that_the_batch_shares():
    q, k, v = qkv(2, 9, 20, heads=2, kv_heads=2)
    out, lse = flashcore.flex_attention(
        *(x.transpose(1, 2) for x in (q, k[:1], v[:1])), return_lse=True
    )
    assert_attention(out.transpose(1, 2), q, k[[0, 0]], v[[0, 0]], lse)


@pytest.mark.parametrize("block_size", [1, 48, 128, 200, (256, 32), 1024])
def test_any_block_size(block_size, monkeypatch):
    monkeypatch.setattr(conversion, "TILES_AT_ONCE", 3)
    document = torch.arange(SEQ_K, device=DEVICE) // 133

    def mask_mod(batch, head, query, key):
        return (document[query] == document[key]) & (query != 140) | (key == 2 * query - 30)

    assert_sees(create(mask_mod, BLOCK_SIZE=block_size), mask_mod)


@pytest.mark.parametrize("listed", [(None, None), (2, None), (None, 2), (2, 2)])
def test_partial_blocks_get_the_true_batch_and_head_even_if_the_lists_broadcast(listed):
    table = integers([[2, 3], [5, 7]])

    def mask_mod(batch, head, query, key):
        return (query + key) % table[batch][head] == 0

    assert_sees(create(mask_mod, *listed, seq_q=9), mask_mod, batch=2, heads=2)


def test_only_partial_tiles_are_evaluated_and_only_once(conversions):
    block_mask = flex.create_block_mask(
        flex.and_masks(lambda b, h, q, k: k <= q, flex.noop_mask), 1, 1, 384, 384, DEVICE
    )
    tensors = qkv(2, 384, 384, heads=1, kv_heads=1, dim=16)
    assert torch.equal(attend(*tensors, block_mask), attend(*tensors, block_mask))
    assert conversions == [3]


@pytest.mark.parametrize("mask_mod", [None, lambda b, h, q, k: (q + k) % 3 == 0])
def test_the_lists_of_from_kv_blocks_count_whatever_mask_mod_says(mask_mod):
    partial = integers([[[2, 0, 1]]]), integers([[[[3, 0, 0, 0], [1, 1, 1, 1], [2, 0, 0, 0]]]])
    full = integers([[[1, 0, 0]]]), integers([[[[1, 0, 0, 0]] * 3]])
    block_mask = flex.BlockMask.from_kv_blocks(*partial, *full, 64, mask_mod)
    kinds = integers([[1, 2, 0, 1], [0, 0, 0, 0], [0, 0, 1, 0]])
    kinds = kinds.repeat_interleave(64, 0).repeat_interleave(64, 1)
    inside = flex.create_mask(block_mask.mask_mod, 1, 1, 192, 256, DEVICE)
    assert_sees(block_mask, (kinds == 2) | (kinds == 1) & inside)


def test_a_slice_for_one_step_of_decoding():
    whole, position = create(causal, seq_q=256), integers(131)
    step = whole[:, :, 1]
    with pytest.raises(ValueError, match="seq_lengths"):
        assert_sees(step, causal)
    step.seq_lengths = (1, SEQ_K)
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        assert_sees(step, causal)
    step.mask_mod = lambda batch, head, query, key: causal(batch, head, query + position, key)
    assert_sees(step, step.mask_mod)


def _set_list(state):
    state.periods[0] = 5


CHANGES = {
    "in place": lambda state: state.period.fill_(5),
    "behind the version counter": lambda state: state.period.data.add_(2),
    "another tensor": lambda state: setattr(state, "period", integers([5])),
    "a number": lambda state: setattr(state, "shift", 1),
    "a branch": lambda state: setattr(state, "is_negated", True),
    "a tensor read as a number": lambda state: state.read.fill_(1),
    "a list": _set_list,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_a_conversion_follows_what_mask_mod_reads(change, mode, conversions):
    def mask_mod(batch, head, query, key):
        period = state.period[0] + torch.tensor(state.periods, device=DEVICE)[0]
        kept = (query + key + state.shift + int(state.read)) % period == 0
        return ~kept if state.is_negated else kept

    with mode():
        state = SimpleNamespace(period=integers([3]), shift=0, is_negated=False, periods=[0])
        state.read = torch.tensor(0)
        block_mask = create(mask_mod, seq_q=9)
        assert_sees(block_mask, mask_mod)
        CHANGES[change](state)
        for _ in range(2):
            assert_sees(block_mask, mask_mod)
    assert len(conversions) == 2


def test_a_conversion_follows_the_lists_a_new_mask_mod_and_an_array():
    array = numpy.arange(SEQ_K) % 2 == 0
    block_mask = create(lambda b, h, q, k: k % 3 == 0, seq_q=9)
    assert_sees(block_mask, block_mask.mask_mod)
    block_mask.mask_mod = lambda b, h, q, k: torch.tensor(array, device=DEVICE)[k]
    assert_sees(block_mask, block_mask.mask_mod)
    array[:] = ~array
    assert_sees(block_mask, block_mask.mask_mod)
    block_mask.mask_mod = lambda b, h, q, k: k % 5 == 0
    assert_sees(block_mask, block_mask.mask_mod)
    block_mask.kv_num_blocks.fill_(1)
    assert_sees(block_mask, lambda b, h, q, k: (k % 5 == 0) & (k < 128))


def test_a_snapshot_asks_for_the_heads_that_its_mask_mod_reads():
    def mask_mod(batch, head, query, key):
        return key % (head + 2) == 0

    block_mask = create(mask_mod, seq_q=9)
    with pytest.raises(ValueError, match="heads="):
        flashcore.make_block_mask(block_mask)
    with pytest.raises(ValueError, match="heads is -1"):
        flashcore.make_block_mask(block_mask, heads=-1)
    with pytest.raises(TypeError, match="batch must be an integer"):
        flashcore.make_block_mask(block_mask, batch=2.0, heads=2)
    assert_sees(flashcore.make_block_mask(block_mask, heads=2), mask_mod, heads=2)


def test_no_snapshot_is_taken_in_a_cuda_graph(monkeypatch):
    monkeypatch.setattr(conversion, "is_capturing", lambda _: True)
    with pytest.raises(NotImplementedError, match="before the CUDA graph"):
        flashcore.make_block_mask(create(causal))


def test_a_snapshot_under_a_transform():
    (q, k, v), block_mask = qkv(1, 9, SEQ_K, heads=1, kv_heads=1, dim=16), create(causal, seq_q=9)

    def loss(q):
        return attend(q, k, v, flashcore.make_block_mask(block_mask)).sum()

    assert torch.equal(torch.func.grad(loss)(q), *gradients(loss, [q], None))


@pytest.mark.parametrize("is_snapshot", [False, True])
def test_a_trace_follows_what_mask_mod_reads(is_snapshot):
    period, tensors = integers(3), qkv(1, 9, SEQ_K, heads=1, kv_heads=1, dim=16)
    block_mask = create(lambda batch, head, query, key: (query + key) % period == 0, seq_q=9)
    take = flashcore.make_block_mask if is_snapshot else lambda mask: mask
    traced = make_fx(lambda *x: attend(*x, take(block_mask)))(*tensors)
    period += 1
    assert_sees(block_mask, block_mask.mask_mod, function=lambda q, k, v, _: traced(q, k, v))


@pytest.mark.parametrize("saved", [None, [torch.ops.aten.mul.Tensor, torch.ops.aten.cat.default]])
def test_a_checkpoint_sees_no_conversion_and_no_launch_in_vain(saved, monkeypatch):
    if DEVICE == "cpu":
        # As on a GPU, the comparison gives a tensor.
        is_current = reuse._Converted.is_current
        monkeypatch.setattr(reuse._Converted, "is_current", lambda *x: torch.tensor(is_current(*x)))
        monkeypatch.setattr(reuse, "_on_its_way", lambda flag: partial(bool, flag))
    tensors, dout = qkv(1, 9, SEQ_K, heads=1, kv_heads=1, dim=16), normal(1, 9, 1, 16)
    learned = normal(SEQ_K).requires_grad_()
    block_mask = create(lambda batch, head, query, key: learned[key].sigmoid() > 0.5, seq_q=9)
    contexts = partial(create_selective_checkpoint_contexts, saved) if saved else noop_context_fn

    def layer(*x):
        return (attend(*x, block_mask) * 3).sin()

    for _ in range(2):
        actual = gradients(
            partial(checkpoint, layer, use_reentrant=False, context_fn=contexts), tensors, dout
        )
        torch.testing.assert_close(actual, gradients(layer, tensors, dout))
        learned.data.neg_()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_follows_a_captured_tensor_and_a_new_mask(fullgraph, conversions):
    def periodic(period):
        return create(lambda batch, head, query, key: (query + key) % period == 0)

    torch.compiler.reset()
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(attend, fullgraph=fullgraph, backend=backend)
    period = integers(3)
    first, second = periodic(period), periodic(integers(4))
    for block_mask in (first, second, first):
        assert_sees(block_mask, block_mask.mask_mod, function=compiled)
        period += 2
    assert len(conversions) == (0 if fullgraph else 3)


def test_refusals():
    q, k, v = qkv(2, SEQ_Q, SEQ_K, heads=2, kv_heads=1)
    block_mask = create(causal)
    for name, options in {
        "score_mod.*softcap, alibi_slopes": {"score_mod": lambda score, *_: score},
        "kernel_options": {"kernel_options": {"BLOCK_M": 64}},
        "max_scores": {"return_aux": flex.AuxRequest(max_scores=True)},
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            attend(q, k, v, block_mask, **options)
    with pytest.raises(ValueError, match="enable_gqa"):
        flashcore.flex_attention(*(x.transpose(1, 2) for x in (q, k, v)))
    for misfit in (create(causal, seq_q=SEQ_Q + 1), create(causal, 3), create(causal, None, 3)):
        with pytest.raises(ValueError, match="block_mask has shape"):
            attend(q, k, v, misfit)
    with pytest.raises(TypeError, match="not Tensor"):
        attend(q, k, v, q > 0)
    for column in (-1, 3, int(block_mask.kv_indices[0, 0, 1, 1])):
        block_mask.kv_indices[0, 0, 1, 0] = column
        with pytest.raises(ValueError, match="twice, or one that is out of range"):
            attend(q, k, v, block_mask)


@needs_gpu
@pytest.mark.parametrize("seq_q", [1, SEQ_Q])
def test_in_a_cuda_graph(seq_q):
    period, tensors = integers(3), qkv(1, seq_q, SEQ_K)
    block_mask = create(lambda batch, head, query, key: (query + key) % period == 0, seq_q=seq_q)
    attend(*tensors, block_mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(*tensors, block_mask)
    period += seq_q == 1
    tensors[0].neg_()
    graph.replay()
    visible = flex.create_mask(block_mask.mask_mod, 1, 1, seq_q, SEQ_K, DEVICE)
    assert_attention(out, *tensors, visible=visible)


STALE_GRAPH = """
import torch, flashcore
from torch.nn.attention.flex_attention import create_block_mask
period, q = torch.tensor(3).cuda(), torch.ones(1, 1, 200, 64).cuda().half()
mask = create_block_mask(lambda b, h, q, k: (q + k) % period == 0, 1, 1, 200, 200)
flashcore.flex_attention(q, q, q, block_mask=mask)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    flashcore.flex_attention(q, q, q, block_mask=mask)
period += 1
graph.replay()
torch.cuda.synchronize()
"""


@needs_gpu
def test_a_graph_stops_rather_than_use_a_stale_mask():
    finished = subprocess.run([sys.executable, "-c", STALE_GRAPH], capture_output=True, text=True)
    assert finished.returncode != 0
    assert "changed since this CUDA graph was captured" in finished.stdout + finished.stderr


@needs_gpu
def test_131072_tokens_in_bounded_memory():
    seq, length = 131072, 5000
    document = torch.arange(seq, device=DEVICE) // length
    first, last = document[::128], document[127::128]
    is_seen = (first[:, None] <= last).tril()
    counts, columns = is_seen.sum(1).int(), is_seen.byte().argsort(descending=True).int()
    block_mask = flex.BlockMask.from_kv_blocks(
        counts[None, None],
        columns[None, None],
        mask_mod=lambda batch, head, query, key: (
            (document[query] == document[key]) & (key <= query)
        ),
    )
    tensors, dout = qkv(1, seq, seq, heads=1, kv_heads=1), normal(1, seq, 1, 64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = gradients(lambda *x: attend(*x, block_mask), tensors, dout)
    assert torch.cuda.max_memory_allocated() - before < 2**30
    tail = slice(seq // length * length, seq)
    actual, tensors = ([x[:, tail] for x in each] for each in (actual, tensors))
    assert_gradients(actual, lambda *x: unfused(*x, causal=True)[0], tensors, dout[:, tail])
