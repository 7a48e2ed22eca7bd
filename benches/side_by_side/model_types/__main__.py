"""Holds every model type of transformers to its own eager attention, and writes the verdicts to
model_types_VERSION.json. The exit status is 1 if a model is wrong, crashes or is not yet judged.

Types that the file already has are skipped, so a run that was cut short can be resumed.
"""

import argparse
import collections
import contextlib
import gc
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import transformers

import flashcore
from flashcore import _hooks

from . import tiny
from .verdict import FAILURES, TOLERANCE, Record, judge


def serve(pipe: Connection, parents_end: Connection, device: str) -> None:
    # This process then ends with its parent.
    parents_end.close()
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    with _hooks.simulating() if device == "cpu" else contextlib.nullcontext():
        while True:
            pipe.send(judge(pipe.recv(), device))


class Worker:
    """A process that judges one type at a time. A fault or a hang costs only that type."""

    def __init__(self, device: str) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=serve, args=(theirs, self.pipe, device), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, model_type: str, seconds: float) -> None:
        self.model_type, self.deadline = model_type, time.monotonic() + seconds
        self.pipe.send(model_type)

    def end(self) -> None:
        self.process.kill()
        self.process.join()


def judge_all(
    model_types: list[str], device: str, jobs: int, seconds: float
) -> Iterator[tuple[str, Record]]:
    waiting, busy, idle = model_types[::-1], list[Worker](), list[Worker]()
    while waiting or busy:
        while waiting and len(busy) < jobs:
            busy.append(idle.pop() if idle else Worker(device))
            busy[-1].begin(waiting.pop(), seconds)
        ready = wait([worker.pipe for worker in busy], timeout=1)
        for worker in [w for w in busy if w.pipe in ready or time.monotonic() > w.deadline]:
            busy.remove(worker)
            record = {"verdict": "timed out"}
            try:
                if worker.pipe in ready:
                    record = worker.pipe.recv()
                    idle.append(worker)
            except (EOFError, ConnectionError):
                record = {"verdict": "crashed", "why": "the process died"}
            if worker not in idle:
                worker.end()
            yield worker.model_type, record
    for worker in idle:
        worker.end()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m side_by_side.model_types", description=__doc__)
    parser.add_argument("types", nargs="*", help="judge only these, even if the file has them")
    parser.add_argument(
        "--again", nargs="+", default=[], metavar="VERDICT", help="judge these anew"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: simulated")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=60, help="the limit for one type")
    parser.add_argument("--out", type=Path, default=Path("evidence"), metavar="DIR")
    options = parser.parse_args()
    if unknown := set(options.types) - set(tiny.model_types()):
        parser.error(f"transformers has no model type {', '.join(sorted(unknown))}")
    return options


def main() -> int:
    options = parse_arguments()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    flashcore.register_transformers()
    gc.freeze()
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"model_types_{transformers.__version__}.json"
    records: dict[str, Any] = json.loads(path.read_text())["types"] if path.exists() else {}
    wanted = options.types or [
        name
        for name in tiny.model_types()
        if name not in records or records[name]["verdict"] in options.again
    ]
    ran_on = f"{'GPU' if options.device == 'cuda' else 'simulator'}, PyTorch {torch.__version__}"

    def counts() -> dict[str, int]:
        return dict(collections.Counter(each["verdict"] for each in records.values()).most_common())

    for name, record in judge_all(wanted, options.device, options.jobs, options.seconds):
        print(name, json.dumps(record), flush=True)
        records[name] = record | {"on": ran_on}
        results = {
            "format": "flashcore-model-types",
            "version": 1,
            "transformers": transformers.__version__,
            "tolerance": TOLERANCE,
            "counts": counts(),
            "types": dict(sorted(records.items())),
        }
        draft = path.with_suffix(".part")
        draft.write_text(json.dumps(results, indent=1) + "\n")
        draft.replace(path)
    print(counts())
    return int(any(verdict in (*FAILURES, "timed out") for verdict in counts()))


if __name__ == "__main__":
    sys.exit(main())
