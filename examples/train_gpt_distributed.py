"""Trains the small GPT with each sequence shared among the ranks, and then on one process.

    torchrun --standalone --nproc-per-node 4 examples/train_gpt_distributed.py

It writes gpt_distributed.json, and exits with 1 if a curve strays from one process's by over 2%.
"""

import argparse
import json
import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import flashcore
from train_gpt import TOLERANCE, Config, Gpt, draw_batches, gaps, train

Method = Literal["ring", "ulysses"]
METHODS: tuple[Method, ...] = ("ring", "ulysses")


class ShardedGpt(Gpt):
    """Every rank gets the same batch, and computes the mean loss of its share of the tokens."""

    def __init__(self, config: Config, method: Method) -> None:
        super().__init__(config, partial(attend, method))
        self.shard = partial(flashcore.distributed.shard, method=method)

    def loss(self, tokens: Tensor, labels: Tensor, rotation: Tensor) -> Tensor:
        return super().loss(self.shard(tokens), self.shard(labels), self.shard(rotation, dim=0))


def attend(method: Method, q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Any:
    return flashcore.distributed.attention(
        q, k, v, method=method, causal=is_causal, heads_first=True
    )


def train_sharded(config: Config, method: Method, batches: Tensor) -> list[float]:
    # The mean of the ranks' gradients is the whole sequence's, as in data parallelism.
    model = ShardedGpt(config, method).to(batches.device)
    losses = train(config, DistributedDataParallel(model, broadcast_buffers=False), batches)
    total = torch.tensor(losses, device=batches.device)
    dist.all_reduce(total)
    return (total / dist.get_world_size()).tolist()


def compare(config: Config, device: str, out: Path) -> bool:
    batches = draw_batches(config, device)
    losses: dict[str, list[float]] = {
        method: train_sharded(config, method, batches) for method in METHODS
    }
    if dist.get_rank() != 0:
        return True
    alone = train(config, Gpt(config, flashcore.scaled_dot_product_attention).to(device), batches)
    largest = {method: max(map(abs, gaps(curve, alone))) for method, curve in losses.items()}
    passed = all(gap <= TOLERANCE for gap in largest.values())
    report = {
        "format": "flashcore-gpt-distributed",
        "version": 1,
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "pytorch": str(torch.__version__),
        "backend": dist.get_backend(),
        "ranks": dist.get_world_size(),
        "gpus": min(dist.get_world_size(), torch.cuda.device_count()),
        "config": asdict(config),
        "passed": passed,
        "largest_gap": largest,
        "losses": {"one process": alone, **losses},
    }
    out.mkdir(parents=True, exist_ok=True)
    (out / "gpt_distributed.json").write_text(json.dumps(report, indent=1) + "\n")
    for method, curve in losses.items():
        print(f"{method:<8} loss {curve[0]:.3f} to {curve[-1]:.3f}, gap {largest[method]:.2%}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", default="nccl", help="gloo lets ranks share a GPU")
    parser.add_argument("--steps", type=int, default=Config.steps)
    parser.add_argument("--out", type=Path, default=Path("evidence"), help="default: evidence")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(options.backend)
    passed = compare(Config(steps=options.steps), "cuda", options.out)
    # A process that ends just after a collective on tensors can abort in gloo's threads.
    dist.barrier()
    dist.destroy_process_group()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
