"""What is measured: the suites, by name."""

import random
from collections.abc import Iterator
from dataclasses import replace

from . import fp8_cells, mask_cells, serving_cells, training_cells, wide_cells, zoo_cells
from .cells import OURS, Cell, Contender, Suite
from .problem import Problem

SMALL = Problem(batch=1, seq=512, heads=8, kv_heads=8, dim=64)


def _masking(causal: bool) -> str:
    return "causal" if causal else "full"


def _filling_the_card(dim: int, seq: int, causal: bool = False, tokens: int = 16384) -> Problem:
    return Problem(tokens // seq, seq, 2048 // dim, 2048 // dim, dim, causal)


def _decoding(batch: int, keys: int) -> Problem:
    return Problem(batch, keys, heads=32, kv_heads=8, dim=128, decode=True)


def _grid() -> Iterator[Cell]:
    for causal in (False, True):
        for dim in (64, 128, 256):
            for seq in (1024, 4096, 16384):
                problem = _filling_the_card(dim, seq, causal)
                bf16 = Contender("bf16", replace(problem, dtype="bf16"), against=OURS)
                yield Cell(f"dim {dim}, {_masking(causal)}", f"seq {seq}", problem, beside=(bf16,))


def _training() -> Iterator[Cell]:
    for cell in _grid():
        yield Cell(cell.panel, cell.label, replace(cell.problem, training=True))


def _small() -> Iterator[Cell]:
    for causal in (False, True):
        yield Cell("1×512, 8 heads, dim 64", _masking(causal), replace(SMALL, causal=causal), "us")


# (batch, seq, heads, KV heads, dim, causal)
_OFF_GRID = {
    "odd lengths": [
        (64, 200, 12, 12, 64, False),
        (32, 577, 16, 16, 64, False),
        (8, 1500, 16, 16, 128, True),
        (2, 10000, 16, 16, 128, True),
    ],
    "small batches": [
        (1, 1000, 32, 32, 128, True),
        (1, 1500, 20, 20, 64, False),
        (2, 700, 12, 12, 64, True),
        (1, 4429, 24, 24, 128, False),
    ],
    "dims 80 and 96": [
        (16, 1025, 16, 16, 80, False),
        (4, 2500, 32, 32, 80, True),
        (8, 900, 16, 16, 96, False),
        (2, 5000, 32, 32, 96, True),
    ],
    "grouped queries": [
        (4, 3000, 32, 8, 128, True),
        (1, 7000, 28, 4, 128, True),
        (8, 1100, 32, 4, 64, True),
        (2, 3333, 16, 8, 256, True),
    ],
}


def _off_grid() -> Iterator[Cell]:
    for panel, shapes in _OFF_GRID.items():
        for batch, seq, heads, kv_heads, dim, causal in shapes:
            label = f"{batch}×{seq}, {heads}/{kv_heads} heads, dim {dim}, {_masking(causal)}"
            yield Cell(panel, label, Problem(batch, seq, heads, kv_heads, dim, causal, "bf16"))


def _odd_dims() -> Iterator[Cell]:
    for batch, seq, causal in [(8, 729, False), (2, 4096, False), (4, 2500, True)]:
        for dim in (40, 72, 88, 104, 136):
            problem = Problem(batch, seq, 16, 16, dim, causal, "bf16")
            yield Cell(f"{batch}×{seq}, 16 heads, {_masking(causal)}", f"dim {dim}", problem)


def _peaked() -> Iterator[Cell]:
    for dim in (64, 128):
        fp16 = _filling_the_card(dim, 4096, causal=True)
        for problem in (fp16, replace(fp16, dtype="bf16")):
            panel = f"4×4096, dim {dim}, causal, {problem.dtype}"
            for spread in (1, 4, 8, 16):
                yield Cell(panel, f"deviation {spread}", replace(problem, spread=spread))


def _decode() -> Iterator[Cell]:
    for batch, keys in [(1, 8192), (1, 131072), (16, 4096), (64, 8192)]:
        problem = _decoding(batch, keys)
        paged = Contender("paged", replace(problem, page_rows=16), against=OURS)
        label = f"batch {batch}, {keys} keys"
        yield Cell("32/8 heads, dim 128", label, problem, "terabytes_per_s", beside=(paged,))


def _mixed_lengths(tokens: int) -> tuple[int, ...]:
    """Lengths of 64, 8,192 and log-uniform draws between them, which add up to about `tokens`."""
    draw = random.Random(0)
    lengths = [64, 8192]
    while sum(lengths) < tokens:
        lengths.append(round(2 ** draw.uniform(6, 13)))
    draw.shuffle(lengths)
    return tuple(lengths)


def _packed() -> Iterator[Cell]:
    lengths = _mixed_lengths(tokens=32768)
    for dim in (64, 128):
        for causal in (False, True):
            dense = _filling_the_card(dim, 4096, causal, tokens=32768)
            packed = replace(dense, batch=1, seq=sum(lengths), packed_lengths=lengths)
            label = f"dim {dim}, {_masking(causal)}"
            yield Cell("packed lengths", label, packed, baseline=Contender("dense", dense))


def _windowed() -> Iterator[Cell]:
    for dim in (64, 128):
        causal = _filling_the_card(dim, 16384, causal=True)
        baseline = Contender("no-window", causal)
        yield Cell(
            "window 1024 of 16384", f"dim {dim}", replace(causal, window=1024), "us", baseline
        )


def _modified() -> Iterator[Cell]:
    for dim in (64, 128):
        for modifier in ("bias", "mask", "padding"):
            problem = replace(_filling_the_card(dim, 2048), modifier=modifier)
            baseline = Contender("pytorch", problem, "pytorch")
            yield Cell(f"8×2048, dim {dim}", modifier, problem, baseline=baseline)


def _eager() -> Iterator[Cell]:
    masked = {f"1×512, {_masking(c)}": replace(SMALL, causal=c) for c in (False, True)}
    panels = {
        "eager call": masked | {"decode, 1024 keys": _decoding(1, 1024)},
        "both passes": {label: replace(each, training=True) for label, each in masked.items()},
    }
    for panel, problems in panels.items():
        for label, problem in problems.items():
            baseline = Contender("pytorch", problem, "pytorch")
            beside = (Contender(api, problem, api, baseline.name) for api in ("sdpa", "attention"))
            yield Cell(panel, label, problem, "us", baseline, (*beside,))


def _memory() -> Iterator[Cell]:
    panel = "dim 128"
    for seq in (4096, 32768, 262144):
        yield Cell(panel, f"1×{seq}, 8 heads", Problem(1, seq, 8, 8, 128, causal=True), "extra_mib")
    for seq in (4096, 16384):
        problem = Problem(1, seq, 8, 8, 128, causal=True, training=True)
        yield Cell(panel, f"training, 1×{seq}", problem, "extra_mib")
    yield Cell(panel, "decode, 131072 keys", _decoding(1, 131072), "extra_mib")


SUITES = {
    "grid": Suite("Forward pass, 16,384 tokens, hidden size 2,048", (*_grid(),)),
    "training": Suite("16,384 tokens, hidden size 2,048", (*_training(),)),
    "real-shapes": Suite("Real models' shapes, causal", (*training_cells.real_shapes(),)),
    "deterministic": Suite("Reproducible gradients, causal", (*training_cells.deterministic(),)),
    "short": Suite("Many short sequences", (*training_cells.short(),)),
    "small": Suite("A small problem", (*_small(),)),
    "off-grid": Suite("Irregular shapes", (*_off_grid(),)),
    "odd-dims": Suite("Head dims that are no multiple of 16", (*_odd_dims(),)),
    "peaked": Suite("Scores with a wide range", (*_peaked(),)),
    "decode": Suite("Decoding one token", (*_decode(),)),
    "steps": Suite("Steps of a serving engine, on shuffled pages", (*serving_cells.steps(),)),
    "decode-batches": Suite("Batches of decodes, on shuffled pages", (*serving_cells.decodes(),)),
    "serving": Suite("Packed batches, windows and masks", (*_packed(), *_windowed(), *_modified())),
    "masks": Suite("Sparse masks, learned biases and score functions", (*mask_cells.cells(),)),
    "zoo": Suite("Layers of real models", (*zoo_cells.cells(),), is_survey=True),
    "zoo-spaced": Suite(
        "Layers of real models, each after another kernel",
        (*zoo_cells.cells(),),
        "spaced",
        is_survey=True,
    ),
    "fp8-grid": Suite("FP8, 16,384 tokens, hidden size 2,048", (*fp8_cells.grid(_grid()),)),
    "fp8-steps": Suite("Steps of a serving engine, in FP8", (*fp8_cells.steps(),)),
    "fp8-decode": Suite("Batches of decodes on an FP8 cache", (*fp8_cells.decodes(),)),
    "wide": Suite("Head dims above 256", (*wide_cells.wide(),)),
    "latent": Suite("Latent attention", (*wide_cells.latent(),)),
    "eager": Suite("Wall-clock time of an eager call", (*_eager(),), "eager"),
    "memory": Suite("Device memory beyond inputs and results", (*_memory(),), "memory"),
}
