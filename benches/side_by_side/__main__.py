"""Measures FlashCore beside other attention kernels, and writes SUITE.json and SUITE.png.

Every output that is measured is also checked against float64. The exit status is 1 if a check or
a call failed, and 2 if nothing could be measured.
"""

import argparse
import re
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from . import report
from .cells import Suite
from .lineup import PEERS, QUICK_ROUNDS, ROUNDS, Lineup
from .suites import SUITES
from .supervisor import WorkerError, supervise


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m side_by_side", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    add("--out", type=Path, default=Path("evidence"), metavar="DIR", help="default: evidence")
    add("--only", default="", metavar="REGEX", help="the cells whose names match")
    add("--dtype", choices=("fp16", "bf16"), help="default: each suite's own")
    add("--backward", action="store_true", help="time the backward pass of training cells alone")
    add(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=PEERS,
        help="ratios are against the first, and the best",
    )
    add(
        "--skip",
        nargs="+",
        default=[],
        metavar="NAME",
        help="contenders to leave out, such as bf16",
    )
    add("--arch", nargs="+", default=[], help="also race the dispatch for these, such as sm_80")
    add(
        "--kernel", nargs="+", default=[], metavar="GLOB", help="also race each kernel that matches"
    )
    add("--kernels", metavar="DIR", help="race this folder's kernels: all, or those of --kernel")
    add("--build", metavar="DIR", help="also race the flashcore package that is in this folder")
    add("--rounds", type=int, metavar="N", help=f"timings of each (default: {ROUNDS})")
    add("--quick", action="store_true", help=f"{QUICK_ROUNDS} rounds by default, and no charts")
    add("--no-charts", action="store_true", help="--redraw can draw them later")
    add("--timeout", type=float, default=90, metavar="SECONDS", help="for each cell (default: 90)")
    add("--restarts", type=int, default=2, metavar="N", help="after a fault or a hang (default: 2)")
    add("--redraw", nargs="+", type=Path, metavar="JSON", help="only print and draw stored results")
    options = parser.parse_args(arguments)
    for suite in options.suites:
        if suite not in SUITES:
            parser.error(f"there is no suite {suite}; choose from {', '.join(SUITES)}")
    if options.build and not Path(options.build, "flashcore", "__init__.py").is_file():
        parser.error(f"--build needs a folder that holds flashcore/, and {options.build} does not")
    if options.rounds is None:
        options.rounds = QUICK_ROUNDS if options.quick else ROUNDS
    if options.restarts < 0 or options.rounds < 1 or not options.timeout > 0:
        parser.error("--rounds and --timeout must be positive, and --restarts must not be negative")
    return options


def choose_suites(options: argparse.Namespace) -> dict[str, Suite]:
    chosen = {}
    for name in options.suites or SUITES:
        suite = SUITES[name].in_dtype(options.dtype) if options.dtype else SUITES[name]
        if options.backward:
            suite = suite.backward_alone()
            if options.suites and not suite.cells:
                raise ValueError(f"--backward needs training cells, and {name} has none")
        if cells := tuple(cell for cell in suite.cells if re.search(options.only, cell.name)):
            chosen[name] = replace(suite, cells=cells)
    if not chosen:
        raise ValueError(f"no cell's name matches {options.only}")
    return chosen


def run(options: argparse.Namespace) -> list[Path]:
    """Prints and saves each cell as it arrives, and returns the files."""
    chosen = choose_suites(options)
    lineup = Lineup(
        peers=options.peers,
        skipped=options.skip,
        archs=options.arch,
        kernel_patterns=options.kernel,
        kernels=options.kernels,
        rounds=options.rounds,
        other_build=options.build,
    )
    jobs = [(suite.method, cell) for suite in chosen.values() for cell in suite.cells]
    options.out.mkdir(parents=True, exist_ok=True)
    paths = {name: options.out / f"{name}.json" for name in chosen}
    with closing(supervise(lineup.measure, jobs, options.timeout, options.restarts)) as outcomes:
        for name, suite in chosen.items():
            width = max(len(cell.name) for cell in suite.cells)
            for cell, (machine, outcome) in zip(suite.cells, outcomes, strict=False):
                if cell is suite.cells[0]:
                    results = report.new_report(name, suite, machine, options.rounds)
                    print(report.heading(results))
                report.add_cell(results, cell, outcome)
                report.save(results, paths[name])
                print(*report.cell_lines(results["cells"][-1], width), sep="\n", flush=True)
            print(*report.summary_lines(results), sep="\n", flush=True)
    return list(paths.values())


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    try:
        reports = {path: report.load(path) for path in options.redraw or run(options)}
        for path, results in reports.items():
            if options.redraw:
                print(report.as_text(results))
            if not (options.quick or options.no_charts):
                from .charts import draw  # Late, since matplotlib takes seconds to load.

                draw(results, path.with_suffix(".png"))
    except (WorkerError, ValueError, OSError, re.error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(any(report.failures(cell) for r in reports.values() for cell in r["cells"]))


if __name__ == "__main__":
    sys.exit(main())
