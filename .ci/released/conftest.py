"""What runs the released programs. They never change; this file may."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from flashcore import _hooks

CHECKOUT = Path(__file__).parents[2]
BUILT = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"


@pytest.fixture(autouse=True)
def _in_the_simulator():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with _hooks.simulating():
        yield


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """The binary says that it is of the released commit, since a search resumes only then."""
    folder = tmp_path_factory.mktemp("bin")
    shutil.copy(os.environ.get("FLASHCORE_BIN", BUILT / "flashcore"), folder / "flashcore")
    (folder / "COMMIT").write_text("64559b3\n")
    return {"flashcore": str(folder / "flashcore"), "cargo xtask": str(BUILT / "xtask")}


@pytest.fixture
def shell(programs, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and requires its exit code."""
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        name = next(name for name in programs if line.startswith(name))
        words = [programs[name], *shlex.split(line.removeprefix(name))]
        finished = subprocess.run(words, capture_output=True, text=True)
        assert finished.returncode == code, f"{line}\n{finished.stdout}{finished.stderr}"
        return finished

    return run
