"""`patch_torch`."""

import copy
import threading
from contextlib import nullcontext, suppress

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import flashcore
from flashcore import _hooks
from oracle import DEVICE, assert_attention, assert_gradients, gradients, integers, normal, unfused

needs_registry = pytest.mark.skipif(
    not hasattr(torch.nn.attention, "activate_flash_attention_impl"), reason="needs PyTorch 2.10"
)


@pytest.fixture
def patch():
    with flashcore.patch_torch() as patch:
        yield patch


def inputs(dim=64, dtype=torch.float16):
    return list(normal(3, 1, 2, 19, dim, dtype=dtype))


def launches(function, *arguments, **keywords):
    with _hooks.recording_kernels() as kernels:
        function(*arguments, **keywords)
    return len(kernels)


def reasons(patch):
    return [fallback.reason for fallback in patch.fallbacks]


def assert_as_unpatched(module, run, calls=1):
    """Within three times the error that the module has in fp16 without the patch."""
    rounded = module.to(DEVICE).half()
    with torch.no_grad():
        exact = run(copy.deepcopy(rounded).float(), torch.float32)
        bound = 3 * (run(rounded, torch.float16) - exact).abs().max()
        with flashcore.patch_torch() as patch, _hooks.recording_kernels() as kernels:
            assert (run(rounded, torch.float16) - exact).abs().max() <= bound
    assert (patch.routed, len(kernels), reasons(patch)) == (calls, calls, [])


def test_it_holds_from_the_call_until_the_last_patch_ends():
    assert launches(sdpa, *inputs()) == 0
    first, second = flashcore.patch_torch(), flashcore.patch_torch()
    assert launches(sdpa, *inputs()) == 1
    first.remove()
    first.remove()
    with second:
        thread = threading.Thread(target=sdpa, args=inputs())
        thread.start()
        thread.join()
    assert launches(sdpa, *inputs()) == 0
    assert (first.routed, second.routed) == (1, 2)


@needs_registry
def test_the_registry_names_it_while_it_holds():
    with flashcore.patch_torch():
        assert torch.nn.attention.current_flash_attention_impl() == "FLASHCORE"
    assert torch.nn.attention.current_flash_attention_impl() is None
    torch.nn.attention.activate_flash_attention_impl("FLASHCORE")
    try:
        flashcore.patch_torch().remove()
        assert launches(sdpa, *inputs()) == 1
    finally:
        flashcore._torch._deactivate(None)


