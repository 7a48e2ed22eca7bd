"""`python -m flashcore.precompile`."""

import os
import subprocess
import sys

import pytest

from flashcore import _devices, precompile
from oracle import DEVICE, needs_gpu

CALL = """
import sys, torch, flashcore
q = torch.randn(1, 256, 2, 64, device="cuda", dtype=torch.float16)
flashcore.attention(q, q, q, kernel=sys.argv[1]).sum().item()
"""


@pytest.fixture(autouse=True)
def _the_simulator_counts_as_a_gpu(monkeypatch):
    if DEVICE != "cuda":
        monkeypatch.setitem(_devices.opened, 0, _devices.opened[_devices.CPU])


def python(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)


def test_patterns_choose_among_the_kernels_of_both_passes(capsys):
    assert precompile._main(["--list", "ampere*_bf16_d64_*", "combine_f16*"]) == 0
    kinds = {name.split("_")[1] for name in capsys.readouterr().out.split()}
    assert kinds == {"bf16", "backward", "f16"}
    assert precompile._main(["*bf16*", "volta*"]) == 2
    assert "no kernel matches volta*" in capsys.readouterr().err


@needs_gpu
def test_a_later_process_finds_its_kernel_in_the_cache(tmp_path):
    name = next(name for name in _devices.opened[0].kernel_names() if "_f16_d64_" in name)
    cache = {"CUDA_CACHE_PATH": str(tmp_path)}
    result = python("-m", "flashcore.precompile", name, **cache)
    assert result.returncode == 0, result.stderr
    filled = precompile._entries(tmp_path).keys()
    assert filled
    assert python("-c", CALL, name, **cache).returncode == 0
    assert precompile._entries(tmp_path).keys() == filled


@needs_gpu
def test_a_cache_that_keeps_nothing_is_an_error(tmp_path):
    cache = {"CUDA_CACHE_PATH": str(tmp_path), "CUDA_CACHE_DISABLE": "1"}
    result = python("-m", "flashcore.precompile", "combine_f16*", **cache)
    assert result.returncode == 2
    assert b"has not kept" in result.stderr
