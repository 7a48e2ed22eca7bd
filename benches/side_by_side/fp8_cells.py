"""The races in FP8. Each is a cell of another suite, with the same shape and fewer bits."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from . import serving_cells
from .cells import OURS, Cell, Contender

_STEPS = ("96 of 200 to 9000 keys", "a chunk of 1500, 90 decodes")


def grid(cells: Iterable[Cell]) -> Iterator[Cell]:
    for cell in cells:
        bf16 = replace(cell.problem, dtype="bf16")
        beside = (
            Contender("quantize", replace(bf16, fp8="quantize"), against="bf16"),
            Contender("bf16", bf16, against=OURS),
            Contender("cudnn-bf16", bf16, "cudnn"),
        )
        yield _against_fa3(replace(cell, problem=bf16, beside=beside))


def steps() -> Iterator[Cell]:
    for cell in serving_cells.steps():
        if cell.label in _STEPS:
            beside = (
                Contender("bf16-queries", replace(cell.problem, fp8="cache"), against="fa3"),
                Contender("bf16", cell.problem, against=OURS),
            )
            yield _against_fa3(replace(cell, beside=beside))


def decodes() -> Iterator[Cell]:
    """The 16-bit cache has half the keys, so that every contender reads the same bytes."""
    for cell in serving_cells.decodes():
        wide = cell.problem
        lengths = tuple(2 * length for length in wide.lengths_k)
        narrow = replace(wide, seq=sum(lengths), packed_lengths=lengths, fp8="cache")
        beside = (
            Contender("fp16-queries", replace(narrow, dtype="fp16"), against="16-bit"),
            Contender("fp8-queries", replace(narrow, fp8="all"), against="16-bit"),
        )
        yield replace(cell, problem=narrow, baseline=Contender("16-bit", wide), beside=beside)


def _against_fa3(cell: Cell) -> Cell:
    problem = replace(cell.problem, fp8="all")
    return replace(cell, problem=problem, baseline=Contender("fa3", problem, "fa3"))
