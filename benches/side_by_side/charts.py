"""Draws a report as bars: a panel for each group of cells, and a colour for each contender."""

import math
from itertools import cycle
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .cells import OURS
from .report import BEST_PEER, RATES, UNITS, Record, failures, figures, refusal, short

# FlashCore is warm, and the peers are cool.
STYLES = {
    OURS: ("FlashCore", "#d9480f"),
    "bf16": ("FlashCore, bf16", "#ffa94d"),
    "paged": ("FlashCore, pages of 16", "#ffa94d"),
    "sdpa": ("FlashCore, by PyTorch's signature", "#ffa94d"),
    "attention": ("flashcore.attention", "#ffd8a8"),
    "pages-of-1": ("FlashCore, pages of 1", "#ffa94d"),
    "any-order": ("FlashCore, not deterministic", "#ffa94d"),
    "other-build": ("FlashCore, the other build", "#ffd8a8"),
    "dense": ("FlashCore, dense 8×4096", "#ffa94d"),
    "no-window": ("FlashCore, no window", "#ffd8a8"),
    "plain": ("FlashCore, plain causal", "#ffd8a8"),
    "sm_80": ("FlashCore, Ampere kernels", "#ffd8a8"),
    "cudnn": ("cuDNN", "#34506b"),
    "pytorch": ("PyTorch's default", "#34506b"),
    "flex": ("FlexAttention, Triton", "#7f9bb5"),
    "flex-fa4": ("FlexAttention on FlashAttention-4", "#15aabf"),
    "fa3": ("FlashAttention-3", "#1c7ed6"),
    "fa4": ("FlashAttention-4", "#15aabf"),
    "flash": ("FlashAttention-2", "#7f9bb5"),
    "efficient": ("memory-efficient", "#c5d2de"),
}
SPARE_COLOURS = ("#2b8a3e", "#862e9c", "#0c8599", "#a61e4d", "#94d82d", "#da77f2", "#66d9e8")
MUTED = "#5c636a"

Styles = dict[str, tuple[str, str]]


def draw(report: Record, path: Path) -> None:
    panels: dict[str, list[Record]] = {}
    for cell in report["cells"]:
        panels.setdefault(cell["panel"], []).append(cell)
    columns = 3 if len(panels) > 4 else min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(12 if columns > 1 else 9, 1.6 + 2.9 * rows), layout="constrained")
    styles = _styles(report)
    for index, (title, cells) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(title, fontsize=11)
        if "summary_by_panel" in report:
            _draw_ratios(axes, cells)
        else:
            _draw_panel(axes, cells, styles, _tallest(report, cells[0]["metric"]))

    patches = [Patch(color=colour, label=label) for label, colour in styles.values()]
    if patches:
        figure.legend(handles=patches, loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(f"{report['title']}\n{_subtitle(report, styles)}", fontsize=12, linespacing=1.6)
    figure.savefig(path, dpi=130)


def _styles(report: Record) -> Styles:
    spare = cycle(SPARE_COLOURS)
    names = dict.fromkeys(name for cell in report["cells"] for name in figures(cell))
    return {name: STYLES.get(name) or (name, next(spare)) for name in names}


def _tallest(report: Record, metric: str) -> float:
    """Panels with the same metric share a scale."""
    cells = [cell for cell in report["cells"] if cell["metric"] == metric]
    return max((value for cell in cells for value in figures(cell).values()), default=0) or 1


def _subtitle(report: Record, styles: Styles) -> str:
    machine = report["machine"]
    setting = f"{machine['card']}, PyTorch {machine['pytorch']}"
    names = {BEST_PEER: "the best peer"} | {name: label for name, (label, _) in styles.items()}
    ours = [row for row in report["summary"] if row["contender"] == OURS]
    ours = [row for row in ours if row["against"] == BEST_PEER] or ours
    if len(ours) != 1:
        return setting
    mean, against = ours[0]["geometric_mean"], names[ours[0]["against"]]
    return f"{mean:.2f}× as fast as {against} (geometric mean); {setting}"


def _draw_panel(axes: Axes, cells: list[Record], styles: Styles, tallest: float) -> None:
    width = 0.84 / max(2, *(len(figures(cell)) for cell in cells))
    for position, cell in enumerate(cells):
        measured = figures(cell)
        for slot, (name, value) in enumerate(measured.items()):
            centre = position + (slot - (len(measured) - 1) / 2) * width
            bar = axes.bar(centre, value, width * 0.92, color=styles[name][1])
            axes.bar_label(bar, [short(value)], padding=2, fontsize=7, color=MUTED)
        _annotate(axes, position, cell, tallest)

    metric = cells[0]["metric"]
    axes.set_xticks(range(len(cells)), [cell["label"].replace(", ", "\n") for cell in cells])
    axes.set_ylabel(
        f"{UNITS[metric]} ({'higher' if metric in RATES else 'lower'} is better)", fontsize=9
    )
    axes.set(xlim=(-0.55, len(cells) - 0.45), ylim=(0, tallest * 1.22), axisbelow=True)
    axes.tick_params(length=0, labelsize=9)
    axes.grid(axis="y", color="#e9ecef")
    axes.spines[["top", "right", "left"]].set_visible(False)


def _draw_ratios(axes: Axes, cells: list[Record]) -> None:
    """FlashCore's speed-ups from worst to best, around a line for its peer."""
    speedups = (cell["results"].get(OURS, {}).get("speedup") for cell in cells)
    ratios = sorted(filter(None, speedups))
    axes.plot(ratios, ".", color=STYLES[OURS][1])
    axes.axhline(1, color=STYLES["pytorch"][1])
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.set(xlabel="shapes, by FlashCore's speed-up", xticks=[], axisbelow=True)
    axes.grid(axis="y", color="#e9ecef")
    axes.spines[["top", "right"]].set_visible(False)


def _annotate(axes: Axes, position: int, cell: Record, tallest: float) -> None:
    """Writes FlashCore's speed-up above a cell's bars, and says if something failed."""
    ours = cell["results"].get(OURS, {})
    speedup = ours["speedups"][BEST_PEER] if "best_peer" in cell else ours.get("speedup")
    notes = [f"{speedup:.2f}×"] if speedup else []
    if failures(cell):
        notes.append("(a failure)")
    if refusal(cell):
        notes.append("(refused)")
    height = max(figures(cell).values(), default=0) + 0.09 * tallest
    axes.text(position, height, " ".join(notes), ha="center", weight="bold", color=STYLES[OURS][1])
