"""The calls and their checks, on tiny problems."""

import math
import operator
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import flashcore
from flashcore import _hooks
from side_by_side import contenders, peers, timing
from side_by_side.cells import Contender
from side_by_side.checking import GradientReference, Reference
from side_by_side.inputs import make_inputs
from side_by_side.problem import Problem

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TINY = Problem(batch=2, seq=32, heads=2, kv_heads=1, dim=64)
PACKED = replace(TINY, batch=1, causal=True, packed_lengths=(3, 20, 9))
PROBLEMS = {
    "full": TINY,
    "causal": replace(TINY, causal=True, dtype="bf16"),
    "window": replace(TINY, causal=True, window=5),
    "peaked": replace(TINY, spread=4),
    "packed": PACKED,
    "training": replace(TINY, causal=True, training=True),
    "backward": replace(TINY, training=True, backward_only=True, deterministic=True, dim_v=32),
    "packed training": replace(PACKED, training=True),
    "step": replace(PACKED, query_lengths=(3, 7, 1), page_rows=16),
    "even step": replace(PACKED, query_lengths=(2, 2, 2), page_rows=16),
    "alibi": replace(TINY, kv_heads=2, causal=True, training=True, alibi=True, softcap=2.0),
    "documents": replace(TINY, pattern="documents", training=True),
    "decode": replace(TINY, decode=True),
    "static cache": replace(TINY, decode=True, cache_slots=100),
    "cross": replace(TINY, queries=50),
    "paged": replace(TINY, decode=True, page_rows=16),
    **{modifier: replace(TINY, modifier=modifier) for modifier in ("bias", "mask", "padding")},
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_kind_of_problem_is_measured_and_checked(measure, name):
    problem = PROBLEMS[name]
    result = measure(Contender("ours", problem), l2_bytes=8192)["ours"]
    assert not {"failed", "refused"} & result.keys()
    assert 0 < result["error"] <= result["error_bound"] < 0.1
    assert result["tflops"] == pytest.approx(problem.flops / result["us"] / 1e6)
    assert result["extra_over_inputs"] == result["extra_bytes"] / problem.input_bytes
    assert len(result["kernels"]) == 1 + problem.training


@pytest.mark.parametrize("method", ["graph", "spaced", "eager"])
def test_a_refusal_or_a_failure_spares_the_other_contenders(measure, method):
    results = measure(
        Contender("too wide", replace(TINY, dim=4096)),
        Contender("misshapen", replace(TINY, heads=3, kv_heads=2)),
        Contender("unsuitable", TINY, kernel=next(n for n in _hooks.kernel_names() if "bf16" in n)),
        Contender("no pages", PROBLEMS["step"], "pytorch"),
        Contender("peer", PROBLEMS["causal"], "pytorch"),
        method=method,
    )
    assert "4096" in results["too wide"]["refused"]
    assert "heads" in results["misshapen"]["failed"]
    assert "cannot run" in results["unsuitable"]["refused"]
    assert "pages" in results["no pages"]["refused"]
    assert "timing" not in results["no pages"]["seconds"]
    assert results["peer"]["error"] <= results["peer"]["error_bound"]


def test_a_backward_kernel_is_forced_and_timed_alone(measure):
    problem = PROBLEMS["backward"]
    kernel = next(n for n in _hooks.backward_kernel_names() if "ampere_backward_f16_d64" in n)
    results = measure(Contender("forced", problem, backward_kernel=kernel))
    assert results["forced"]["kernels"][-1] == kernel
    assert results["forced"]["error"] <= results["forced"]["error_bound"]

    (inputs,) = make_inputs(problem, DEVICE, l2_bytes=1)
    call = contenders.make_call(Contender("ours", problem), inputs)
    with _hooks.recording_kernels() as kernels:
        call()
        call()
    assert ["backward" in name for name in kernels] == [False, True, True]


@pytest.mark.parametrize("api", ["sdpa", "attention"])
def test_each_signature_runs_both_passes(measure, api):
    result = measure(Contender(api, PROBLEMS["training"], api), method="eager")[api]
    assert result["error"] <= result["error_bound"]
    assert len(result["kernels"]) == 2


def on_cache(q, k, v, *, used, page_table, causal, cu_seqlens_q=None, max_seqlen_q=None):
    common = {"block_table": page_table, "causal": causal}
    if cu_seqlens_q is None:
        return flashcore.flash_attn_with_kvcache(q, k, v, cache_seqlens=used, **common)
    ends = torch.nn.functional.pad(used.cumsum(0), (1, 0)).int()
    return flashcore.flash_attn_varlen_func(q, k, v, cu_seqlens_q, ends, max_seqlen_q, 32, **common)


def fa4_varlen(*tensors, seqused_k=None, num_splits=1, deterministic=False, **named):
    if seqused_k is None:
        return flashcore.flash_attn_varlen_func(*tensors, **named), None
    return on_cache(*tensors, used=seqused_k, **named), None


STAND_INS = {
    "fa3": SimpleNamespace(
        flash_attn_func=flashcore.flash_attn_func,
        flash_attn_varlen_func=flashcore.flash_attn_varlen_func,
        flash_attn_with_kvcache=lambda *qkv, cache_seqlens, **named: on_cache(
            *qkv, used=cache_seqlens, **named
        ),
    ),
    "fa4": SimpleNamespace(
        flash_attn_func=lambda *qkv, **named: (flashcore.flash_attn_func(*qkv, **named), None),
        flash_attn_varlen_func=fa4_varlen,
    ),
}


@pytest.mark.parametrize("peer", STAND_INS)
@pytest.mark.parametrize("name", ["window", "packed", "step", "even step"])
def test_a_stand_in_gets_the_right_arguments_but_never_races(
    measure, device, monkeypatch, peer, name
):
    monkeypatch.setitem(sys.modules, peers.MODULES[peer], STAND_INS[peer])
    contender = Contender(peer, PROBLEMS[name], peer)
    (inputs,) = make_inputs(contender.problem, device, l2_bytes=1)
    (out,) = contenders.make_call(contender, inputs)()
    reference = Reference(contender.problem, inputs)
    assert operator.le(*reference.judge(contenders.in_layout_of_q(contender, out)))
    result = measure(contender)[peer]
    assert "stand-in" in result["refused"]
    assert "us" not in result


def test_our_own_flash_attn_interface_never_races_as_the_peer(measure):
    assert (
        pytest.importorskip(peers.MODULES["fa3"]).flash_attn_func is flashcore.fa3.flash_attn_func
    )
    assert "stand-in" in measure(Contender("fa3", PROBLEMS["packed"], "fa3"))["fa3"]["refused"]


def test_a_peer_that_cannot_be_imported_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, peers.MODULES["fa3"], None)
    monkeypatch.setitem(sys.modules, peers.MODULES["fa4"], STAND_INS["fa4"])
    assert list(peers.absent(["cudnn", "fa3", "fa4"])) == ["fa3"]


