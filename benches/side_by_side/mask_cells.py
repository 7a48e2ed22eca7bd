"""Sparse masks, learned biases, dropout and the built-in score functions, in bf16."""

from collections.abc import Iterator
from dataclasses import replace

from .cells import OURS, Cell, Contender
from .patterns import TOKENS, Pattern
from .problem import Problem

PASSES = {"forward": False, "both passes": True}
PATTERNS: tuple[Pattern, ...] = ("documents", "prefix", "blocks")


def cells() -> Iterator[Cell]:
    yield from _sparse()
    yield from _trained()
    yield from _score_functions()


def _sparse() -> Iterator[Cell]:
    for passes, training in PASSES.items():
        for pattern in PATTERNS:
            problem = Problem(2, TOKENS, 16, 16, 128, dtype="bf16", training=training)
            problem = replace(problem, pattern=pattern)
            beside = (
                *(Contender(way, problem, way, OURS) for way in ("as-tensor", "as-flex")),
                Contender("flex-fa4", problem, "flex-fa4", "flex"),
            )
            flex = Contender("flex", problem, "flex")
            yield Cell(f"masks, {passes}", pattern, problem, "us", flex, beside)


def _trained() -> Iterator[Cell]:
    t5 = Problem(24, 512, 12, 12, 64, dtype="bf16", training=True)
    protein = Problem(256, 384, 4, 4, 32, dtype="bf16", training=True)
    problems = {
        "bias, 24×512, dim 64": replace(t5, modifier="bias"),
        "bias, 256×384, dim 32": replace(protein, modifier="bias"),
        "dropout, 24×512, dim 64": replace(t5, dropout=0.1),
    }
    for label, problem in problems.items():
        pytorch = Contender("pytorch", problem, "pytorch")
        yield Cell("training", label, problem, "us", pytorch, shows_memory=True)


def _score_functions() -> Iterator[Cell]:
    for passes, training in PASSES.items():
        plain = Problem(4, 4096, 16, 16, 128, causal=True, dtype="bf16", training=training)
        problems = {"alibi": replace(plain, alibi=True), "softcap": replace(plain, softcap=30.0)}
        for label, problem in problems.items():
            yield Cell(f"scores, {passes}", label, problem, "us", Contender("plain", plain, OURS))
