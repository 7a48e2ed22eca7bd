"""A causal language model's perplexity with bf16 attention, an FP8 cache and full FP8.

The rest of the model is in float32, so that only attention differs. Without a GPU, the simulator
runs the kernels. It writes perplexity.json.
"""

import argparse
import hashlib
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import flashcore
from flashcore import _hooks

from . import report
from .report import Record

E4M3 = torch.float8_e4m3fn


def on_fp8_cache(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Appends one sequence to an empty cache, whose scales fit each KV head."""
    caches = [torch.empty_like(rows, dtype=E4M3) for rows in (k, v)]
    for name, rows in ("k_descale", k), ("v_descale", v):
        options[name] = rows.abs().amax((1, 3)).float() / torch.finfo(E4M3).max
    used = q.new_zeros(1, dtype=torch.int32)
    out: Tensor = flashcore.attention(q, *caches, append=(k, v), seqused_k=used, **options)
    return out


WAYS: dict[str, Callable[..., Tensor]] = {
    "bf16": flashcore.attention,
    "fp8 cache": on_fp8_cache,
    "full fp8": partial(flashcore.attention, quantize=True),
}


def _as_layer(
    way: Callable[..., Tensor], _module: Any, *tensors: Tensor, scaling: float, **_others: Any
) -> tuple[Tensor, None]:
    q, k, v = (x.transpose(1, 2).bfloat16().contiguous() for x in tensors[:3])
    return way(q, k, v, causal=True, scale=scaling).float(), None


@torch.inference_mode()
def compare(model: Any, tokens: Tensor) -> list[Record]:
    """For each way: the perplexity of (1, seq) `tokens`, and how far its predictions have moved."""

    def log_probabilities(implementation: str) -> Tensor:
        model.set_attn_implementation(implementation)
        logits: Tensor = model(tokens, use_cache=False).logits[0, :-1]
        return logits.log_softmax(-1)

    def row(name: str, own: Tensor, kernels: list[str]) -> Record:
        return {
            "attention": name,
            "perplexity": torch.nn.functional.nll_loss(own, tokens[0, 1:]).exp().item(),
            "kl_from_float32": (exact.exp() * (exact - own)).sum(-1).mean().item(),
            "same_top_token": (own.argmax(-1) == exact.argmax(-1)).double().mean().item(),
            "kernels": sorted(set(kernels)),
        }

    exact = log_probabilities("sdpa")
    rows = [row("float32", exact, [])]
    for name, way in WAYS.items():
        transformers.AttentionInterface.register("measured", partial(_as_layer, way))
        with _hooks.recording_kernels() as kernels:
            rows.append(row(name, log_probabilities("measured"), kernels))
    return rows


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m side_by_side.perplexity", description=__doc__)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder; with plain causal attention")
    add("text", type=Path, help="a UTF-8 file")
    add("--tokens", type=int, default=1024, metavar="N", help="the text's first (default: 1024)")
    add("--out", type=Path, default=Path("evidence"), metavar="DIR", help="default: evidence")
    options = parser.parse_args(arguments)

    has_gpu = torch.cuda.is_available()
    text = options.text.read_text(encoding="utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor([tokenizer.encode(text)[: options.tokens]])
    if tokens.numel() < 2:
        parser.error("a perplexity needs at least two tokens")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    with nullcontext() if has_gpu else _hooks.simulating():
        rows = compare(model.cuda(), tokens.cuda()) if has_gpu else compare(model, tokens)

    print(*rows, sep="\n")
    results = {
        "model": options.model,
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "tokens": tokens.numel(),
        "device": torch.cuda.get_device_name(0) if has_gpu else "simulator",
        "results": rows,
    }
    options.out.mkdir(parents=True, exist_ok=True)
    report.save(results, options.out / "perplexity.json")
    return 0


if __name__ == "__main__":
    sys.exit(main())
