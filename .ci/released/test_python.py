"""A Python program written against commit 64559b3. Do not edit it to make a change pass."""

import inspect

import pytest
import torch
from formula import assert_close, attention, ints, normal
from torch.nn.attention.bias import causal_lower_right

import flashcore

SCORES = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 "
    "alibi_slopes=None deterministic=False return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {SCORES}",
    "flash_attn_qkvpacked_func": f"qkv {SCORES}",
    "flash_attn_kvpacked_func": f"q kv {SCORES}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {SCORES} block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {SCORES}",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {SCORES}",
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
        "window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    ),
    "merge_attention_states": "outs lses",
    "register_transformers": "",
    "scaled_dot_product_attention": (
        "query key value attn_mask=None dropout_p=0.0 is_causal=False scale=None enable_gqa=False"
    ),
}

SLOPES = torch.tensor([0.5, 0.125])
# From `dropout_p` to `return_attn_probs`, by position, and what they mean.
OPTIONS = (0.0, 0.3, True, (3, -1), 2.0, SLOPES, True, True)
MEANING = {"scale": 0.3, "window": (3, 0), "softcap": 2.0, "slopes": SLOPES}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_keep_their_names_places_and_defaults(name):
    def written(parameter):
        default = "" if parameter.default is parameter.empty else f"={parameter.default}"
        return parameter.name + default.replace(" ", "")

    released = SIGNATURES[name].split()
    parameters = list(inspect.signature(getattr(flashcore, name)).parameters.values())
    old, added = parameters[: len(released)], parameters[len(released) :]
    assert [written(parameter) for parameter in old] == released
    assert all(parameter.kind == parameter.POSITIONAL_OR_KEYWORD for parameter in old)
    assert all(parameter.default is not parameter.empty for parameter in added)
    assert {name, "__version__"} <= set(flashcore.__all__)


def test_dense_and_packed_batches():
    qkv = normal(1, 9, 3, 2, 16).requires_grad_()
    (q, k, v), kv, starts = qkv.unbind(2), qkv[:, :, 1:], ints(0, 9)
    expected, expected_lse = attention(q, k, v, **MEANING)
    (expected_gradient,) = torch.autograd.grad(expected.sum(), qkv)
    for out, lse, probabilities in [
        flashcore.flash_attn_func(q, k, v, *OPTIONS),
        flashcore.flash_attn_qkvpacked_func(qkv, *OPTIONS),
        flashcore.flash_attn_kvpacked_func(q, kv, *OPTIONS),
        flashcore.flash_attn_varlen_func(q[0], k[0], v[0], starts, starts, 9, 9, *OPTIONS),
        flashcore.flash_attn_varlen_qkvpacked_func(qkv[0], starts, 9, *OPTIONS),
        flashcore.flash_attn_varlen_kvpacked_func(q[0], kv[0], starts, starts, 9, 9, *OPTIONS),
    ]:
        is_packed = out.ndim == 3
        assert (out.dtype, lse.dtype, probabilities) == (torch.float16, torch.float32, None)
        assert_close(out, expected[0] if is_packed else expected)
        assert_close(lse, expected_lse[0] if is_packed else expected_lse)
        assert_close(torch.autograd.grad(out.sum(), qkv)[0], expected_gradient)


def test_dropout_follows_the_generator():
    q = normal(1, 9, 2, 16, dtype=torch.bfloat16)
    outs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(flashcore.flash_attn_func(q, q, q, dropout_p=0.5))
    assert torch.equal(outs[0], outs[1])
    assert not torch.equal(outs[0], outs[2])


def test_paged_caches():
    q, k, v = normal(1, 3, 2, 16), normal(3, 16, 1, 16), normal(3, 16, 1, 16)
    table = ints([2, 0])
    expected, _ = attention(q, *(x[[2, 0]].flatten(0, 1)[None, :20] for x in (k, v)))
    decoded = flashcore.flash_attn_with_kvcache(q, k, v, cache_seqlens=20, block_table=table)
    assert_close(decoded, expected)
    lengths = (ints(0, 3), ints(0, 20), 3, 20)
    packed = flashcore.flash_attn_varlen_func(q[0], k, v, *lengths, block_table=table)
    assert_close(packed, expected[0])


def test_appending_to_a_cache():
    q, k, v = normal(1, 2, 2, 16), normal(1, 2, 1, 16), normal(1, 2, 1, 16)
    k_cache, v_cache = normal(2, 8, 1, 16), normal(2, 8, 1, 16)
    quarter_turn = (torch.zeros(8, 8).half(), torch.ones(8, 8).half())
    place = (ints(4), ints(1), ints(3), None)
    scores = (0.3, True, (3, -1), 2.0, False, SLOPES)
    out, lse = flashcore.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, *quarter_turn, *place, *scores, 2, True
    )
    q, k = (torch.cat([-x[..., 8:], x[..., :8]], 3) for x in (q, k))
    assert torch.equal(k_cache[1:, 4:6], k)
    assert torch.equal(v_cache[1:, 4:6], v)
    expected, expected_lse = attention(q, k_cache[1:, 3:6], v_cache[1:, 3:6], **MEANING)
    assert_close(out, expected)
    assert_close(lse, expected_lse)


def test_merging():
    q, k, v = normal(1, 3, 2, 16), normal(1, 8, 2, 16), normal(1, 8, 2, 16)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    parts = [flashcore.flash_attn_func(q, *half, return_attn_probs=True) for half in halves]
    outs, lses, _ = zip(*parts, strict=True)
    for arguments in [(outs, lses), (torch.stack(outs), torch.stack(lses))]:
        merged = flashcore.merge_attention_states(*arguments)
        for actual, expected in zip(merged, attention(q, k, v), strict=True):
            assert_close(actual, expected)


def test_pytorchs_signature():
    q, k, v = normal(1, 3, 2, 12), normal(1, 7, 1, 12), normal(1, 7, 1, 24)
    bias = torch.randn(3, 7)
    for mask, is_causal, meaning in [
        (None, True, {"window": (99, 0), "top_left": True}),
        (bias, False, {"bias": bias}),
        (bias > -0.5, False, {"bias": (bias > -0.5).log()}),
        (causal_lower_right(3, 7), False, {"window": (99, 0)}),
    ]:
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out = flashcore.scaled_dot_product_attention(*heads_first, mask, 0.0, is_causal, 0.3, True)
        assert_close(out.transpose(1, 2), attention(q, k, v, 0.3, **meaning)[0])


def test_compiling():
    q = normal(1, 5, 2, 16)
    compiled = torch.compile(flashcore.flash_attn_func, backend="aot_eager", fullgraph=True)
    assert_close(compiled(q, q, q, causal=True), attention(q, q, q, window=(99, 0))[0])


def test_errors_keep_their_types():
    q = normal(1, 5, 2, 16)
    with pytest.raises(ValueError, match="q"):
        flashcore.flash_attn_func(q[0], q, q)
    with pytest.raises(TypeError, match="cache_seqlens"):
        flashcore.flash_attn_with_kvcache(q, q, q, cache_seqlens="5")


def test_transformers():
    from transformers import AutoModel, LlamaConfig

    flashcore.register_transformers()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 16}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = AutoModel.from_config(config, attn_implementation="rust_attention").half()
    tokens = torch.arange(6)[None]
    ours = model(tokens).last_hidden_state
    model.set_attn_implementation("eager")
    assert_close(ours, model(tokens).last_hidden_state)
