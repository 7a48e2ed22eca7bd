"""A serving engine's steps: the options of `attention` that they use, and `write_cache`."""

import io

import pytest
import torch

from flashcore import _hooks, attention, attention_backward, write_cache
from oracle import (
    DEVICE,
    assert_attention,
    assert_gradients,
    assert_step,
    either_way,
    gradients,
    integers,
    needs_gpu,
    normal,
    paged,
    qkv,
    rotated,
    unfused,
)

needs_hopper = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)


@either_way
@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_chunks_and_decodes_in_one_step(page_size):
    (caches, table), q = paged(4, 80, page_size), normal(23, 6, 64)
    starts, used = integers([0, 1, 22, 22, 23]), integers([77, 30, 9, 1])
    layout = {"cu_seqlens_q": starts, "seqused_k": used, "block_table": table}
    out, lse = attention(q, *caches, causal=True, return_lse=True, **layout)
    assert_step(out, q, caches, table, starts, used, lse, causal=True)


@either_way
@pytest.mark.parametrize("dim", [64, 20])
def test_unused_queries_give_zeros(dim):
    q, k, v = qkv(dim=dim)
    # The allocator is likely to hand this memory back.
    torch.full_like(q, torch.nan)
    out, lse = attention(q, k, v, seqused_q=integers([4, 0]), causal=True, return_lse=True)
    assert_attention(out[:1, :4], q[:1, :4], k[:1], v[:1], lse[:1, :, :4], causal=True)
    for unused in (out[0, 4:], out[1], lse[0, :, 4:], lse[1]):
        assert not unused.any()


def test_unused_queries_have_no_gradient():
    def first_four(q, k, v):
        out, _ = unfused(q[:, :4], k, v, causal=True)
        return torch.cat([out, 0 * q[:, 4:]], 1)

    inputs, dout, used = qkv(batch=1), normal(1, 19, 4, 64), integers([4])
    actual = gradients(lambda *x: attention(*x, seqused_q=used, causal=True), inputs, dout)
    assert_gradients(actual, first_four, inputs, dout)


@either_way
@pytest.mark.parametrize("causal", [False, True])
def test_chunked_attention(causal):
    q, k, v = qkv()
    out = attention(q, k, v, attention_chunk=8, causal=causal)
    assert_attention(out, q, k, v, attention_chunk=8, causal=causal)


@either_way
def test_a_speculative_tree():
    q, k, v = qkv(seq_q=5)
    tree = (normal(2, 5, 5) > 0).tril()
    visible = torch.cat([tree.new_ones(2, 5, 32), tree], -1)
    assert_attention(attention(q, k, v, tree_mask=tree), q, k, v, visible=visible[:, None])


@either_way
def test_a_packed_append_with_rotary_positions_of_its_own():
    (caches, table), q, (k, v) = paged(2, 12, 3), normal(5, 4, 64), normal(2, 5, 2, 64)
    starts, used, angles = integers([0, 4, 5]), integers([2, 9]), 6 * normal(30, 16)
    cos, sin = angles.cos(), angles.sin()
    expected = [cache[table].flatten(1, 2) for cache in caches]
    positions, places = [20, 21, 22, 23, 1], ([0, 0, 0, 0, 1], [2, 3, 4, 5, 9])
    turned_q, turned_k = (rotated(x, cos[positions], sin[positions], False) for x in (q, k))
    expected[0][places], expected[1][places] = turned_k, v
    out = attention(
        q,
        *caches,
        append=(k, v),
        rotary=(cos, sin, "halves"),
        rotary_seqlens=integers([20, 1]),
        cu_seqlens_q=starts,
        cu_seqlens_k_new=starts,
        seqused_k=used,
        block_table=table,
        causal=True,
    )
    torch.testing.assert_close([cache[table].flatten(1, 2) for cache in caches], expected)
    assert_step(out, turned_q, caches, table, starts, [6, 10], causal=True)


@needs_hopper
@either_way
def test_a_margin_applies_to_both_passes():
    inputs, dout = qkv(batch=1), normal(1, 19, 4, 64)
    assert_attention(attention(*inputs, sm_margin=1), *inputs)
    actual = gradients(lambda *x: attention(*x, sm_margin=1), inputs, dout)
    assert_gradients(actual, lambda *x: unfused(*x)[0], inputs, dout)
    with pytest.raises(ValueError, match="sm_margin"):
        attention(*inputs, sm_margin=10_000)
    # Only a margin that reaches the backward pass can be refused by its kernel.
    names = _hooks.backward_kernel_names()
    ampere = next(name for name in names if name.startswith("ampere") and "_f16_d64" in name)
    with pytest.raises(NotImplementedError, match="margin"):
        gradients(lambda *x: attention(*x, sm_margin=1, backward_kernel=ampere), inputs, dout)


@pytest.mark.parametrize("name", ["attention_chunk", "tree_mask"])
def test_what_the_backward_pass_refuses(name):
    q, k, v = qkv(batch=1)
    option = {name: normal(3, 3) > 0 if name == "tree_mask" else 1}
    with pytest.raises(NotImplementedError, match=name):
        attention_backward(q, k, v, *attention(q, k, v, return_lse=True), q, **option)


@either_way
@pytest.mark.parametrize(
    ("dim", "slots"),
    [
        (64, lambda slots: slots.int()),
        (64, lambda slots: slots),
        (20, lambda slots: slots.short().repeat_interleave(2)[::2]),
    ],
)
def test_write_cache_changes_only_its_slots(dim, slots):
    (caches, _), new = paged(1, 12, 3, dim), normal(2, 5, 2, dim)
    expected = torch.stack(caches)
    expected.flatten(1, 2)[:, [7, 0, 11]] = new[:, ::2]
    assert write_cache(*new, *caches, slots(integers([7, -1, 0, 12, 11]).long())) is None
    assert torch.equal(torch.stack(caches), expected)


