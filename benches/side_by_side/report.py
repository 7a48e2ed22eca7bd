"""The stored results of a suite, and their summary as text."""

import datetime
import json
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from .cells import OURS, Cell, Suite

FORMAT = "flashcore-side-by-side"
VERSION = 1
BEST_PEER = "best peer"
MOST_STORED_LENGTHS = 256

UNITS = {"tflops": "TFLOP/s", "terabytes_per_s": "TB/s", "us": "µs", "extra_mib": "MiB"}
RATES = ("tflops", "terabytes_per_s")

Record = dict[str, Any]


def new_report(name: str, suite: Suite, machine: Record, rounds: int) -> Record:
    return {
        "format": FORMAT,
        "version": VERSION,
        "suite": name,
        "title": suite.title,
        "method": suite.method,
        "rounds": rounds,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "machine": machine,
        "summary": [],
        **({"summary_by_panel": {}} if suite.is_survey else {}),
        "cells": [],
    }


def add_cell(report: Record, cell: Cell, outcome: Record | Exception) -> None:
    """Adds a cell's results, or the failure that prevented them, and updates the summary."""
    stored: Record = {"panel": cell.panel, "label": cell.label, "metric": cell.metric}
    stored["problem"] = {key: _brief(value) for key, value in vars(cell.problem).items() if value}
    if cell.shows_memory:
        stored["shows_memory"] = True
    if isinstance(outcome, Exception):
        stored |= {"results": {}, "failed": str(outcome)}
    else:
        stored["results"] = outcome
        _add_speedups(stored)
    report["cells"].append(stored)
    report["summary"] = _summarise(report["cells"])
    if "summary_by_panel" in report:
        panel = [each for each in report["cells"] if each["panel"] == cell.panel]
        report["summary_by_panel"][cell.panel] = _summarise(panel)


def _brief(value: object) -> object:
    if isinstance(value, tuple) and len(value) > MOST_STORED_LENGTHS:
        return {"count": len(value), "least": min(value), "most": max(value)}
    return value


def save(report: Record, path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(report, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    partial.replace(path)


def load(path: Path) -> Record:
    try:
        report = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by this script")
    if report.get("version") != VERSION:
        raise ValueError(f"{path} has version {report.get('version')}; this script reads {VERSION}")
    return report


def figures(cell: Record) -> dict[str, float]:
    """The cell's metric for each contender that ran and passed its check."""
    metric, results = cell["metric"], cell["results"].items()
    return {name: r[metric] for name, r in results if metric in r and "failed" not in r}


def failures(cell: Record) -> list[str]:
    own = [cell["failed"]] if "failed" in cell else []
    return own + [f"{name}: {r['failed']}" for name, r in cell["results"].items() if "failed" in r]


def refusal(cell: Record) -> str | None:
    """Why FlashCore refused the cell's problem, if it did."""
    reason: str | None = cell["results"].get(OURS, {}).get("refused")
    return reason


def _add_speedups(cell: Record) -> None:
    """Everyone's ratio to its `against`, and FlashCore's to each peer and to the best of them."""
    if cell["metric"] == "extra_mib":
        return
    results, is_rate = cell["results"], cell["metric"] in RATES
    speeds = {name: figure if is_rate else 1 / figure for name, figure in figures(cell).items()}
    for name, speed in speeds.items():
        against = results[name]["against"]
        if against in speeds and against != name:
            results[name]["speedup"] = speed / speeds[against]
    peers = [name for name in results if results[name].get("peer")]
    ratios = {name: speeds[OURS] / speeds[name] for name in peers if {OURS, name} <= speeds.keys()}
    if ratios and len(peers) > 1:
        cell["best_peer"] = min(ratios, key=ratios.__getitem__)
        results[OURS]["speedups"] = {BEST_PEER: ratios[cell["best_peer"]], **ratios}


def _summarise(cells: list[Record]) -> list[Record]:
    speedups: dict[tuple[str, str], dict[str, float]] = {}
    for cell in cells:
        for name, result in cell["results"].items():
            own = {result["against"]: result["speedup"]} if "speedup" in result else {}
            for against, speedup in (result.get("speedups", {}) | own).items():
                speedups.setdefault((name, against), {})[_name(cell)] = speedup
    return [
        {
            "contender": name,
            "against": against,
            "cells": len(by_cell),
            "geometric_mean": statistics.geometric_mean(by_cell.values()),
            "worst": min(by_cell.values()),
            "worst_cell": min(by_cell, key=by_cell.__getitem__),
        }
        for (name, against), by_cell in speedups.items()
    ]


def _name(cell: Record) -> str:
    return f"{cell['panel']}, {cell['label']}"


def short(figure: float) -> str:
    """About three significant digits, and no exponent."""
    return f"{figure:.{0 if figure >= 100 else 1 if figure >= 10 else 2}f}"


def heading(report: Record) -> str:
    machine = report["machine"]
    absent = "".join(f"; no {peer} ({why})" for peer, why in machine.get("absent", {}).items())
    return f"\n{report['suite']}: {report['title']}; {machine['card']}{absent}"


def cell_lines(cell: Record, name_width: int) -> list[str]:
    """One row for the cell, then one for each forced kernel, fastest first, and each failure."""
    measured, results = figures(cell), cell["results"]

    def column(name: str) -> str:
        result = results[name]
        figure = short(measured[name]) if name in measured else "-"
        speedup = f" {result['speedup']:.2f}×" if "speedup" in result else ""
        shows_memory = cell.get("shows_memory") and name in measured
        memory = f" (+{result['extra_over_inputs']:.1f} QKV)" if shows_memory else ""
        return f"{name} {figure:>4}{speedup}{memory}"

    forced = [name for name in results if results[name].get("forced")]
    row = "  ".join(column(name) for name in results if name not in forced)
    if "best_peer" in cell:
        row += f"  | {results[OURS]['speedups'][BEST_PEER]:.2f}× {cell['best_peer']}"
    ranked = sorted(
        measured.keys() & forced, key=measured.__getitem__, reverse=cell["metric"] in RATES
    )
    return [
        f"{_name(cell):<{name_width}} {UNITS[cell['metric']]:>7}  {row}",
        *(f"    {column(name)}" for name in ranked),
        *([f"    REFUSED {refusal(cell)}"] if refusal(cell) else []),
        *(f"    FAILED {failure.splitlines()[0]}" for failure in failures(cell)),
    ]


def _summary_line(row: Record) -> str:
    return (
        f"{row['contender']} against {row['against']}: {row['geometric_mean']:.3f}× as a geometric "
        f"mean of {row['cells']}; worst {row['worst']:.3f}× ({row['worst_cell']})"
    )


def summary_lines(report: Record) -> list[str]:
    lines = [_summary_line(row) for row in report["summary"]]
    for panel, rows in report.get("summary_by_panel", {}).items():
        lines += [f"{panel}: {_summary_line(row)}" for row in rows]
    if refused := sum(refusal(cell) is not None for cell in report["cells"]):
        lines.append(f"{OURS} refused {refused} of {len(report['cells'])} cells")
    spent = Counter[str]()
    for cell in report["cells"]:
        for result in cell["results"].values():
            spent.update(result.get("seconds", {}))
    if spent:
        lines.append(", ".join(f"{seconds:.1f} s {phase}" for phase, seconds in spent.items()))
    return lines


def as_text(report: Record) -> str:
    width = max(len(_name(cell)) for cell in report["cells"])
    rows = [line for cell in report["cells"] for line in cell_lines(cell, width)]
    return "\n".join([heading(report), *rows, *summary_lines(report)])
