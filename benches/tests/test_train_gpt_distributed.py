"""The distributed example under torchrun, on a model small enough for the simulator."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

import train_gpt_distributed as example
from flashcore import _hooks


def test_the_loss_follows_that_of_one_process(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [*torchrun, *loopback, __file__, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=600)
    report = json.loads((tmp_path / "gpt_distributed.json").read_text())
    assert (report["ranks"], report["passed"]) == (2, True)
    for method in example.METHODS:
        assert report["losses"][method][-1] < 0.8 * report["losses"][method][0]
        assert report["largest_gap"][method] < 0.002


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = example.Config(steps=20, batch=1, seq=32, layers=1, heads=2, learning_rate=1e-2)
    dist.init_process_group("gloo")
    with _hooks.simulating() if device == "cpu" else nullcontext():
        example.compare(config, device, Path(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()
