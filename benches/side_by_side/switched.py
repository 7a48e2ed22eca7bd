"""Times programs that switch to FlashCore with no edit, and writes switched.json.

transformers' `flash_attention_2` runs on flashcore-flash-attn, which must be importable: continuous
batching on layers of Llama-3-8B's size, and Qwen2.5-VL's vision tower. PyTorch's own attention runs
under `patch_torch`. All weights are random, and all times are wall-clock.
"""

import argparse
import copy
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashcore
from flashcore import _hooks

from . import report
from .models import LLAMA_3_8B_LAYERS, start
from .report import Record
from .scripts import Stopwatch
from .timing import race
from .worker import describe_machine

ROUNDS = 3
OURS = "flash_attention_2"
REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 32, (200, 2000), 64
QWEN_2_5_VL_7B_TOWER = {"depth": 32, "hidden_size": 1280, "num_heads": 16}
# (frames, rows, columns) of patches: an image of 1,120 pixels a side
IMAGE = (1, 80, 80)
# (batch, tokens, width, heads)
ENCODER_LAYERS = [(64, 197, 768, 12), (4, 4096, 2048, 16)]
STEPS = 10


class Patched:
    """A stopwatch whose samples are taken under `patch_torch`."""

    def __init__(self, watch: Stopwatch) -> None:
        self._watch = watch
        self.sample()

    def sample(self) -> float:
        with flashcore.patch_torch() as patch:
            # The first calls after patching are slower, and a program makes those only once.
            self._watch.sample()
            ms = self._watch.sample()
        if patch.fallbacks or not patch.routed:
            raise RuntimeError(f"calls went to PyTorch: {patch.fallbacks}")
        return ms


def _stopwatch(run: Callable[[], object], steps: int = 1) -> Stopwatch:
    return Stopwatch(lambda: None, lambda _: [run() for _ in range(steps)], steps)


def _row(label: str, runs: Mapping[str, Callable[[], object]]) -> Record:
    with _hooks.recording_kernels() as kernels:
        theirs = _stopwatch(runs["sdpa"])
    if kernels:
        raise RuntimeError("transformers has switched from sdpa to FlashCore by itself")
    ms = race({OURS: _stopwatch(runs[OURS]), "sdpa": theirs}, ROUNDS)
    return {"label": label, "ms": ms, "speedup": ms["sdpa"] / ms[OURS]}


def continuous_batching() -> list[Record]:
    """By default `sdpa` has cuDNN plan for each step's new shape, so it races without cuDNN."""
    config = transformers.LlamaConfig(**LLAMA_3_8B_LAYERS)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    lengths = torch.randint(*PROMPT_TOKENS, (REQUESTS,)).tolist()
    prompts = [torch.randint(config.vocab_size, (length,)).tolist() for length in lengths]
    greedy = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    # Shared blocks would let later rounds skip the prompts.
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=512, max_batch_tokens=2048, allow_block_sharing=False
    )
    batching.auto_switch_to_flash = False

    def generate(model: Any) -> None:
        results = model.generate_batch(prompts, greedy, batching, persistent_manager=True)
        if sum(len(each.generated_tokens) for each in results.values()) != REQUESTS * NEW_TOKENS:
            raise RuntimeError(f"{model.config._attn_implementation} did not serve every request")

    runs = {name: partial(generate, _on(f"paged|{name}", model)) for name in (OURS, "sdpa")}
    label = f"generate_batch, {REQUESTS} requests, {sum(lengths)} prompt tokens"
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        row = _row(f"{label}, sdpa without cuDNN", runs)
    rates = {name: REQUESTS * NEW_TOKENS * 1e3 / ms for name, ms in row["ms"].items()}
    return [row | {"new_tokens": REQUESTS * NEW_TOKENS, "new_tokens_per_second": rates}]


def vision_tower() -> list[Record]:
    qwen = import_module("transformers.models.qwen2_5_vl.modeling_qwen2_5_vl")
    config = transformers.Qwen2_5_VLVisionConfig(**QWEN_2_5_VL_7B_TOWER)
    with torch.device("cuda"):
        tower = qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config).bfloat16()
        grid = torch.tensor([IMAGE])
        patches = torch.randn(int(grid.prod()), 3 * 2 * config.patch_size**2).bfloat16()
    runs = {name: partial(_on(name, tower), patches, grid) for name in (OURS, "sdpa")}
    with _hooks.recording_kernels() as kernels:
        runs[OURS]()
    return [_row(f"vision tower, {len(patches)} patches", runs) | {"calls": len(kernels)}]


def encoder_layers() -> list[Record]:
    rows = []
    for batch, tokens, width, heads in ENCODER_LAYERS:
        layer = torch.nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True)
        x = torch.randn(batch, tokens, width, device="cuda", dtype=torch.bfloat16)
        watch = _stopwatch(partial(layer.to(x).eval(), x), STEPS)
        ms = race({"patch_torch": Patched(watch), "pytorch": watch}, ROUNDS)
        label = f"nn.TransformerEncoderLayer, {batch}×{tokens}, {heads} heads of {width // heads}"
        rows.append({"label": label, "ms": ms, "speedup": ms["pytorch"] / ms["patch_torch"]})
    return rows


def _on(implementation: str, model: Any) -> Any:
    model = copy.deepcopy(model)
    model.set_attn_implementation(implementation)
    return model


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m side_by_side.switched", description=__doc__)
    options, rows = start(parser), list[Record]()
    if import_module("flash_attn").flash_attn_func is not flashcore.flash_attn_func:
        parser.error("flash_attn is not that of flashcore-flash-attn")
    machine = describe_machine() | {"transformers": transformers.__version__}
    results = {"format": "flashcore-switched", "version": 1, "machine": machine, "rows": rows}
    for part in (continuous_batching, vision_tower, encoder_layers):
        with torch.no_grad():
            new_rows = part()
        print(*new_rows, sep="\n", flush=True)
        rows += new_rows
        report.save(results | {"llama": LLAMA_3_8B_LAYERS}, options.out / "switched.json")
    return 0


if __name__ == "__main__":
    sys.exit(main())
