import math

import pytest
import torch

from flashcore import flash_attn_func, flash_attn_with_kvcache, merge_attention_states
from oracle import DEVICE, assert_attention, integers, normal, qkv, rotated


def assert_each_sequence(out, q, k, v, spans, **options):
    """`spans` holds each sequence's cache entry, first slot and end."""
    for index, (entry, start, end) in enumerate(spans):
        caches = (cache[None, entry, start:end] for cache in (k, v))
        assert_attention(out[None, index], q[None, index], *caches, **options)


@pytest.mark.parametrize("num_splits", [0, 1, 3])
def test_unused_slots_may_hold_nan(num_splits):
    used = [32, 300, 96, 1]
    q, k, v = qkv(batch=4, seq_q=1, seq_k=384, kv_heads=1)
    for entry, length in enumerate(used):
        k[entry, length:] = v[entry, length:] = math.nan
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=integers(used), num_splits=num_splits)
    assert_each_sequence(out, q, k, v, [(entry, 0, length) for entry, length in enumerate(used)])


@pytest.mark.parametrize("used", [None, 20])
def test_one_length_for_all(used):
    q, k, v = qkv(seq_q=3)
    out, lse = flash_attn_with_kvcache(
        q, k, v, cache_seqlens=used, causal=True, return_softmax_lse=True
    )
    assert_attention(out, q, k[:, :used], v[:, :used], lse, causal=True)


def test_cache_entries_and_left_padding():
    q, (_, k, v) = normal(2, 1, 4, 64), qkv(batch=3)
    entries, starts, ends = [2, 0], [3, 11], [30, 37]
    out = flash_attn_with_kvcache(
        q,
        k,
        v,
        cache_seqlens=integers(ends),
        cache_batch_idx=integers(entries),
        cache_leftpad=integers(starts),
    )
    assert_each_sequence(out, q, k, v, zip(entries, starts, ends, strict=True))


@pytest.mark.parametrize("dim", [64, 20])
def test_appending_changes_only_the_new_slots(dim):
    q, k, v = qkv(seq_q=2, seq_k=2, dim=dim)
    cache = normal(2, 40, 2, 2, dim)
    expected = cache.clone()
    expected[0, 5:7], expected[1, 38:] = torch.stack([k, v], 2)
    used = integers([5, 38])
    out = flash_attn_with_kvcache(q, *cache.unbind(2), k, v, cache_seqlens=used, causal=True)
    assert torch.equal(cache, expected)
    assert used.tolist() == [5, 38]
    assert_each_sequence(out, q, *expected.unbind(2), [(0, 0, 7), (1, 0, 40)], causal=True)


def test_appending_across_pages():
    q, k, v = qkv(seq_q=3, seq_k=3)
    pages, table = normal(2, 6, 16, 2, 64), integers([[4, 0, 2], [5, 1, 3]])
    expected = pages[:, table].flatten(2, 3)
    expected[:, 0, 15:18], expected[:, 1, 40:43] = torch.stack([k, v], 1)
    out = flash_attn_with_kvcache(
        q, *pages, k, v, cache_seqlens=integers([15, 40]), block_table=table
    )
    assert torch.equal(pages[:, table].flatten(2, 3), expected)
    assert_each_sequence(out, q, *expected, [(0, 0, 18), (1, 0, 43)])


@pytest.mark.parametrize(
    ("length", "page", "entry"), [(0, -1, 1), (0, 2, 1), (-1, 0, 1), (0, 0, -1), (0, 0, 2)]
)
def test_an_idle_sequence_writes_nowhere(length, page, entry):
    (q, *new), pages = qkv(seq_q=1, seq_k=1), normal(2, 2, 16, 2, 64)
    expected = pages.clone()
    expected[:, 0, 3] = torch.stack(new)[:, 0, 0]
    out = flash_attn_with_kvcache(
        q,
        *pages,
        *new,
        cache_seqlens=integers([3, length]),
        block_table=integers([[0], [page]]),
        cache_batch_idx=integers([0, entry]),
    )
    assert torch.equal(pages, expected)
    assert_each_sequence(out, q, *expected, [(0, 0, 4)])


@pytest.mark.parametrize(("interleaved", "causal"), [(True, True), (False, True), (True, False)])
def test_rotary_embedding(interleaved, causal):
    q, k, v = qkv(seq_q=3, seq_k=3)
    _, k_cache, v_cache = qkv()
    angles = 6 * torch.rand(37, 16, device=DEVICE)
    cos, sin = angles.cos().half(), angles.sin().half()
    out = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cos, sin, 9, causal=causal, rotary_interleaved=interleaved
    )
    torch.testing.assert_close(k_cache[:, 9:12], rotated(k, cos[9:12], sin[9:12], interleaved))
    slots = slice(9, 12 if causal else 10)
    q = rotated(q, cos[slots], sin[slots], interleaved)
    assert_attention(out, q, k_cache[:, :12], v_cache[:, :12], causal=causal)


@pytest.mark.parametrize(("parts", "dim"), [(1, 64), (3, 20), (10, 64)])
def test_merged_parts_equal_the_whole(parts, dim):
    q, k, v = qkv(batch=1, seq_q=5, seq_k=40, dim=dim)
    chunks = [*zip(k.chunk(parts, 1), v.chunk(parts, 1), strict=True), (k[:, :0], v[:, :0])]
    outs, lses, _ = zip(
        *(flash_attn_func(q, *kv, return_attn_probs=True) for kv in chunks), strict=True
    )
    out, lse = merge_attention_states(outs, lses)
    assert_attention(out, q, k, v, lse)
    assert torch.equal(merge_attention_states(torch.stack(outs), torch.stack(lses))[0], out)
    packed, packed_lse = merge_attention_states([o[0] for o in outs], [each[0] for each in lses])
    assert torch.equal(packed, out[0])
    assert torch.equal(packed_lse, lse[0])
