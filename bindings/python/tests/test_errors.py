import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flashcore
from flashcore import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    merge_attention_states,
    scaled_dot_product_attention,
)
from oracle import integers, needs_gpu, normal, qkv


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        (
            lambda q, k, v: {"q": q.float(), "k": k.float(), "v": v.float()},
            TypeError,
            r"\.half\(\)",
        ),
        (lambda q, k, v: {"k": k.bfloat16()}, TypeError, r"\bk\b.*bfloat16"),
        (lambda q, k, v: {"q": q.tolist()}, TypeError, "q must be a torch.Tensor"),
        (lambda q, k, v: {"q": q[0]}, ValueError, r"q must be \(batch, seq, heads, dim\)"),
        (lambda q, k, v: {"q": q[:, :, :3]}, ValueError, "heads"),
        (lambda q, k, v: {"v": v[:, :5]}, ValueError, r"\bv\b"),
        (lambda q, k, v: {"q": q[..., :60], "k": k[..., :62]}, ValueError, "head dims"),
        (lambda q, k, v: dict(zip("qkv", qkv(dim=584), strict=True)), NotImplementedError, "576"),
        (lambda *_: {"dropout_p": 1.0}, ValueError, "dropout_p"),
        (lambda *_: {"dropout_p": -1.0}, ValueError, "dropout_p"),
        (lambda *_: {"softcap": -1.0}, ValueError, "softcap"),
        (lambda *_: {"softmax_scale": float("nan")}, ValueError, "scale"),
        (lambda *_: {"softmax_scale": "large"}, TypeError, "scale"),
        (lambda *_: {"window_size": 5}, ValueError, "window_size"),
        (lambda *_: {"window_size": (None, 0)}, ValueError, "window_size"),
        (lambda *_: {"window_size": (1.5, 0)}, TypeError, "window_size"),
        (lambda *_: {"alibi_slopes": [1.0] * 4}, TypeError, "alibi_slopes must be a torch.Tensor"),
        (lambda *_: {"alibi_slopes": normal(4)}, TypeError, "alibi_slopes.*float32"),
        (lambda *_: {"alibi_slopes": normal(3).float()}, ValueError, "alibi_slopes"),
        (
            lambda *_: {"alibi_slopes": torch.ones(4, device="meta")},
            ValueError,
            "alibi_slopes.*meta",
        ),
    ],
)
def test_dense(changes, kind, message):
    q, k, v = qkv()
    with pytest.raises(kind, match=message):
        flash_attn_func(**{"q": q, "k": k, "v": v} | changes(q, k, v))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda new: {"k": new}, "k and v must be given together"),
        (lambda new: {"k": new, "v": new}, "need cache_seqlens"),
        (lambda new: {"k": new, "v": new, "cache_seqlens": 37}, "from 0 to 36"),
        (lambda new: {"rotary_cos": new, "rotary_sin": new}, "need k and v"),
        (lambda new: {"cache_seqlens": integers([1, 2, 3])}, "cache_seqlens"),
        (lambda new: {"cache_leftpad": integers([1])}, "cache_leftpad"),
        (lambda new: {"num_splits": -1}, "num_splits"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(arguments, message):
    q, k, v = qkv()
    before = k.clone()
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(q, k, v, **arguments(normal(2, 1, 2, 64)))
    assert torch.equal(k, before)


def test_lengths_must_be_integers():
    q, starts = normal(4, 1, 64), integers([0, 4])
    with pytest.raises(TypeError, match=r"cu_seqlens_k.*float32.*integers"):
        flash_attn_varlen_func(q, q, q, starts, starts.float(), 4, 4)
    with pytest.raises(TypeError, match="cache_seqlens must be an int"):
        flash_attn_with_kvcache(*qkv(), cache_seqlens=1.5)


def test_pytorch_signature():
    q, k, v = (t.transpose(1, 2) for t in qkv())
    with pytest.raises(ValueError, match="enable_gqa=True"):
        scaled_dot_product_attention(q, k, v)
    with pytest.raises(TypeError, match=r"attn_mask.*\.bool\(\)"):
        scaled_dot_product_attention(q, k, v, integers([1] * 37), enable_gqa=True)
    with pytest.raises(ValueError, match="mask"):
        scaled_dot_product_attention(q, k, v, normal(19, 36) > 0, enable_gqa=True)


def test_merging():
    out, lse = normal(1, 5, 2, 64), normal(1, 2, 5).float()
    with pytest.raises(ValueError, match="have 2 and 1"):
        merge_attention_states([out, out], [lse])
    with pytest.raises(TypeError, match=r"outs is torch\.float32"):
        merge_attention_states([out.float()], [lse])
    with pytest.raises(ValueError, match="lse"):
        merge_attention_states([out, out], [lse, lse.mT])


@needs_gpu
def test_tensors_on_different_devices():
    q, k, v = qkv()
    with pytest.raises(ValueError, match="k is on cpu"):
        flash_attn_func(q, k.cpu(), v)
    with pytest.raises(ValueError, match=r"on cpu.*\.cuda\(\)"):
        flash_attn_func(q.cpu(), k.cpu(), v.cpu())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_it_imports_and_refuses_cpu_tensors():
    script = "import flashcore, torch; flashcore.flash_attn_func(*torch.ones(3, 1, 1, 1, 8).half())"
    found_in = str(Path(flashcore.__file__).parents[1])
    environment = os.environ | {"PYTHONPATH": found_in}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"ValueError: the tensors are on cpu" in run.stderr
    assert b".cuda()" in run.stderr
