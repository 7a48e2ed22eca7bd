"""The calls that a serving engine makes: many requests at once, over a paged cache, in bf16."""

import random
from collections.abc import Iterator
from dataclasses import replace

from .cells import OURS, Cell, Contender
from .problem import ELEMENT_BYTES, Problem

Request = tuple[int, int]
"""A count of queries, and of keys."""

DECODES_IN_BATCH = 64


def _step(requests: list[Request], heads: int = 32, kv_heads: int = 8, dim: int = 128) -> Problem:
    queries, keys = zip(*requests, strict=True)
    dense = Problem(1, sum(keys), heads, kv_heads, dim, causal=True, dtype="bf16")
    return replace(dense, page_rows=16, packed_lengths=keys, query_lengths=queries)


def _requests(count: int, least: int, most: int, keys: int, queries: int = 1) -> list[Request]:
    """Uniform lengths from `least` to `most`, drawn until they sum to `keys` within 0.5%."""
    draw = random.Random(0)
    while True:
        lengths = [draw.randint(least, most) for _ in range(count)]
        if abs(sum(lengths) - keys) < keys / 200:
            return [(queries, length) for length in lengths]


def steps() -> Iterator[Cell]:
    mixed = _step(_requests(96, 200, 9000, keys=420_000))
    panels = {
        "decodes": {
            "96 of 200 to 9000 keys": mixed,
            "the same, pages of 1": replace(mixed, page_rows=1),
            "one of 120000 keys, among 47": _step(
                [(1, 120_000), *_requests(47, 300, 1500, 42_800)]
            ),
            "40 of 4 tokens, 64/8 heads": _step(_requests(40, 1000, 7000, 164_000, 4), heads=64),
        },
        "with prefill": {
            "a chunk of 1500, 90 decodes": _step(
                [(1500, 6000), *_requests(90, 500, 12_000, 547_000)]
            ),
            "a chunk of 300, 6 long decodes": _step(
                [(300, 300), *_requests(6, 20_000, 90_000, 291_000)]
            ),
            "three chunks": _step([(2000, 2000), (3100, 9000), (700, 20_000)]),
        },
    }
    for panel, problems in panels.items():
        for label, problem in problems.items():
            yield Cell(panel, label, problem, "us")


def _shares(lengths: str) -> list[float]:
    """How the keys of a batch are shared among its requests."""
    draw, requests = random.Random(0), range(DECODES_IN_BATCH)
    if lengths == "uniform":
        return [1.0 for _ in requests]
    if lengths == "log-normal":
        return [draw.lognormvariate(0, 1) for _ in requests]
    return [200 if request == 20 else draw.uniform(0.5, 1.5) for request in requests]


# (lengths, heads, KV heads, dim, MB)
_DECODES = {
    "lengths": [
        ("uniform", 32, 8, 128, 600),
        ("log-normal", 32, 8, 128, 600),
        ("one giant", 32, 8, 128, 600),
    ],
    "a small batch": [
        ("uniform", 32, 8, 128, 220),
        ("log-normal", 32, 8, 128, 220),
        ("one giant", 32, 8, 128, 220),
    ],
    "dims": [
        ("log-normal", 32, 8, 64, 600),
        ("one giant", 32, 8, 64, 600),
        ("log-normal", 16, 4, 192, 600),
        ("log-normal", 16, 4, 256, 600),
        ("one giant", 16, 4, 256, 600),
    ],
    "groups": [
        ("log-normal", 16, 16, 128, 600),
        ("one giant", 28, 4, 128, 600),
        ("log-normal", 16, 1, 128, 600),
        ("log-normal", 71, 1, 64, 600),
        ("log-normal", 128, 1, 128, 600),
    ],
}


def decodes() -> Iterator[Cell]:
    for panel, batches in _DECODES.items():
        for lengths, heads, kv_heads, dim, megabytes in batches:
            shares = _shares(lengths)
            keys_per_share = megabytes * 1e6 / (2 * kv_heads * dim * ELEMENT_BYTES) / sum(shares)
            requests = [(1, round(share * keys_per_share)) for share in shares]
            problem = _step(requests, heads, kv_heads, dim)
            beside = (Contender("pages-of-1", replace(problem, page_rows=1), against=OURS),)
            label = f"{lengths}, {heads}/{kv_heads} heads, dim {dim}"
            yield Cell(panel, label, problem, "terabytes_per_s", beside=beside)
