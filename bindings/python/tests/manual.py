"""The pages of the manual, and their examples."""

import re
from pathlib import Path

import torch

from oracle import DEVICE

CHECKOUT = Path(__file__, "../../../..").resolve()
FENCE = re.compile(r"^```(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ON_THE_CPU = {'"cuda"': '"cpu"', '"nccl"': '"gloo"'}


def pages():
    """Their paths in the checkout. A copy of the tests that is elsewhere has none."""
    if not (CHECKOUT / "kernels-gpu").exists():
        return []
    patterns = "*.md", "docs/**/*.md", "bindings/*/README.md", "evidence/**/*.md"
    return sorted(str(path.relative_to(CHECKOUT)) for p in patterns for path in CHECKOUT.glob(p))


def examples(page):
    """The Python blocks, each after blank lines, so that a traceback names the page's line."""
    text = (CHECKOUT / page).read_text()
    blocks = [block for block in FENCE.finditer(text) if block[1] == "python"]
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def run_examples(page, replacements=None):
    """Runs them in order, as one program. Any `out` that they compute must be finite."""
    replacements = (replacements or {}) | (ON_THE_CPU if DEVICE == "cpu" else {})
    names = {}
    for source in examples(page):
        for old, new in replacements.items():
            source = source.replace(old, new)
        exec(compile(source, CHECKOUT / page, "exec"), names)
        if isinstance(out := names.get("out"), torch.Tensor):
            assert out.isfinite().all()
    return names
