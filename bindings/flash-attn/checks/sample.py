"""Runs a seeded sample of one of flash-attn's own test files, unedited, on this distribution.

It needs a GPU, pytest-xdist and einops. The counts go to a JSON file, with what was left out and
why. The exit status is 1 if a case fails.
"""

import argparse
import fcntl
import hashlib
import itertools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

Case = dict[str, Any]
"""A test's arguments."""

LEFT_OUT: dict[str, Callable[[str, Case], bool]] = {
    "decodes flash-attn's private layout of the dropout mask": lambda test, case: (
        case.get("dropout_p", 0) > 0 and test != "test_flash_attn_race_condition"
    ),
    "calls the C entry points": lambda test, case: (
        test in ("test_flash_attn_generator_arg_must_be_none", "test_flash3_bw_compatibility")
    ),
    "expects an error for num_splits > 1 on pages, where FlashCore splits": lambda test, case: (
        test == "test_flash_attn_varlen_paged_kv_num_splits"
    ),
    "expects an error for lengths past the table, which FlashCore clamps": lambda test, case: (
        test == "test_flash_attn_kvcache_paged_block_table_bounds"
    ),
}
# A case of this test repeats its call up to 1,000 times, and may take the whole card.
MOST_CASES = {"test_flash_attn_race_condition": 6}
WORKER_BYTES = 3 * 2**30
LARGE_BYTES = 20 * 2**30
SETTINGS = "FLASHCORE_SAMPLE"
PUT_OFF = "left for a later run"


def all_cases(test: Any) -> list[Case]:
    """The product of a test's `parametrize` marks, without the values that they repeat."""
    axes = []
    for mark in getattr(test, "pytestmark", []):
        if mark.name == "parametrize":
            names = [name.strip() for name in mark.args[0].split(",")]
            rows = mark.args[1] if len(names) > 1 else [[value] for value in mark.args[1]]
            axes.append([list(zip(names, row, strict=True)) for row in rows])
    distinct = (list({repr(row): row for row in axis}.values()) for axis in axes)
    return [dict(itertools.chain(*parts)) for parts in itertools.product(*distinct)]


def draw(tests: dict[str, Any], size: int, seed: int) -> dict[str, dict[str, Any]]:
    """Each test's share goes by the square root of its cases, so that small tests are seen too."""
    plan: dict[str, dict[str, Any]] = {}
    for name, test in tests.items():
        by_reason = defaultdict(list)
        for case in all_cases(test):
            reason = next((why for why, holds in LEFT_OUT.items() if holds(name, case)), None)
            by_reason[reason].append(case)
        kept = by_reason.pop(None, [])
        left_out = {why: len(cases) for why, cases in by_reason.items()}
        plan[name] = {"eligible": len(kept), "left_out": left_out, "drawn": kept}
    weight = sum(math.sqrt(part["eligible"]) for part in plan.values())
    for name, part in plan.items():
        share = math.ceil(size * math.sqrt(part["eligible"]) / weight)
        count = min(share, part["eligible"], MOST_CASES.get(name, share))
        part["drawn"] = random.Random(f"{seed} {name}").sample(part["drawn"], count)
    return plan


def label(case: Case) -> str:
    return ",".join(f"{name}={value}" for name, value in case.items())


