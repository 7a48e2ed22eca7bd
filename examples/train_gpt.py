"""Trains a small GPT with FlashCore's attention and with PyTorch's, and compares the loss curves.

Every run has the same initial weights and batches. Two controls give the comparison its scale:
PyTorch's unfused attention shows what rounding alone does to a curve, and a run in which Q and K
get no gradient shows what a broken backward pass would do.

The text is the source of Python's standard library, as bytes. It writes gpt.json and gpt.png, and
exits with 1 if FlashCore's curve strays from PyTorch's by more than 2%.
"""

import argparse
import json
import statistics
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashcore

Attention = Callable[..., Tensor]

TOLERANCE = 0.02
AVERAGED_STEPS = 10


@dataclass(frozen=True)
class Config:
    steps: int = 200
    batch: int = 32
    seq: int = 256
    layers: int = 4
    heads: int = 4
    dim: int = 64
    learning_rate: float = 1e-3


class Block(nn.Module):
    def __init__(self, config: Config, attention: Attention) -> None:
        super().__init__()
        width = config.heads * config.dim
        self.heads, self.attention = config.heads, attention
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        out = self.attention(rotate(q, rotation), rotate(k, rotation), v, is_causal=True)
        attended = x + self.project(out.transpose(1, 2).flatten(2))
        result: Tensor = attended + self.mlp(attended)
        return result


class Gpt(nn.Module):
    def __init__(self, config: Config, attention: Attention) -> None:
        super().__init__()
        torch.manual_seed(0)
        width = config.heads * config.dim
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(config, attention) for _ in range(config.layers))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        angles = torch.arange(config.seq).outer(
            1e4 ** -(torch.arange(0, config.dim, 2) / config.dim)
        )
        self.rotation = nn.Buffer(torch.polar(torch.ones_like(angles), angles))

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        return self.loss(tokens[:, :-1], tokens[:, 1:], self.rotation)

    def loss(self, tokens: Tensor, labels: Tensor, rotation: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, rotation)
        return functional.cross_entropy(self.predict(x).flatten(0, 1), labels.flatten())


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(3, (-1, 2)))
    return torch.view_as_real(pairs * rotation).flatten(3).to(x.dtype)


def unfused(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def without_dq_and_dk(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    return functional.scaled_dot_product_attention(q.detach(), k.detach(), v, is_causal=is_causal)


RUNS: dict[str, tuple[Attention, str]] = {
    "PyTorch": (functional.scaled_dot_product_attention, "#34506b"),
    "FlashCore": (flashcore.scaled_dot_product_attention, "#d9480f"),
    "PyTorch, unfused": (unfused, "#7f9bb5"),
    "no dQ and dK": (without_dq_and_dk, "#adb5bd"),
}


def draw_batches(config: Config, device: str) -> Tensor:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, sources)), dtype=torch.uint8)
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(
        len(text) - config.seq, (config.steps, config.batch, 1), generator=generator
    )
    return text[starts + torch.arange(config.seq + 1)].to(device, torch.long)


def train(config: Config, model: nn.Module, batches: Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)
    losses = []
    for tokens in batches:
        with torch.autocast(batches.device.type, torch.bfloat16):
            loss = model(tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        warm_up.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def gaps(losses: list[float], baseline: list[float]) -> list[float]:
    """How far a curve is above the baseline, as a share of it, for each run of steps."""
    spans = [
        slice(start, start + AVERAGED_STEPS) for start in range(0, len(losses), AVERAGED_STEPS)
    ]
    return [statistics.fmean(losses[span]) / statistics.fmean(baseline[span]) - 1 for span in spans]


def compare(config: Config, device: str) -> dict[str, Any]:
    batches = draw_batches(config, device)
    losses = {
        name: train(config, Gpt(config, attention).to(device), batches)
        for name, (attention, _) in RUNS.items()
    }
    every_gap = {name: gaps(curve, losses["PyTorch"]) for name, curve in losses.items()}
    return {
        "format": "flashcore-gpt",
        "version": 1,
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "pytorch": str(torch.__version__),
        "config": asdict(config),
        "passed": all(abs(gap) <= TOLERANCE for gap in every_gap["FlashCore"]),
        "largest_gap": {name: max(map(abs, values)) for name, values in every_gap.items()},
        "losses": losses,
    }


def plot(report: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    curves, apart = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for name, losses in report["losses"].items():
        color, layer = RUNS[name][1], 3 if name == "FlashCore" else 2
        curves.plot(losses, color=color, linewidth=1, zorder=layer, label=name)
        percent = [100 * gap for gap in gaps(losses, report["losses"]["PyTorch"])]
        apart.plot(range(0, len(losses), AVERAGED_STEPS), percent, color=color, zorder=layer)
    curves.set(xlabel="step", ylabel="loss, in nats for each byte")
    apart.set(xlabel="step", ylabel=f"% above PyTorch's loss, over {AVERAGED_STEPS} steps")
    apart.set_yscale("symlog", linthresh=1)
    apart.yaxis.set_major_formatter("{x:g}")
    curves.legend(frameon=False)
    for axes in (curves, apart):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"A small GPT in bf16; {report['device']}, PyTorch {report['pytorch']}")
    figure.savefig(path, dpi=130)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("evidence"), help="default: evidence")
    out = parser.parse_args().out
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    out.mkdir(parents=True, exist_ok=True)
    report = compare(Config(), "cuda")
    (out / "gpt.json").write_text(json.dumps(report, indent=1) + "\n")
    plot(report, out / "gpt.png")
    for name, losses in report["losses"].items():
        gap = report["largest_gap"][name]
        print(
            f"{name:<17} loss {losses[0]:.3f} to {losses[-1]:.3f}, at most {gap:.2%} from PyTorch's"
        )
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
