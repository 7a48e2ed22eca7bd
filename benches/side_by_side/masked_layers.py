"""Times a transformers layer under masks that only a tensor can say, and writes masked_layers.json.

Each time is of both passes, in a CUDA graph, under a mask that is already made. The exit status is
1 if a result differs from that of "sdpa".
"""

import argparse
import contextlib
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import create_causal_mask

from flashcore import _hooks

from . import report
from .contenders import Call, Results
from .layers import NAME
from .models import start
from .report import Record
from .scripts import agrees
from .timing import GraphMeter, Selecting, capture_stream, race
from .worker import describe_machine

ROUNDS = 5
IMAGE_TOKENS = 256
TOO_SHORT_TO_SUMMARISE = 300


class Case(NamedTuple):
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    dim: int
    mask_arguments: Callable[[Tensor], dict[str, Any]]
    """Those of `create_causal_mask`, from each token's (batch, tokens) position."""


def _images(position: Tensor) -> dict[str, Any]:
    """As Gemma 3 has them: the tokens of an image all see each other. A quarter are in images."""
    span = (position + 100) // IMAGE_TOKENS
    return {"attention_mask": None, "block_sequence_ids": span.where(span % 4 == 1, -1)}


def _padded_prompts(position: Tensor) -> dict[str, Any]:
    """A prompt that is padded to half the length, and then its completion, padded likewise."""
    batch, half = len(position), position.shape[1] // 2
    lengths = torch.linspace(0.3 * half, half, batch, device=position.device)[:, None]
    return {"attention_mask": position % half < lengths}


CASES = {
    "image spans": Case(2, 8192, 8, 4, 256, _images),
    "padding inside a row": Case(4, 4096, 32, 8, 128, _padded_prompts),
}


def layer_calls(case: Case, device: torch.device) -> dict[str, Call]:
    shapes = [(case.batch, case.tokens, heads, case.dim) for heads in (case.heads, case.kv_heads)]
    q, k, dout, v = (torch.randn(s, dtype=torch.bfloat16, device=device) for s in 2 * shapes)
    layer = SimpleNamespace(num_key_value_groups=case.heads // case.kv_heads)
    arguments = case.mask_arguments(torch.arange(case.tokens, device=device).expand(case.batch, -1))

    def both_passes(attend: Callable[..., Any], mask: Tensor) -> Results:
        leaves = [tensor.transpose(1, 2).requires_grad_() for tensor in (q, k, v)]
        out = attend(layer, *leaves, mask)[0]
        return out.detach(), *torch.autograd.grad(out, leaves, dout)

    def call(name: str) -> Call:
        config = transformers.LlamaConfig(attn_implementation=name)
        mask = create_causal_mask(config, q[:, :, 0], past_key_values=None, **arguments)
        return partial(both_passes, transformers.AttentionInterface()[name], mask)

    return {name: call(name) for name in ("sdpa", NAME)}


def _without_skipping(case: Case, device: torch.device) -> Selecting:
    """Forces the kernels that read every score of a mask, as those of a small call do."""
    small = layer_calls(case._replace(tokens=TOO_SHORT_TO_SUMMARISE), device)[NAME]
    with _hooks.recording_kernels() as kernels:
        small()
    return partial(_hooks.forcing, kernel=kernels[0], backward_kernel=kernels[-1])


def measure(name: str, case: Case, device: torch.device) -> list[Record]:
    calls = layer_calls(case, device)
    ways = {by: (call, contextlib.nullcontext) for by, call in calls.items()}
    forced = {f"{NAME}, reading every score": (calls[NAME], _without_skipping(case, device))}
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        meters = {by: GraphMeter([call], within) for by, (call, within) in (ways | forced).items()}
        times, expected = race(meters, ROUNDS), meters["sdpa"].out
        passed = {by: agrees(meter.out, expected) for by, meter in meters.items()}
    common = {"case": name, "sizes": dict(zip(case._fields, case[:-1], strict=False))}
    return [common | {"by": by, "us": times[by], "passed": passed[by]} for by in meters]


def main() -> int:
    parser = argparse.ArgumentParser("python -m side_by_side.masked_layers", description=__doc__)
    options = start(parser)
    rows = [row for case in CASES.items() for row in measure(*case, torch.device("cuda", 0))]
    print(*rows, sep="\n")
    machine = describe_machine() | {"transformers": transformers.__version__}
    results = {"format": "flashcore-masked-layers", "version": 1, "machine": machine}
    report.save(results | {"rows": rows}, options.out / "masked_layers.json")
    return int(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