class Sampler:
    """The pytest plug-in. It draws before collection, which for all the cases takes minutes."""

    def __init__(self, folder: str, size: int, seed: int, deadline: float, is_alone: bool) -> None:
        self.folder, self.size, self.seed = Path(folder), size, seed
        self.deadline, self.is_alone = deadline, is_alone
        self.done = set(json.loads((self.folder / "done").read_text()))
        self.plan: dict[str, dict[str, Any]] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: Any) -> list[Any] | None:
        if not name.startswith("test_"):
            return None
        self.plan = self.plan or self._start(vars(collector.module))
        drawn = [c for c in self.plan[name]["drawn"] if f"{name}[{label(c)}]" not in self.done]
        if not drawn:
            return []
        obj.pytestmark = [mark for mark in obj.pytestmark if mark.name != "parametrize"]
        rows = [pytest.param(*case.values(), id=label(case)) for case in drawn]
        obj.pytestmark.append(pytest.mark.parametrize(list(drawn[0]), rows).mark)
        return None

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        """So that a run which is cut short has seen every test."""
        random.Random(self.seed).shuffle(items)

    def _start(self, module: dict[str, Any]) -> dict[str, dict[str, Any]]:
        import torch

        if not module["flash_attn_func"].__module__.startswith("flashcore."):
            raise ImportError("the tests have imported another flash_attn than FlashCore's")
        tests = {name: test for name, test in module.items() if name.startswith("test_")}
        plan = draw(tests, self.size, self.seed)
        counts = {name: part | {"drawn": len(part["drawn"])} for name, part in plan.items()}
        about = {"card": torch.cuda.get_device_name(), "pytorch": torch.__version__}
        (self.folder / "plan").write_text(json.dumps(about | {"tests": counts}))
        return plan

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool:
        """A case that outgrows its worker's memory runs again, while no other such case does."""
        import torch

        def fits(most_bytes: float) -> bool:
            if time.time() > self.deadline:
                pyfuncitem.session.shouldstop = "the time is up"
                pytest.skip(PUT_OFF)
            whole = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(most_bytes / whole, 1.0))
            try:
                pyfuncitem.obj(**pyfuncitem.callspec.params)
            except torch.OutOfMemoryError:
                if self.is_alone:
                    raise
                return False
            return True

        if torch.cuda.memory_reserved() > WORKER_BYTES // 2:
            torch.cuda.empty_cache()
        if not fits(math.inf if self.is_alone else WORKER_BYTES):
            with (self.folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                has_run = fits(LARGE_BYTES)
                torch.cuda.empty_cache()
            if not has_run:
                pytest.skip(PUT_OFF)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        report = yield
        is_put_off = report.skipped and str(call.excinfo.value) == PUT_OFF
        if (call.when == "call" or not report.passed) and not is_put_off:
            cause = call.excinfo.exconly().splitlines()[0] if report.failed else ""
            if report.failed:
                lines = [at.lineno + 1 for at in call.excinfo.traceback if at.path == item.path]
                cause = f"lines {lines}: {cause}"
            with (self.folder / f"{os.getpid()}.outcomes").open("a") as outcomes:
                print(json.dumps([item.name, report.outcome, cause]), file=outcomes)
            # pytest would keep the case's tensors, through its traceback.
            for name in ("last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
        return report


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("numprocesses"):
        return  # This process only hands the cases out.
    # Before pytest puts the tests' folder, where FlashAttention-3 has its own, first on the path.
    import flash_attn_interface  # noqa: F401

    config.pluginmanager.register(Sampler(**json.loads(os.environ[SETTINGS])))


def run_pytest(options: argparse.Namespace, folder: Path, workers: int, deadline: float) -> None:
    """Runs the cases that have no outcome in `folder` yet."""
    settings = {"folder": str(folder), "size": options.cases, "seed": options.seed}
    settings |= {"deadline": deadline, "is_alone": workers == 1}
    # Workers must all collect the same cases, though the first may start before the last collects.
    (folder / "done").write_text(json.dumps(list(read_outcomes(folder))))
    here = Path(__file__).resolve().parent
    paths = [str(here), str(here.parent / "src"), *sys.path]
    environment = {SETTINGS: json.dumps(settings), "PYTHONPATH": os.pathsep.join(paths)}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-rN", "-c", os.devnull]
    command += ["-p", "sample", "-p", "xdist.plugin", "-p", "no:cacheprovider", "--noconftest"]
    command.append(str(options.file))
    if workers > 1:
        command += ["-n", str(workers), "--maxschedchunk=4"]
    subprocess.run(command, env=os.environ | environment, check=False)


def read_outcomes(folder: Path) -> dict[str, tuple[str, str]]:
    """Each case's outcome, and the cause of a failure."""
    lines = (line for file in folder.glob("*.outcomes") for line in file.read_text().splitlines())
    return {name: (outcome, cause) for name, outcome, cause in map(json.loads, lines)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="tests/test_flash_attn.py, or that of hopper/")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE")
    parser.add_argument("--cases", type=int, default=4000, help="to draw; the file skips some")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="keep outcomes here, and go on")
    parser.add_argument("--shared", action="store_true", help="run no case that needs a whole GPU")
    options = parser.parse_args()
    deadline = time.time() + options.seconds
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.resume or Path(scratch)) / f"{options.seed}-{options.cases}"
        folder.mkdir(parents=True, exist_ok=True)
        if options.workers > 1:
            run_pytest(options, folder, options.workers, deadline)
        if not options.shared:
            run_pytest(options, folder, 1, deadline)
        if not (folder / "plan").exists():
            parser.error(f"pytest cannot collect {options.file}; run it on that file to see why")
        plan, outcomes = json.loads((folder / "plan").read_text()), read_outcomes(folder)

    for name, counts in plan["tests"].items():
        own = Counter(end for case, (end, _) in outcomes.items() if case.startswith(f"{name}["))
        counts |= {end: own[end] for end in ("passed", "failed", "skipped")}
        counts["not_run"] = counts["drawn"] - own.total()
    keys = ("eligible", "drawn", "passed", "skipped", "failed", "not_run")
    totals = {key: sum(counts[key] for counts in plan["tests"].values()) for key in keys}
    record = {
        "file": "/".join(options.file.resolve().parts[-2:]),
        "sha256": hashlib.sha256(options.file.read_bytes()).hexdigest(),
        "seed": options.seed,
        "cases": options.cases,
        "totals": totals,
        **plan,
        "failures": {name: why for name, (end, why) in sorted(outcomes.items()) if end == "failed"},
    }
    options.out.write_text(json.dumps(record, indent=1) + "\n")
    print(totals)
    return int(totals["failed"] + totals["not_run"] > 0)


if __name__ == "__main__":
    sys.exit(main())
