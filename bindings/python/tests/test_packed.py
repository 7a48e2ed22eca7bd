from itertools import pairwise

import pytest
import torch

import flashcore
from flashcore import flash_attn_varlen_func
from oracle import assert_attention, integers, normal


@pytest.mark.parametrize(
    ("starts_q", "starts_k"), [([0, 1, 1, 2], [0, 3, 3, 8]), ([0, 70, 75, 90], [0, 20, 160, 175])]
)
@pytest.mark.parametrize("dim", [64, 20])
def test_each_sequence_is_attended_alone(starts_q, starts_k, dim):
    q, k, v = normal(starts_q[-1], 9, dim), *normal(2, starts_k[-1], 3, dim)
    lengths = (integers(starts_q), integers(starts_k), 70, 140)
    out, lse, _ = flash_attn_varlen_func(q, k, v, *lengths, causal=True, return_attn_probs=True)
    for queries, keys in zip(pairwise(starts_q), pairwise(starts_k), strict=True):
        rows, columns = slice(*queries), slice(*keys)
        inputs = (q[None, rows], k[None, columns], v[None, columns])
        assert_attention(out[None, rows], *inputs, lse[None, :, rows], causal=True)


def test_keys_in_pages():
    q, k, v = normal(12, 2, 64), *normal(2, 6, 16, 1, 64)
    table = integers([[4, 0, 2], [5, 1, 3]])
    lengths = (integers([0, 5, 12]), integers([0, 40, 57]), 7, 40)
    out = flash_attn_varlen_func(q, k, v, *lengths, causal=True, block_table=table)
    for pages, rows, used in zip(table, (slice(0, 5), slice(5, 12)), (40, 17), strict=True):
        caches = (cache[pages].flatten(0, 1)[None, :used] for cache in (k, v))
        assert_attention(out[None, rows], q[None, rows], *caches, causal=True)


def test_stacked_forms():
    stacked, starts = normal(30, 3, 2, 64), integers([0, 11, 30])
    q, k, v = stacked.unbind(1)
    lengths, options = (starts, starts, 19, 19), (0.0, 0.2, True, (7, 0))
    expected = flash_attn_varlen_func(q, k, v, *lengths, *options)
    out = flashcore.flash_attn_varlen_qkvpacked_func(stacked, starts, 19, *options)
    assert torch.equal(out, expected)
    out = flashcore.flash_attn_varlen_kvpacked_func(q, stacked[:, 1:], *lengths, *options)
    assert torch.equal(out, expected)
