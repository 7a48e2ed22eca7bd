"""The sparse masks that are raced, as plain data. Their sizes scale with the sequence."""

import math
import random
from itertools import accumulate, pairwise
from typing import Literal

Pattern = Literal["documents", "prefix", "blocks"]

TOKENS = 8192
DOCUMENTS = (90, 2202, 517, 1340, 777, 1630, 310, 1326)
PREFIX = 1000
BLOCK = 128
KEPT_BLOCKS = 0.15


def document_lengths(seq: int) -> list[int]:
    ends = (end * seq // TOKENS for end in accumulate(DOCUMENTS, initial=0))
    return [end - start for start, end in pairwise(ends)]


def prefix_length(seq: int) -> int:
    return PREFIX * seq // TOKENS


def kept_blocks(seq: int) -> list[list[bool]]:
    """The diagonal, and a random share of the others."""
    draw, blocks = random.Random(0), range(math.ceil(seq / BLOCK))
    return [[draw.random() < KEPT_BLOCKS or row == column for column in blocks] for row in blocks]


def kept_scores(pattern: Pattern, seq: int) -> float:
    """Of one head. A causal square counts as half of a full one."""
    if pattern == "documents":
        return sum(length**2 for length in document_lengths(seq)) / 2
    if pattern == "prefix":
        return (seq**2 + prefix_length(seq) ** 2) / 2
    return sum(map(sum, kept_blocks(seq))) * min(BLOCK, seq) ** 2
