"""The shapes that people train, in bf16."""

import random
from collections.abc import Iterator
from dataclasses import replace

from .cells import OURS, Cell, Contender
from .problem import Problem


def _training(batch: int, seq: int, heads: int, kv_heads: int, dim: int) -> Problem:
    return Problem(batch, seq, heads, kv_heads, dim, causal=True, dtype="bf16", training=True)


def _packing(lengths: list[int], heads: int, kv_heads: int, dim: int) -> Problem:
    return replace(_training(1, sum(lengths), heads, kv_heads, dim), packed_lengths=(*lengths,))


def _label(problem: Problem) -> str:
    tokens = f"{problem.batch}×{problem.seq}"
    if lengths := problem.packed_lengths:
        tokens = f"{len(lengths)} of {min(lengths)} to {max(lengths)}"
    dim = f"{problem.dim} on {problem.dim_v}" if problem.dim_v else problem.dim
    return f"{tokens}, {problem.heads}/{problem.kv_heads} heads, dim {dim}"


def real_shapes() -> Iterator[Cell]:
    draw = random.Random(0)
    documents = [130, 5000, *(draw.randint(130, 5000) for _ in range(18))]
    llama = _training(2, 8192, 32, 8, 128)
    panels = {
        "models": [llama, _training(3, 3000, 28, 4, 128), _training(4, 2048, 8, 1, 256)],
        "deterministic": [replace(llama, deterministic=True)],
        "packed": [_packing(documents, 32, 8, 128)],
        "wide heads": [
            _training(2, 4096, 16, 16, 160),
            _training(2, 4096, 16, 16, 192),
            replace(_training(2, 4096, 16, 16, 192), dim_v=128),
        ],
        "tensor parallel": [
            _training(1, 8192, 4, 1, 128),
            _training(2, 4096, 8, 1, 128),
            _training(1, 4096, 16, 1, 128),
        ],
        "one sequence": [
            _training(1, 2048, 32, 1, 128),
            _training(1, 2048, 14, 2, 64),
            _training(1, 4096, 16, 2, 128),
        ],
    }
    for panel, problems in panels.items():
        for problem in problems:
            yield Cell(panel, _label(problem), problem, "us")


def deterministic() -> Iterator[Cell]:
    for panel, kv_heads in {"ungrouped": 16, "grouped": 2}.items():
        for dim in (64, 128, 192, 256):
            problem = _training(2, 4096, 16, kv_heads, dim)
            beside = (Contender("any-order", problem, against=OURS),)
            ordered = replace(problem, deterministic=True)
            yield Cell(panel, _label(problem), ordered, "us", beside=beside)


def short() -> Iterator[Cell]:
    draw = random.Random(0)

    def lengths(count: int, longest: int) -> list[int]:
        return draw.choices(range(8, longest + 1), k=count)

    panels = {
        f"dense, dim {dim}": [
            replace(_training(4096, seq, 8, 8, dim), causal=False) for seq in (8, 16, 32, 64)
        ]
        for dim in (32, 64)
    }
    panels["packed"] = [
        replace(_packing(lengths(4096, 64), 8, 8, dim), causal=False) for dim in (32, 64)
    ]
    panels["packed, causal"] = [
        _packing(lengths(4096, 64), 8, 8, 64),
        _packing(lengths(100_000, 16), 4, 4, 32),
    ]
    for panel, problems in panels.items():
        for problem in problems:
            baseline = Contender("pytorch", problem, "pytorch")
            yield Cell(panel, _label(problem), problem, "us", baseline, shows_memory=True)
