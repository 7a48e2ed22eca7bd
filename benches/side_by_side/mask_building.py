"""Times the building of block masks beside `create_block_mask`, and writes mask_building.json.

The exit status is 1 if attention under a mask that was built is not that of its `mask_mod`.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention.flex_attention import create_block_mask

import flashcore

from . import mask_mods, report
from .mask_calls import compiled_anew
from .mask_cells import PATTERNS
from .patterns import TOKENS, Pattern
from .report import Record
from .scripts import Stopwatch, agrees, read_options
from .timing import race
from .worker import describe_machine

ROUNDS = 9
MASKS: list[tuple[Pattern, int]] = [*((each, TOKENS) for each in PATTERNS), ("documents", 131072)]
CHECKED_QUERIES = 256


def builders(pattern: Pattern, seq: int, device: torch.device) -> dict[str, Callable[[], object]]:
    """Those that hold all the scores at once take only the short masks."""
    arguments = mask_mods.mask_mod(pattern, seq, device), None, None, seq, seq, device
    create = compiled_anew(create_block_mask) if device.type == "cuda" else create_block_mask
    ways: dict[str, Callable[[], object]] = {
        "create_block_mask, compiled": partial(create, *arguments),
        "make_block_mask of its result": partial(flashcore.make_block_mask, create(*arguments)),
    }
    if seq <= TOKENS:
        dense = mask_mods.dense(pattern, seq, device)
        ways["create_block_mask"] = partial(create_block_mask, *arguments)
        ways["make_block_mask of a tensor"] = partial(flashcore.make_block_mask, dense)
    return ways


def is_right(mask: flashcore.BlockMask, pattern: Pattern) -> bool:
    """By a sample of the queries."""
    seq, device = mask.shape[2], mask.storage.device
    q, k, v = torch.randn(3, seq, 64, dtype=torch.bfloat16, device=device)
    out = flashcore.attention(*(x[None, :, None] for x in (q, k, v)), block_mask=mask)[0, :, 0]
    keys = torch.arange(seq, device=device)
    queries = torch.randperm(seq, device=device)[:CHECKED_QUERIES]
    visible = mask_mods.mask_mod(pattern, seq, device)(keys[0], keys[0], queries[:, None], keys)
    weights = (q[queries].float() @ k.float().T / 8).where(visible, -torch.inf).softmax(1)
    return agrees((out[queries],), (weights @ v.float(),))


def measure(pattern: Pattern, seq: int, device: torch.device) -> list[Record]:
    ways = builders(pattern, seq, device)
    times = race({name: _stopwatch(build) for name, build in ways.items()}, ROUNDS)
    rows = []
    for name, build in ways.items():
        row: Record = {"mask": pattern, "tokens": seq, "by": name, "ms": times[name]}
        if isinstance(mask := build(), flashcore.BlockMask):
            row |= {"bytes": mask.storage.nbytes, "passed": is_right(mask, pattern)}
        rows.append(row)
    print(*rows, sep="\n", flush=True)
    return rows


def _stopwatch(build: Callable[[], object]) -> Stopwatch:
    return Stopwatch(lambda: None, lambda _: build(), steps=1)


def main() -> int:
    parser = argparse.ArgumentParser("python -m side_by_side.mask_building", description=__doc__)
    options = read_options(parser)
    rows = [row for mask in MASKS for row in measure(*mask, torch.device("cuda", 0))]
    results = {"format": "flashcore-mask-building", "version": 1, "machine": describe_machine()}
    report.save(results | {"rows": rows}, options.out / "mask_building.json")
    return int(not all(row.get("passed", True) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