def test_both_passes_are_those_of_flashcore(patch):
    given, dout = inputs(), inputs()[0]
    options = {"attn_mask": normal(19, 19) > -1, "scale": 0.3}
    own = flashcore.scaled_dot_product_attention
    actual, expected = (
        gradients(lambda *x, f=f: f(*x, **options), given, dout) for f in (sdpa, own)
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    with torch.inference_mode():
        assert torch.equal(sdpa(*given, **options), own(*given, **options))
    with torch.autocast(DEVICE, torch.float16):
        assert torch.equal(sdpa(*[x.float() for x in given]), own(*given))
    dq = torch.func.grad(lambda q: (sdpa(q, *given[1:], **options) * dout).sum())(given[0])
    assert torch.equal(dq, expected[0])
    assert (patch.routed, reasons(patch)) == (4, [])


@pytest.mark.parametrize(
    ("reason", "make", "context"),
    [
        ("the inputs are torch.float32", lambda: inputs(dtype=torch.float32), nullcontext),
        ("a head dim is over", lambda: inputs(dim=640), nullcontext),
        ("an input is empty", lambda: [x[:0] for x in inputs()], nullcontext),
        ("switched off", inputs, lambda: sdpa_kernel(SDPBackend.MATH)),
    ],
)
def test_what_flashcore_lacks_goes_to_pytorch_and_is_noted(reason, make, context):
    given = make()
    with context():
        expected = sdpa(*given)
        with flashcore.patch_torch() as patch:
            actual = [sdpa(*given) for _ in range(2)]
    torch.testing.assert_close(actual, [expected] * 2, atol=0, rtol=0, equal_nan=True)
    ((fallback, count),) = patch.fallbacks.items()
    assert reason in fallback.reason
    assert (fallback.caller.rpartition(":")[0], count) == (__file__, 2)


def test_dropping_every_weight_is_left_to_pytorch(patch):
    # PyTorch gives zeros on a CPU, but some of its GPU kernels refuse the call.
    with suppress(RuntimeError):
        assert not sdpa(*inputs(), dropout_p=1.0).any()
    ((fallback, count),) = patch.fallbacks.items()
    assert "dropout_p" in fallback.reason
    assert (fallback.caller.rpartition(":")[0], count) == (__file__, 1)


def test_a_wrong_call_raises_the_error_of_pytorch(patch):
    q, k, v = inputs()
    with pytest.raises(RuntimeError):
        sdpa(q, k[..., :32], v)
    assert len(patch.fallbacks) == 1


def test_a_mask_that_is_learned_gets_its_gradient(patch):
    given, dout = [*inputs(), normal(1, 2, 19, 19)], inputs()[0]
    actual = gradients(sdpa, given, dout)
    patch.remove()
    assert patch.routed == 1
    assert_gradients(actual, sdpa, given, dout)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_follows_the_patch(mode):
    compiled = torch.compile(
        lambda *x: sdpa(*x, is_causal=True), fullgraph=True, backend="aot_eager"
    )
    with mode():
        given = [x.requires_grad_() for x in inputs()]
        assert launches(compiled, *given) == 0
        with flashcore.patch_torch() as patch:
            assert launches(compiled, *given) == 1
            assert launches(compiled, *[x.float() for x in given]) == 0
            out = compiled(*given)
        assert launches(compiled, *given) == 0
    assert set(reasons(patch)) == {"the inputs are torch.float32"}
    assert_attention(*[x.transpose(1, 2) for x in (out, *given)], causal=True)


def test_the_cache_on_disk_keeps_patched_and_unpatched_code_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # Inductor generates no kernel for this function, and so needs no C++ compiler.
    compiled = torch.compile(lambda *x: sdpa(*x), fullgraph=True, options={"cpp.vec_isa_ok": False})
    assert launches(compiled, *inputs()) == 0
    with flashcore.patch_torch():
        assert launches(compiled, *inputs()) == 1
    assert launches(compiled, *inputs()) == 0


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("masks", [[], ["key_padding_mask"], ["key_padding_mask", "attn_mask"]])
def test_multihead_attention(training, masks):
    x = normal(2, 11, 64)
    padding = torch.arange(11, device=DEVICE) >= integers([[11], [6]])
    future = torch.ones(11, 11, dtype=torch.bool, device=DEVICE).triu(1)
    given = dict(zip(masks, (padding, future), strict=False))

    def run(module, dtype):
        return module(*[x.to(dtype)] * 3, need_weights=False, **given)[0]

    module = torch.nn.MultiheadAttention(64, 2, batch_first=True).train(training)
    torch.nn.init.normal_(module.in_proj_bias)
    assert_as_unpatched(module, run)


def test_attention_weights_come_from_pytorch(patch):
    module = torch.nn.MultiheadAttention(64, 2, batch_first=True).to(DEVICE).half().eval()
    with torch.no_grad():
        assert module(*[normal(2, 11, 64)] * 3)[1].shape == (2, 11, 11)
    assert reasons(patch) == ["need_weights is True"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("nested", [False, True])
def test_an_encoder_in_inference(nested):
    x, padding = normal(2, 11, 64), torch.arange(11, device=DEVICE) >= integers([[9], [6]])
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested).eval()
    assert_as_unpatched(encoder, lambda model, dtype: model(x.to(dtype), None, padding), calls=2)


@needs_registry
def test_varlen_attention(patch):
    given, dout, starts = list(normal(3, 19, 2, 64)), normal(19, 2, 64), integers([0, 7, 19])
    varlen_attn = pytest.importorskip("torch.nn.attention.varlen").varlen_attn

    def each_alone(*packed):
        parts = zip(*[x[None].split([7, 12], 1) for x in packed], strict=True)
        return torch.cat([unfused(*part)[0] for part in parts], 1)[0]

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        actual = gradients(lambda *x: varlen_attn(*x, starts, starts, 12, 12), given, dout)
    assert_gradients(actual, each_alone, given, dout)
    assert (patch.routed, reasons(patch)) == (2, [])


def test_timm():
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 2}
    model, image = timm.create_model("vit_tiny_patch16_224", **sizes).eval(), normal(2, 3, 32, 32)
    assert_as_unpatched(model, lambda model, dtype: model(image.to(dtype)), calls=2)


def test_diffusers():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )
    given = (
        normal(1, 16, 4),
        normal(1, 5, 32),
        normal(1, 32),
        normal(1),
        normal(16, 3),
        normal(5, 3),
    )

    def run(model, dtype):
        return model(*[x.to(dtype) for x in given])[0]

    assert_as_unpatched(model, run, calls=2)
    with flashcore.patch_torch():
        expected = run(model, torch.float16)
    # This back end needs no patch, but the distribution flashcore-flash-attn.
    with diffusers.attention_backend("flash"), _hooks.recording_kernels() as kernels:
        assert torch.equal(run(model, torch.float16), expected)
    assert len(kernels) == 2
