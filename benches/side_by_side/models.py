"""Runs transformers' models with FlashCore and with `sdpa`, and writes models.json.

Layers of Llama-3-8B's size, with random weights, give wall-clock times for a prompt and for each
decoded token. A pretrained encoder, if one is named, gives embeddings to compare. The exit status
is 1 if FlashCore is further from float32 than twice what `sdpa` is.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import flashcore

from . import report
from .report import Record
from .scripts import Stopwatch, read_options
from .timing import race
from .worker import describe_machine

ROUNDS = 5
IMPLEMENTATIONS = ("rust_attention", "sdpa")
LLAMA_3_8B_LAYERS = {
    "num_hidden_layers": 4,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 1024,
    "max_position_embeddings": 32768,
}
# (batch, prompt tokens, whether sequences are padded on the left)
PROMPTS = [(1, 2048, False), (1, 16384, False), (8, 2048, True)]
DECODED_TOKENS = 8
CHECKED_TOKENS = 512
SENTENCES = [
    "The ferry leaves at dawn.",
    "Attention weighs every value by how well its key matches the query.",
    "Rain.",
    "She planted three rows of beans, and the rabbits ate two of them before June.",
]


def time_prompt(model: Any, batch: int, length: int, padded: bool) -> list[Record]:
    tokens, kept = _prompt(model, batch, length + DECODED_TOKENS, padded)

    def prefill(_: object) -> Any:
        return model(tokens[:, :length], kept[:, :length], use_cache=True).past_key_values

    def filled_cache(implementation: str) -> Any:
        return prefill(model.set_attn_implementation(implementation))

    def decode(cache: Any) -> None:
        for end in range(length + 1, length + DECODED_TOKENS + 1):
            model(tokens[:, end - 1 : end], kept[:, :end], past_key_values=cache)

    phases = {
        "prefill": (model.set_attn_implementation, prefill, 1),
        "decode": (filled_cache, decode, DECODED_TOKENS),
    }
    rows = []
    for phase, (prepare, run, steps) in phases.items():
        ms = race(
            {name: Stopwatch(partial(prepare, name), run, steps) for name in IMPLEMENTATIONS},
            ROUNDS,
        )
        label = f"{phase}, {batch}×{length}{', padded' if padded else ''}"
        rows.append({"label": label, "ms": ms, "speedup": ms["sdpa"] / ms["rust_attention"]})
    return rows


def compare(label: str, model: Any, tokens: torch.Tensor, kept: torch.Tensor) -> Record:
    """Each implementation's RMS error in the last hidden states, against eager float32."""

    def hidden_states(model: Any, implementation: str) -> torch.Tensor:
        model.set_attn_implementation(implementation)
        states: torch.Tensor = model(tokens, kept).last_hidden_state
        return states[kept.bool()].float()

    exact = hidden_states(copy.deepcopy(model).float(), "eager")
    errors = {
        name: (hidden_states(model, name) - exact).square().mean().sqrt().item()
        for name in IMPLEMENTATIONS
    }
    if not all(map(math.isfinite, errors.values())):
        return {"label": label, "passed": False, "reason": f"an error is not finite: {errors}"}
    passed = errors["rust_attention"] <= 2 * errors["sdpa"]
    return {"label": label, "rms_error": errors, "passed": passed}


def measure_llama(device: torch.device) -> list[Record]:
    with device:
        config = transformers.LlamaConfig(**LLAMA_3_8B_LAYERS)
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    rows = [
        compare(label, model, *_prompt(model, 2, CHECKED_TOKENS, padded))
        for label, padded in [("hidden states", False), ("hidden states, padded", True)]
    ]
    return rows + [row for prompt in PROMPTS for row in time_prompt(model, *prompt)]


def compare_pretrained(name: str, device: torch.device) -> Record:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float16).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
    return compare(f"embeddings of {Path(name).name}", model, batch.input_ids, batch.attention_mask)


def _prompt(model: Any, batch: int, length: int, padded: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Random tokens, and their mask. Padding grows from none to almost half of the length."""
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    padding = torch.arange(batch)[:, None] * (length // (2 * batch) if padded else 0)
    return tokens.to(model.device), (torch.arange(length) >= padding).to(model.device, torch.long)


def start(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Reads the command line, and readies transformers."""
    options = read_options(parser)
    flashcore.register_transformers()
    return options


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m side_by_side.models", description=__doc__)
    parser.add_argument(
        "--pretrained", metavar="MODEL", help="an encoder's folder, or its hub name"
    )
    options = start(parser)
    device, rows = torch.device("cuda", 0), list[Record]()
    machine = describe_machine() | {"transformers": transformers.__version__}
    results = {"format": "flashcore-models", "version": 1, "machine": machine, "rows": rows}

    parts: list[Callable[[], list[Record]]] = [lambda: measure_llama(device)]
    if options.pretrained:
        parts.append(lambda: [compare_pretrained(options.pretrained, device)])
    for part in parts:
        with torch.no_grad():
            new_rows = part()
        print(*new_rows, sep="\n", flush=True)
        rows += new_rows
        report.save(results | {"llama": LLAMA_3_8B_LAYERS}, options.out / "models.json")
    return int(not all(row.get("passed", True) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
