"""Arguments in the forms that flash-attn and PyTorch accept."""

import numpy as np
import pytest
import torch

import flashcore
from flashcore import attention, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from oracle import DEVICE, assert_attention, gradients, integers, normal, qkv


def lazily_negated(tensor):
    """The same values, which memory holds with the other sign."""
    return torch._neg_view(-tensor)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks", "alibi_slopes", "seqused_k"])
def test_a_negated_view_keeps_its_sign(name):
    given = dict(zip("qkv", qkv(), strict=True))
    given |= {"bias": normal(19, 37), "seqused_k": integers([9, 30])}
    given |= {"sinks": normal(4).float(), "alibi_slopes": normal(4).float()}
    assert torch.equal(attention(**given | {name: lazily_negated(given[name])}), attention(**given))


def test_negated_views_as_gradients_and_as_written_tensors():
    inputs, dout = qkv(), normal(2, 19, 4, 64)
    expected = gradients(flash_attn_func, inputs, dout)
    assert all(map(torch.equal, gradients(flash_attn_func, inputs, lazily_negated(dout)), expected))
    q, k, v = inputs
    assert torch.equal(attention(q, k, v, out=lazily_negated(dout)), attention(q, k, v))
    cache, new = lazily_negated(k), normal(2, 1, 2, 64)
    flash_attn_with_kvcache(q, cache, v, new, new, cache_seqlens=3)
    k[:, 3:4] = new
    assert torch.equal(cache, k)


@pytest.mark.parametrize("form", [torch.tensor, np.array, list])
def test_a_window_in_any_sequence(form):
    inputs, dout = qkv(), normal(2, 19, 4, 64)

    def windowed(window):
        return gradients(lambda *x: flash_attn_func(*x, window_size=window), inputs, dout)

    assert all(map(torch.equal, windowed(form([5, 1])), windowed((5, 1))))
    assert all(map(torch.equal, windowed(form([-1, 1])), windowed((-1, 1))))


@pytest.mark.parametrize("scale", [np.float32(0.25), torch.tensor(0.25)])
def test_a_scale_of_any_real_type(scale):
    q, k, v = qkv()
    assert torch.equal(attention(q, k, v, scale=scale), attention(q, k, v, scale=0.25))


def test_a_cache_with_more_entries_than_the_batch():
    (q, *new), cache = qkv(seq_q=1, seq_k=1), normal(2, 5, 37, 2, 64)
    expected = cache.clone()
    expected[:, :2, 9:10] = torch.stack(new)
    out = flash_attn_with_kvcache(q, *cache, *new, cache_seqlens=integers([9, 9]))
    assert torch.equal(cache, expected)
    assert_attention(out, q, *expected[:, :2, :10])


INDEX_FORMS = {
    "int64": lambda indices: indices.long(),
    "int16": lambda indices: indices.short(),
    "strided": lambda indices: torch.stack([indices, -indices], -1)[..., 0],
}


@pytest.mark.parametrize("form", INDEX_FORMS.values(), ids=INDEX_FORMS)
def test_lengths_and_tables_of_any_integer_type_and_layout(form):
    q, k, v = qkv(seq_k=32)
    starts, used, table = integers([0, 7, 19]), integers([9, 50]), integers([[1, 0], [0, 1]])

    def calls(form):
        return (
            flash_attn_varlen_func(q[0], k[0], v[0], form(starts), form(starts), 12, 12),
            flash_attn_with_kvcache(q, k, v, cache_seqlens=form(used), block_table=form(table)),
            flash_attn_with_kvcache(
                q, k, v, cache_batch_idx=form(table[0]), cache_leftpad=form(starts[:2])
            ),
        )

    assert all(map(torch.equal, calls(form), calls(torch.clone)))


@pytest.mark.parametrize(
    "used", [lambda: integers([20]).expand(2), lambda: np.int64(20), lambda: torch.tensor(20)]
)
def test_one_length_in_any_form(used):
    q, k, v = qkv()
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=used(), num_splits=np.int32(2))
    assert torch.equal(out, flash_attn_with_kvcache(q, k, v, cache_seqlens=20, num_splits=2))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("form", [torch.tensor, np.int64])
def test_such_arguments_compile(form, fullgraph):
    torch.compiler.reset()
    q, k, v = (t[0] for t in qkv(batch=1))
    starts = torch.tensor([0, 7, 19], device=DEVICE)

    def call(longest, window):
        return flash_attn_varlen_func(q, k, v, starts, starts, longest, longest, window_size=window)

    with torch._dynamo.config.patch(capture_scalar_outputs=fullgraph):
        compiled = torch.compile(call, fullgraph=fullgraph, backend="aot_eager")
        assert torch.equal(compiled(form(12), torch.tensor([5, -1])), call(12, (5, -1)))


@pytest.mark.parametrize("used", [None, 5])
@pytest.mark.parametrize("name", ["block_table", "cache_batch_idx", "cache_leftpad"])
def test_a_list_for_a_tensor_is_refused_by_name(name, used):
    with pytest.raises(TypeError, match=rf"{name}.* must be a torch.Tensor, not list"):
        flash_attn_with_kvcache(*qkv(seq_k=32), cache_seqlens=used, **{name: [[0], [1]]})


def test_a_list_among_the_parts_to_merge_is_refused_by_name():
    with pytest.raises(TypeError, match=r"lses must be a torch.Tensor"):
        flashcore.merge_attention_states([normal(1, 1, 8)], [[[0.0]]])
