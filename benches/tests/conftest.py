"""Without a GPU, the simulator runs the kernels, and stand-ins take the place of CUDA graphs."""

import contextlib
from functools import partial

import pytest
import torch

from flashcore import _hooks
from side_by_side import contenders, timing, worker
from side_by_side.heat import Heat

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class RecordedGraph:
    """Keeps the last output of a capture, and restores it on a replay."""

    def replay(self):
        for tensor, values in zip(self.out, self.values, strict=True):
            tensor.copy_(values)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(timing, "MOST_CALLS_IN_GRAPH", 2)
    monkeypatch.setattr(timing, "EAGER_CALLS", 1)
    if DEVICE.type == "cuda":
        yield DEVICE
        return
    outputs, make_call = [], contenders.make_call

    def remembering(call):
        outputs.append(call())
        return outputs[-1]

    @contextlib.contextmanager
    def capture(graph, stream):
        yield
        graph.out, graph.values = outputs[-1], [tensor.clone() for tensor in outputs[-1]]

    monkeypatch.setattr(
        contenders, "make_call", lambda *given: partial(remembering, make_call(*given))
    )
    monkeypatch.setattr(timing, "_device_us", lambda run: (run(), 10.0)[1])
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(timing, "capture_stream", lambda: None)
    monkeypatch.setattr(timing, "with_extra_bytes", lambda call: (call(), 4096))
    with _hooks.simulating():
        yield DEVICE


@pytest.fixture
def measure(device):
    def results(*racing, method="graph", l2_bytes=1):
        return worker.measure(list(racing), Heat(method, device, l2_bytes), rounds=1)

    return results
