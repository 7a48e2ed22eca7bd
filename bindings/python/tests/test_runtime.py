"""Streams, graphs, threads and the compiler."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import flashcore
from flashcore import _hooks, flash_attn_func, flash_attn_with_kvcache
from oracle import assert_attention, integers, needs_gpu, normal, qkv


def test_threads():
    problems = [qkv(batch=1, seq_k=20 + index) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda problem: flash_attn_func(*problem), problems))
    for out, problem in zip(outs, problems, strict=True):
        assert_attention(out, *problem)


@needs_gpu
def test_it_waits_for_the_current_stream():
    q, k, v = qkv()
    expected, late_q = flash_attn_func(q, k, v), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert torch.equal(flash_attn_func(late_q.copy_(q), k, v), expected)


@needs_gpu
def test_it_waits_for_a_green_context():
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    if not green_contexts.SUPPORTED:
        pytest.skip("this PyTorch has no green contexts")
    q, k, v = qkv()
    context = green_contexts.GreenContext.create(16, torch.cuda.current_device())
    context.set_context()
    try:
        # Loading a kernel waits for the GPU, so only the second call could run ahead.
        for _ in range(2):
            late_q = torch.zeros_like(q)
            torch.cuda.synchronize()
            torch.cuda._sleep(50_000_000)
            out = flash_attn_func(late_q.copy_(q), k, v)
            torch.cuda.synchronize()
    finally:
        context.pop_context()
    assert_attention(out, q, k, v)


@needs_gpu
def test_a_captured_decode_step_follows_its_inputs():
    q, k, v = qkv(seq_q=1, seq_k=1, dim=128)
    _, k_cache, v_cache = qkv(seq_k=4096, dim=128)
    used = integers([10, 3000])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=used)
    for _ in range(3):
        used += 300
        for tensor in (q, k, v):
            tensor.normal_()
        caches = (k_cache.clone(), v_cache.clone())
        graph.replay()
        assert torch.equal(out, flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=used))
        assert torch.equal(k_cache, caches[0])


def every_function(q, k, v, starts, mask):
    dense, lse, _ = flash_attn_func(
        q, k, v, causal=True, window_size=(9, 0), return_attn_probs=True
    )
    merged, _ = flashcore.merge_attention_states([dense, -2 * dense], [lse, lse + 1])
    packed = flashcore.flash_attn_varlen_func(q[0], k[0], v[0], starts, starts, 12, 12)
    transposed = (t.transpose(1, 2) for t in (q, k, v))
    masked = flashcore.scaled_dot_product_attention(*transposed, mask, enable_gqa=True)
    decoded = flash_attn_with_kvcache(q[:, :1], k, v, -k[:, :1], -v[:, :1], cache_seqlens=4)
    return merged, packed, masked, decoded, k, v


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_to_one_graph(dynamic):
    torch.compiler.reset()
    q, k, v = qkv(batch=1, seq_k=19)
    rest = (integers([0, 7, 19]), normal(19, 19) > 0)
    compiled = torch.compile(every_function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    actual = compiled(q, k.clone(), v.clone(), *rest)
    torch.testing.assert_close(actual, every_function(q, k, v, *rest), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inductor_compiles_it():
    q, k, v = (t.transpose(1, 2) for t in qkv(batch=1, kv_heads=4))
    compiled = torch.compile(flashcore.scaled_dot_product_attention, fullgraph=True)
    expected = flashcore.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert torch.equal(compiled(q, k, v, is_causal=True), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_a_tracer_sees_the_call(tracer):
    def call(q, k, v):
        return flash_attn_func(q, k, v)

    example = qkv(batch=1)
    traced = make_fx(call)(*example) if tracer == "make_fx" else torch.jit.trace(call, example)
    q, k, v = qkv(batch=1)
    assert_attention(traced(q, k, v), q, k, v)


@pytest.mark.parametrize("operator", ["attention", "append_and_attend", "merge"])
def test_opcheck(operator):
    q, k, v = qkv(batch=1, seq_q=2, seq_k=9)
    arguments = {
        "attention": (q, k, v),
        "append_and_attend": (q, k, v, *normal(2, 1, 2, 2, 64), None, None, True),
        "merge": ([q.clone().requires_grad_(), -q], [normal(1, 4, 2).float() for _ in range(2)]),
    }
    options = {"causal": True, "window": (5, -1), "seqused_k": integers([4])}
    results = torch.library.opcheck(
        getattr(torch.ops.flashcore, operator),
        arguments[operator],
        {} if operator == "merge" else options,
    )
    assert set(results.values()) == {"SUCCESS"}


def test_a_forced_kernel_is_used_or_refused():
    q, k, v = qkv(batch=1, dim=256)
    with _hooks.recording_kernels() as used:
        expected = flash_attn_func(q, k, v)
    with _hooks.forcing(kernel=used[0]), _hooks.recording_kernels() as forced:
        assert torch.equal(flash_attn_func(q, k, v), expected)
        with pytest.raises(NotImplementedError, match=used[0]):
            flash_attn_func(*qkv(dtype=torch.bfloat16))
    assert forced == used
    assert used[0] in _hooks.kernel_names()


def test_a_subclass_is_read_like_a_plain_tensor():
    q, k, v = (t[1:, 1:] for t in qkv(batch=2, seq_q=6, seq_k=20))
    parameters = (torch.nn.Parameter(t, requires_grad=False) for t in (q, k, v))
    assert torch.equal(flash_attn_func(*parameters), flash_attn_func(q, k, v))


@pytest.mark.parametrize(
    "view",
    [
        lambda q: q,
        lambda q: q.permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3),
        lambda q: q[:, ::2],
        lambda q: q[:, :, :1].expand_as(q),
        lambda q: q[:, :0],
    ],
)
def test_the_output_is_laid_out_as_empty_like_does(view):
    q, k, v = qkv(batch=2, seq_q=6, seq_k=20)
    q = view(q)
    out = flashcore.attention(q, k, v)
    assert out.stride() == torch.empty_like(q).stride()
    assert_attention(out, q, k, v)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_calls_the_operator(strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return flash_attn_func(q, k, v, causal=True)

    program = torch.export.export(Model(), tuple(qkv()), strict=strict)
    others = qkv()
    assert torch.equal(program.module()(*others), Model()(*others))
