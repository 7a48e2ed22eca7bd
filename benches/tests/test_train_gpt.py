"""The training example, on a model small enough for the simulator."""

from contextlib import nullcontext

import torch

import train_gpt
from flashcore import _hooks


def test_the_loss_follows_pytorchs(tmp_path):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = train_gpt.Config(steps=20, batch=2, seq=32, layers=1, heads=1, learning_rate=1e-2)
    with _hooks.simulating() if device == "cpu" else nullcontext():
        report = train_gpt.compare(config, device)
    losses, gap = report["losses"]["FlashCore"], report["largest_gap"]
    assert report["passed"]
    assert losses[-1] < 0.8 * losses[0]
    assert gap["FlashCore"] < gap["no dQ and dK"] / 3
    train_gpt.plot(report, tmp_path / "gpt.png")
    assert (tmp_path / "gpt.png").read_bytes().startswith(b"\x89PNG")