def test_pages_of_one_hold_every_key_in_the_order_of_their_table():
    (inputs,) = make_inputs(replace(PROBLEMS["step"], page_rows=1), DEVICE, l2_bytes=1)
    pages = torch.cat([row[:n] for row, n in zip(inputs.pages.table, (3, 20, 9), strict=True)])
    assert torch.equal(inputs.pages.v[pages, 0], inputs.v[0])
    assert not torch.equal(pages, pages.sort().values)


@pytest.mark.parametrize(("name", "kind"), [("causal", Reference), ("training", GradientReference)])
def test_the_check_catches_wrong_results(name, kind):
    problem = PROBLEMS[name]
    (inputs,) = make_inputs(problem, DEVICE, l2_bytes=0)
    reference = kind(problem, inputs)

    def results(problem):
        peer = Contender("peer", problem, "pytorch")
        return [contenders.in_layout_of_q(peer, t) for t in contenders.make_call(peer, inputs)()]

    right = results(problem)
    assert operator.le(*reference.judge(*right))
    assert operator.gt(*reference.judge(*results(replace(problem, causal=False))))
    right[-1][1, 17, 0, 3] = math.nan
    assert reference.judge(*right)[0] == math.inf


def test_decoding_goes_round_caches_that_exceed_l2():
    problem = PROBLEMS["decode"]
    caches = make_inputs(problem, DEVICE, l2_bytes=2 * problem.cache_bytes)
    assert len({inputs.k.data_ptr() for inputs in caches}) == 8


def test_a_spread_is_the_deviation_of_the_scores():
    (inputs,) = make_inputs(PROBLEMS["peaked"], DEVICE, l2_bytes=0)
    scores = torch.einsum("bqhd,bkgd->bhqk", inputs.q.float(), inputs.k.float()) / TINY.dim**0.5
    assert scores.std().item() == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize("way", ["as-tensor", "as-flex"])
def test_a_sparse_mask_is_given_in_each_way(measure, way):
    result = measure(Contender(way, replace(TINY, pattern="prefix"), way))[way]
    assert result["error"] <= result["error_bound"]
    assert ("listed" in result["kernels"][0]) == (way == "as-flex")


def test_a_race_takes_the_median_of_its_rounds():
    meters = {name: SimpleNamespace(sample=iter([5, 1, 2, 0]).__next__) for name in "ab"}
    assert timing.race(meters, rounds=3) == {"a": 2, "b": 2}


def test_models_are_compared_and_timed(device, monkeypatch):
    pytest.importorskip("transformers")
    from side_by_side import models

    tiny = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 16}
    monkeypatch.setattr(models, "LLAMA_3_8B_LAYERS", tiny | {"num_attention_heads": 1})
    monkeypatch.setattr(models, "PROMPTS", [(2, 8, True)])
    monkeypatch.setattr(models, "CHECKED_TOKENS", 16)
    monkeypatch.setattr(models, "DECODED_TOKENS", 2)
    monkeypatch.setattr(models, "ROUNDS", 1)
    flashcore.register_transformers()
    with torch.no_grad(), _hooks.recording_kernels() as kernels:
        plain, padded, prefill, decode = models.measure_llama(device)
    assert (plain["passed"], padded["passed"]) == (True, True)
    assert (prefill["label"], decode["label"]) == ("prefill, 2×8, padded", "decode, 2×8, padded")
    # Only our turns reach our kernels: 2 comparisons, then 2 prefills, and 2 with 2 tokens each.
    assert len(kernels) == 2 + 2 + 2 * 3
