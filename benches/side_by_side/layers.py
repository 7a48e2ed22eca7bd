"""Times the attention of transformers' layers beside direct calls, and writes layers.json.

One case is both passes over packed documents, and the other is decoding on a static cache. The exit
status is 1 if a result differs from the direct call's.
"""

import argparse
import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import create_causal_mask

import flashcore

from . import report
from .contenders import Call, Results
from .models import start
from .report import Record
from .scripts import Stopwatch, agrees
from .timing import GraphMeter, race
from .worker import describe_machine

NAME = "rust_attention"
ROUNDS = 9
SIZES = {
    "heads": 32,
    "kv_heads": 8,
    "dim": 128,
    "layers": 8,
    "documents": 16,
    "document_tokens": 1024,
    "slots": 16384,
    "used_slots": 1024,
}


class Layers:
    """What a model does around attention: one mask for the pass, and one call in each layer."""

    def __init__(self, device: torch.device) -> None:
        self.config = transformers.LlamaConfig(num_hidden_layers=1, attn_implementation=NAME)
        self.attend = transformers.AttentionInterface()[NAME]
        self.device = device
        self.layers = [torch.nn.Module() for _ in range(SIZES["layers"])]

    def mask(self, tokens: int, cache: Any, positions: Tensor | None = None) -> Any:
        embeddings = torch.empty(1, tokens, 0, dtype=torch.bfloat16, device=self.device)
        return create_causal_mask(self.config, embeddings, None, cache, position_ids=positions)

    def forward(self, qkv: list[Tensor], use_cache: bool, **given: Any) -> list[Tensor]:
        cache = transformers.DynamicCache(config=self.config) if use_cache else None
        mask = self.mask(qkv[0].shape[1], cache, given.get("position_ids"))
        heads_first = [tensor.transpose(1, 2) for tensor in qkv]
        return [self.attend(layer, *heads_first, mask, **given)[0] for layer in self.layers]


def packed_calls(device: torch.device) -> dict[str, Call]:
    """Each does both passes of all the layers. The first is the direct call."""
    longest, total = SIZES["document_tokens"], SIZES["documents"] * SIZES["document_tokens"]
    qkv = [_normal(device, 1, total, heads).requires_grad_() for heads in _heads()]
    dout = torch.randn_like(qkv[0])
    starts = torch.arange(0, total + 1, longest, dtype=torch.int32, device=device)
    positions = {"position_ids": (torch.arange(total, device=device) % longest)[None]}
    lengths: Record = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    lengths |= {"max_length_q": longest, "max_length_k": longest}

    def direct() -> list[Tensor]:
        q, k, v = (tensor.squeeze(0) for tensor in qkv)
        call = partial(flashcore.flash_attn_varlen_func, q, k, v, starts, starts, longest, longest)
        return [call(causal=True).unsqueeze(0) for _ in range(SIZES["layers"])]

    def both_passes(forward: Callable[[], list[Tensor]]) -> Results:
        outs = forward()
        gradients = [torch.autograd.grad(out, qkv, dout, retain_graph=True) for out in outs]
        return outs[-1].detach(), *gradients[-1]

    ours = partial(Layers(device).forward, qkv)
    forwards: dict[str, Callable[[], list[Tensor]]] = {
        "flash_attn_varlen_func": direct,
        "cu_seq_lens and position_ids": partial(ours, use_cache=False, **lengths, **positions),
        "position_ids": partial(ours, use_cache=False, **positions),
        "position_ids, use_cache": partial(ours, use_cache=True, **positions),
    }
    return {name: partial(both_passes, forward) for name, forward in forwards.items()}


def decode_calls(device: torch.device) -> dict[str, Call]:
    """Each is one layer's step, under a mask that is already made. The first is the direct call."""
    q = _normal(device, 1, 1, SIZES["heads"])
    model = Layers(device)
    cache = transformers.StaticCache(model.config, SIZES["slots"])

    def append(tokens: int) -> Any:
        rows = (_normal(device, 1, tokens, SIZES["kv_heads"]).transpose(1, 2) for _ in "kv")
        return cache.update(*rows, 0)

    append(SIZES["used_slots"] - 1)
    given, own = model.mask(1, cache), model.mask(1, cache).clone()
    k, v = append(1)
    used = torch.tensor([SIZES["used_slots"]], dtype=torch.int32, device=device)

    def direct() -> Results:
        caches = k.transpose(1, 2), v.transpose(1, 2)
        return (flashcore.flash_attn_with_kvcache(q, *caches, cache_seqlens=used),)

    def step(mask: Tensor) -> Results:
        return (model.attend(model.layers[0], q.transpose(1, 2), k, v, mask)[0],)

    return {
        "flash_attn_with_kvcache": direct,
        "transformers' mask": partial(step, given),
        "a bool mask of the caller's": partial(step, own),
    }


def measure(device: torch.device) -> list[Record]:
    packed, decode = packed_calls(device), decode_calls(device)
    watches = {
        name: Stopwatch(lambda: None, partial(_ignoring, call), SIZES["layers"])
        for name, call in packed.items()
    }
    graphs = {name: GraphMeter([call], contextlib.nullcontext) for name, call in decode.items()}
    cases = [
        ("packed", packed, {name: ms * 1e3 for name, ms in race(watches, ROUNDS).items()}),
        ("static cache", decode, race(graphs, ROUNDS)),
    ]
    rows = []
    for case, calls, times in cases:
        expected = next(iter(calls.values()))()
        for name, call in calls.items():
            passed = agrees(call(), expected)
            rows.append({"case": case, "by": name, "us_per_layer": times[name], "passed": passed})
    return rows


def _ignoring(call: Call, _: object) -> Results:
    return call()


def _heads() -> tuple[int, int, int]:
    return SIZES["heads"], SIZES["kv_heads"], SIZES["kv_heads"]


def _normal(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(*shape, SIZES["dim"], dtype=torch.bfloat16, device=device)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m side_by_side.layers", description=__doc__)
    options = start(parser)
    rows = measure(torch.device("cuda", 0))
    print(*rows, sep="\n")
    machine = describe_machine() | {"transformers": transformers.__version__}
    results = {"format": "flashcore-layers", "version": 1, "machine": machine, "sizes": SIZES}
    report.save(results | {"rows": rows}, options.out / "layers.json")
    return int(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
