"""Lets another build of the package race, from a process of its own.

Two builds cannot share a process, since both would register the same operators with PyTorch.
"""

import multiprocessing
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from .cells import Contender
from .report import Record


class OtherBuild:
    """Stands for a `Heat` with the `flashcore` of `folder`. Its process ends with this one."""

    def __init__(self, folder: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        context.Process(target=_serve, args=(folder, theirs), daemon=True).start()
        theirs.close()

    def begin(self, method: str) -> None:
        self._ask("begin", method)

    def enter(self, contender: Contender) -> bool:
        return bool(self._ask("enter", contender))

    def sample(self, name: str) -> float:
        return float(self._ask("sample", name))

    def result(self, contender: Contender, median: float | None) -> Record:
        return dict(self._ask("result", contender, median))

    def _ask(self, *request: object) -> Any:
        try:
            self._pipe.send(request)
            return self._pipe.recv()
        except (EOFError, OSError):
            raise RuntimeError("the other build's process died") from None


def _serve(folder: str, pipe: Connection) -> None:
    sys.path.insert(0, folder)
    from .heat import on_gpu

    with suppress(EOFError):
        while True:
            request, *arguments = pipe.recv()
            if request == "begin":
                heat, answer = on_gpu(*arguments), None
            else:
                answer = getattr(heat, request)(*arguments)
            pipe.send(answer)
