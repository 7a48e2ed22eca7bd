"""FP8 caches, FP8 queries, and calls that quantise."""

import pytest
import torch

import flashcore
from flashcore import fa3
from oracle import (
    DEVICE,
    assert_attention,
    either_way,
    integers,
    normal,
    qkv,
    rotated,
    unfused,
)

E4M3 = torch.float8_e4m3fn
needs_fp8_products = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)


def stored(tensor, descale):
    """As e4m3, if `descale` is for each (batch, kv_heads)."""
    return (tensor.float() / per_head(descale, tensor)).clamp(-448, 448).to(E4M3)


def real(tensor, descale, dtype=torch.bfloat16):
    return (tensor.float() * per_head(descale, tensor)).to(dtype)


def per_head(descale, tensor):
    return descale.repeat_interleave(tensor.shape[2] // descale.shape[1], 1)[:, None, :, None]


def powers_of_two(*shape):
    """With these, the real values are exact in 16 bits."""
    return torch.randint(-6, 0, shape).exp2().to(DEVICE)


def assert_same_bytes(actual, expected):
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


def assert_fp8_bound(out, q, k, v, **options):
    exact, _ = unfused(*(x.cpu().double() for x in (q, k, v)), **options)
    assert (out.cpu() - exact).norm() <= 0.03 * exact.norm()


@either_way
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 64), (torch.bfloat16, 40)])
def test_a_cache_keeps_the_16_bit_bound(dtype, dim):
    q, k, v = qkv(dim=dim, dtype=dtype)
    of_k, of_v = powers_of_two(2, 2), powers_of_two(1, 1).expand(2, 2)
    k, v = stored(k, of_k), stored(v, of_v)
    out, lse = flashcore.attention(q, k, v, k_descale=of_k, v_descale=of_v[0, 0], return_lse=True)
    assert_attention(out, q, real(k, of_k, dtype), real(v, of_v, dtype), lse)


@either_way
def test_fa3_takes_all_three_in_fp8():
    descales = {name: powers_of_two(2, 2) for name in ("q_descale", "k_descale", "v_descale")}
    tensors = list(map(stored, qkv(), descales.values()))
    out = fa3.flash_attn_func(*tensors, causal=True, **descales)
    in_fp16 = flashcore.attention(*tensors, causal=True, out_dtype=torch.float16, **descales)
    assert (out.dtype, in_fp16.dtype) == (torch.bfloat16, torch.float16)
    for each in out, in_fp16:
        assert_fp8_bound(each, *map(real, tensors, descales.values()), causal=True)


def test_fa3_appends_and_rotates_in_fp8():
    q, k, v = (x.to(E4M3) for x in qkv(batch=1, seq_q=3, seq_k=3))
    k_cache, v_cache = normal(2, 1, 20, 2, 64).to(E4M3)
    angles = normal(20, 16).float()
    cos, sin = angles.cos().to(E4M3), angles.sin().to(E4M3)
    out = fa3.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, rotary_cos=cos, rotary_sin=sin, cache_seqlens=9, causal=True
    )
    q, k = (rotated(x.bfloat16(), cos[9:12], sin[9:12], interleaved=True) for x in (q, k))
    assert_same_bytes(k_cache[:, 9:12], k.to(E4M3))
    assert_same_bytes(v_cache[:, 9:12], v)
    assert_attention(out, q, k_cache[:, :12].bfloat16(), v_cache[:, :12].bfloat16(), causal=True)


@either_way
def test_writes_quantise_and_saturate():
    q, k, v = qkv(batch=1, seq_q=5, seq_k=5)
    k[0, 0, 0, :2] = torch.tensor([torch.inf, -60000])
    of_k, of_v = torch.rand(2, 1, 2, device=DEVICE) / 100 + 0.001
    descales = {"k_descale": of_k[0], "v_descale": of_v[0]}
    written, appended = torch.zeros(2, 2, 1, 8, 2, 64, device=DEVICE, dtype=E4M3)
    flashcore.write_cache(k[0], v[0], *written, integers(range(2, 7)), **descales)
    flashcore.attention(q, *appended, append=(k, v), seqused_k=integers([2]), **descales)
    assert_same_bytes(written[:, :, 2:7], torch.stack([stored(k, of_k), stored(v, of_v)]))
    assert_same_bytes(appended, written)
    assert written[0, 0, 2, 0, :2].float().tolist() == [448, -448]


