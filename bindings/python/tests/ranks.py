"""Processes that form a group over loopback, and run the functions that a test sends them."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from flashcore import _hooks

PATIENCE_S = 120
# Each process is forked from one that has imported these, and has not opened a GPU.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pytest", "torch.distributed.tensor", "torch._dynamo"])


class Processes:
    def __init__(self, count, backend="gloo"):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = CONTEXT.Pipe()
            arguments = theirs, backend, f"file://{self.folder.name}/store", rank, count
            self.processes.append(CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, count, function, *arguments, **keywords):
        """What `function(group, ...)` returns on each of the last `count` ranks, or "died"."""
        pipes = self.pipes[-count:]
        for pipe in pipes:
            pipe.send((count, function, arguments, keywords))
        replies = [_reply(pipe) for pipe in pipes]
        failures = [failure for _, failure in replies if failure]
        assert not failures, "\n".join(failures)
        return [result for result, _ in replies]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def on_ranks(count, function, *arguments, **keywords):
    """Runs in a group of 2, 3 or 4. The smaller ones number their ranks unlike the world."""
    try:
        results = _shared().run(count, function, *arguments, **keywords)
        assert "died" not in results
    except AssertionError:
        # Some may be left inside a collective.
        _shared().close()
        _shared.cache_clear()
        raise
    return results


@functools.cache
def _shared():
    processes = Processes(4)
    atexit.register(processes.close)
    return processes


def _reply(pipe):
    if not pipe.poll(PATIENCE_S):
        return None, "a rank hangs"
    try:
        return pipe.recv()
    except EOFError:
        return "died", None


def _serve(pipe, backend, store, rank, count):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=PATIENCE_S / 2)
    dist.init_process_group(backend, store, timeout, count, rank)
    groups = {size: dist.new_group(range(count - size, count), timeout) for size in range(2, count)}
    with contextlib.nullcontext() if torch.cuda.is_available() else _hooks.simulating():
        while True:
            size, function, arguments, keywords = pipe.recv()
            torch.manual_seed(0)
            try:
                pipe.send((function(groups.get(size), *arguments, **keywords), None))
            except BaseException:
                pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))