@either_way
def test_a_wide_slot_does_not_wrap_into_the_cache():
    (caches, _), new = paged(1, 12, 3), normal(2, 1, 2, 64)
    before = torch.stack(caches)
    write_cache(*new, *caches, torch.tensor([2**32 + 1], device=DEVICE))
    assert torch.equal(torch.stack(caches), before)


@pytest.mark.parametrize("way", ["vmap", "functionalize", "negated"])
def test_write_cache_under_transforms(way):
    caches, new, slots = normal(2, 1, 4, 3, 2, 64), normal(2, 1, 2, 2, 64), integers([7, 0])
    expected = caches.clone()
    expected.flatten(2, 3)[:, :, slots] = new
    if way == "vmap":
        torch.vmap(lambda *x: write_cache(*x, slots) or x[0])(*new, *caches)
    elif way == "functionalize":
        k_cache, v_cache = (cache[0].clone() for cache in caches)
        torch.func.functionalize(write_cache)(*new[:, 0], k_cache, v_cache, slots)
        caches = torch.stack([k_cache, v_cache])[:, None]
    else:
        write_cache(*-new[:, 0], *torch._neg_view(caches)[:, 0], slots)
    assert torch.equal(caches, expected)


@either_way
@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        (lambda k: {"k": k[None]}, ValueError, r"k must be \(total"),
        (lambda k: {"v": k[:, :1]}, ValueError, "`v` has shape"),
        (lambda k: {"v": k[..., :60]}, ValueError, "head dims"),
        (lambda k: {"k": k.float()}, TypeError, "k is torch.float32"),
        (lambda k: {"k": k.clone().requires_grad_()}, NotImplementedError, "no backward pass"),
        (lambda k: {"slots": [0, 1]}, TypeError, "slots must be a torch.Tensor"),
        (lambda k: {"slots": k[:, 0, 0]}, TypeError, "slots.*integers"),
        (lambda k: {"slots": integers([[0, 1]])}, ValueError, "slots"),
        (lambda k: {"slots": integers([0, 1]).to("meta")}, ValueError, "slots is on meta"),
    ],
)
def test_a_refused_write_leaves_the_cache_alone(changes, kind, message):
    (caches, _), k = paged(1, 12, 3), normal(2, 2, 64)
    before = torch.stack(caches)
    given = {"k": k, "v": k, "k_cache": caches[0], "v_cache": caches[1], "slots": integers([0, 1])}
    with pytest.raises(kind, match=message):
        write_cache(**given | changes(k))
    assert torch.equal(torch.stack(caches), before)


class Step(torch.nn.Module):
    def forward(self, q, k, v, cache, slots, starts, used, table, tree):
        caches = cache.transpose(1, 2).chunk(2, -1)
        write_cache(k, v, *caches, slots)
        layout = {"cu_seqlens_q": starts, "seqused_k": used, "block_table": table}
        limits = {"attention_chunk": 8, "tree_mask": tree, "seqused_q": starts.diff()}
        return attention(q, *caches, causal=True, sm_margin=0, **layout, **limits)


def step_inputs():
    q, (k, v), cache = normal(4, 4, 64), normal(2, 4, 2, 64), normal(8, 2, 3, 128)
    table, slots = integers([[7, 1, 5, 3], [0, 2, 4, 6]]), integers([9, 10, 11, 6]).long()
    return q, k, v, cache, slots, integers([0, 3, 4]), integers([12, 4]), table, normal(3, 3) > 0


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize(
    "prepare",
    [
        lambda step: torch.compile(step, fullgraph=True, backend="aot_eager"),
        lambda step: torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=True),
        lambda step: reloaded(torch.export.export(step, step_inputs())),
    ],
    ids=["static", "dynamic", "exported"],
)
def test_a_step_compiles(prepare):
    torch.compiler.reset()
    ours = step_inputs()
    theirs = [tensor.clone() for tensor in ours]
    assert torch.equal(prepare(Step())(*ours), Step()(*theirs))
    assert all(map(torch.equal, ours, theirs))


def test_opcheck_of_write_cache():
    arguments = (*normal(2, 2, 2, 64), normal(4, 3, 2, 64), normal(4, 3, 2, 64), integers([7, -1]))
    results = torch.library.opcheck(torch.ops.flashcore.write_cache, arguments)
    assert set(results.values()) == {"SUCCESS"}


@needs_gpu
def test_a_captured_step_follows_its_lengths_and_slots():
    (caches, table), q, new = paged(3, 4096, 16), normal(40, 4, 64), normal(2, 40, 2, 64)
    starts, used, slots = integers([0, 1, 2, 40]), integers([5, 9, 50]), integers([-1] * 40)
    layout = {"cu_seqlens_q": starts, "seqused_k": used, "block_table": table}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write_cache(*new, *caches, slots)
        out = attention(q, *caches, causal=True, **layout)
    for bounds, lengths in (([0, 1, 2, 40], [4096, 3, 90]), ([0, 39, 39, 40], [100, 0, 3000])):
        starts.copy_(integers(bounds))
        used.copy_(integers(lengths))
        slots.copy_(torch.randperm(3 * 4096)[:40])
        graph.replay()
        assert torch.equal(torch.stack(caches).flatten(1, 2)[:, slots], new)
        assert_step(out, q, caches, table, starts, lengths, causal=True)