@needs_fp8_products
@either_way
def test_quantize_finds_a_scale_for_each_sequence_and_head():
    q, k, v = qkv(dtype=torch.bfloat16)
    sizes = torch.tensor([[2.0**-20, 1], [2.0**20, 2.0**9]], device=DEVICE)
    out = flashcore.attention(real(q, 1 / sizes), real(k, sizes), real(v, sizes), quantize=True)
    fitting = torch.full((2, 2), 2.0**-6, device=DEVICE)
    assert_fp8_bound(real(out, 1 / sizes), *(real(stored(x, fitting), fitting) for x in (q, k, v)))


@either_way
@pytest.mark.parametrize("name", ["q", "k", pytest.param("quantize", marks=needs_fp8_products)])
def test_a_gradient_is_refused_by_name(name):
    assert_only_the_backward_pass_is_refused(flashcore.attention, name)


@pytest.mark.parametrize("name", ["q", "k"])
def test_compiled_code_takes_inputs_that_need_a_gradient(name):
    compiled = torch.compile(flashcore.attention, backend="aot_eager", fullgraph=True)
    assert_only_the_backward_pass_is_refused(compiled, name)


def assert_only_the_backward_pass_is_refused(attention, name):
    q, k, v = qkv()
    q = q.to(E4M3) if name == "q" else q
    k, v = (k, v) if name == "quantize" else (k.to(E4M3), v.to(E4M3))
    out = attention(q.requires_grad_(), k, v, quantize=name == "quantize")
    with pytest.raises(NotImplementedError, match=f"^`?{name}\\b.*FP8.* no backward pass"):
        out.sum().backward()


def test_refusals_name_the_argument():
    q, k, v = qkv()
    q8, k8, v8 = (x.to(E4M3) for x in (q, k, v))
    one = torch.ones((), device=DEVICE)
    for name, tensors, options in [
        ("v", (q, k8, v), {}),
        ("k", (q8, k, v), {}),
        ("k_descale", (q, k, v), {"k_descale": one}),
        ("k_descale", (q, k8, v8), {"k_descale": one.expand(3)}),
        ("v_descale", (q, k8, v8), {"v_descale": one.half()}),
        ("out_dtype", (q, k8, v8), {"out_dtype": torch.bfloat16}),
        ("quantize", (q, k8, v8), {"quantize": True}),
        ("quantize", (q, k, v), {"quantize": True, "cache_batch_idx": integers([1, 0])}),
    ]:
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=f"^`?{name}\\b"):
            flashcore.attention(*tensors, **options)
    with pytest.raises(TypeError, match=r"^k is torch\.uint8; .* \.view\(torch\.float8_e4m3fn"):
        flashcore.attention(q, k8.view(torch.uint8), v8.view(torch.uint8))
    with pytest.raises(NotImplementedError, match=r"^key is torch\.float8_e4m3fn"):
        flashcore.scaled_dot_product_attention(q, k8, v8)


def test_a_step_compiles_to_one_graph():
    def step(q, k, v, caches, descale):
        descales = {"k_descale": descale, "v_descale": descale}
        flashcore.write_cache(k[0], v[0], *caches, integers(range(37)), **descales)
        return flashcore.attention(q.to(E4M3), *caches, **descales)

    tensors, descale = qkv(batch=1), powers_of_two(2)
    fresh = [[torch.zeros_like(x, dtype=E4M3) for x in tensors[1:]] for _ in range(2)]
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*tensors, fresh[0], descale), step(*tensors, fresh[1], descale))
