"""Times PyTorch's attention on the shapes in argv[1], by the method used for the candidates."""

import json
import statistics
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

SAMPLES = 100
REPLAY_US = 1000
DECODE_QUERIES = 16
BACKENDS = {
    "sdpa": None,
    "sdpa_cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa_flash": SDPBackend.FLASH_ATTENTION,
    "sdpa_efficient": SDPBackend.EFFICIENT_ATTENTION,
}

Call = Callable[[], object]


def calls_on(shape: dict[str, Any]) -> list[Call]:
    """One call; for decode, one on each of enough caches that none stays in L2."""
    dtype = torch.float16 if shape["dtype"] == "f16" else torch.bfloat16

    def tensor(*names: str) -> torch.Tensor:
        sizes = [shape[name] for name in ("batch", *names)]
        return torch.randn(sizes, dtype=dtype, device="cuda").transpose(1, 2)

    options: dict[str, Any] = {"enable_gqa": shape["heads"] != shape["kv_heads"]}
    if shape["causal"] and shape["seq_q"] == shape["seq_k"]:
        options["is_causal"] = True
    elif shape["causal"] and shape["seq_q"] > 1:
        from torch.nn.attention.bias import causal_lower_right  # It takes seconds to import.

        options["attn_mask"] = causal_lower_right(shape["seq_q"], shape["seq_k"])
    q = tensor("seq_q", "heads", "dim")
    calls: list[Call] = []
    cold_bytes = 4 * torch.cuda.get_device_properties(0).L2_cache_size
    while not calls or (shape["seq_q"] <= DECODE_QUERIES and cold_bytes > 0 and len(calls) < 200):
        k, v = tensor("seq_k", "kv_heads", "dim"), tensor("seq_k", "kv_heads", "dim_v")
        calls.append(partial(scaled_dot_product_attention, q, k, v, **options))
        cold_bytes -= k.nbytes + v.nbytes
    return calls


def device_us(call: Call) -> float:
    """The time of a call that follows an untimed one."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def median_us(calls: list[Call]) -> float:
    fitting = max(2, min(200, int(REPLAY_US / device_us(calls[0]))))
    captured = calls * -(-fitting // len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in captured:
            call()
    return statistics.median(device_us(graph.replay) for _ in range(SAMPLES)) / len(captured)


def times_on(shape: dict[str, Any]) -> dict[str, float]:
    calls, times = calls_on(shape), {}
    for name, backend in BACKENDS.items():
        # A back end that cannot run the shape is left out.
        with suppress(RuntimeError), nullcontext() if backend is None else sdpa_kernel(backend):
            times[name] = median_us(calls)
    return times


if not torch.cuda.is_available():
    sys.exit(f"PyTorch {torch.__version__} has no GPU")
times = [times_on(shape) for shape in json.loads(sys.argv[1])]
print(json.dumps({"version": torch.__version__, "times": times}))
