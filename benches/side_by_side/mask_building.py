"""Times the building of block masks beside `create_block_mask`, and writes mask_building.json.

The exit status is 1 if attention under a mask that was built is not that of its `mask_mod`.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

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
STRIP = 4096
LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
CHECKED_QUERIES = 256


def builders(
    pattern: Pattern, seq: int, device: torch.device, compiles: bool = False
) -> dict[str, Callable[[], object]]:
    """Those that hold all the scores at once take only the short masks."""
    arguments = mask_mods.mask_mod(pattern, seq, device), None, None, seq, seq, device
    ways: dict[str, Callable[[], object]] = {}
    if compiles:
        ways["create_block_mask, compiled"] = partial(compiled_anew(create_block_mask), *arguments)
    if seq <= TOKENS:
        dense = mask_mods.dense(pattern, seq, device)
        ways["create_block_mask"] = partial(create_block_mask, *arguments)
        ways["make_block_mask of a tensor"] = partial(flashcore.make_block_mask, dense)
    result = _in_strips(arguments[0], seq, device)
    return ways | {"make_block_mask of its result": partial(flashcore.make_block_mask, result)}


def _in_strips(mask_mod: mask_mods.MaskMod, seq: int, device: torch.device) -> BlockMask:
    """What `create_block_mask` gives, with no compiler and a few queries' scores at a time."""

    def lists(first: int) -> tuple[Tensor, ...]:
        def shifted(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask_mod(batch, head, first + query, key)

        strip = create_block_mask(shifted, None, None, min(STRIP, seq - first), seq, device)
        return tuple(getattr(strip, name) for name in LISTS)

    strips = zip(*map(lists, range(0, seq, STRIP)), strict=True)
    whole: dict[str, Any] = {
        name: torch.cat(parts, 2) for name, parts in zip(LISTS, strips, strict=True)
    }
    mask: BlockMask = BlockMask.from_kv_blocks(**whole, mask_mod=mask_mod, seq_lengths=(seq, seq))
    return mask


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


def measure(pattern: Pattern, seq: int, device: torch.device, compiles: bool) -> list[Record]:
    ways = builders(pattern, seq, device, compiles)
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
    slow = "also time torch.compile(create_block_mask), which takes minutes to compile"
    parser.add_argument("--compiled", action="store_true", help=slow)
    options, device = read_options(parser), torch.device("cuda", 0)
    rows = [row for mask in MASKS for row in measure(*mask, device, options.compiled)]
    results = {"format": "flashcore-mask-building", "version": 1, "machine": describe_machine()}
    report.save(results | {"rows": rows}, options.out / "mask_building.json")
    return int(not all(row.get("passed", True) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
