"""The tests run on the GPU where there is one, and otherwise on CPU tensors in the simulator."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from flashcore import _hooks


@pytest.fixture(scope="session", autouse=True)
def _somewhere_to_run():
    if torch.cuda.is_available():
        yield
    else:
        torch.set_num_threads(1)
        with _hooks.simulating():
            yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["direct", "operator"])
def _either_way(request):
    with nullcontext() if request.param == "direct" else FlopCounterMode(display=False):
        yield
