"""Runs the measurements in another process, and replaces it if it fails.

A kernel that faults spoils its process's CUDA context, and one that hangs never returns. Either
costs only the cell that it happened in.
"""

import multiprocessing
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from .report import Record

START_TIMEOUT_S = 120

Work = Callable[[list[Any]], Iterator[Record]]


class WorkerError(Exception):
    """The worker raised an exception, died, or took too long."""


def supervise(
    work: Work, jobs: list[Any], timeout_s: float, restarts: int
) -> Generator[tuple[Record, Record | WorkerError], None, None]:
    """Yields, for each job, the machine and either its result or what went wrong.

    `work(jobs)` must yield the machine, then one result for each job. If it cannot yield even the
    machine, this raises `WorkerError`.
    """
    done = 0
    for _ in range(restarts + 1):
        with _worker(work, jobs[done:]) as pipe:
            machine = _receive(pipe, START_TIMEOUT_S)
            try:
                while done < len(jobs):
                    done += 1
                    yield machine, _receive(pipe, timeout_s)
            except WorkerError as error:
                yield machine, error
        if done == len(jobs):
            return
    for _ in jobs[done:]:
        yield machine, WorkerError("not run, after too many failures")


@contextmanager
def _worker(work: Work, jobs: list[Any]) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    # No daemon, since those may not start processes.
    process = context.Process(target=_serve, args=(work, jobs, sender))
    process.start()
    sender.close()
    try:
        yield receiver
    finally:
        process.kill()
        process.join()


def _serve(work: Work, jobs: list[Any], pipe: Connection) -> None:
    try:
        for record in work(jobs):
            pipe.send(record)
    except Exception as error:
        pipe.send(WorkerError(f"{type(error).__name__}: {error}"))


def _receive(pipe: Connection, timeout_s: float) -> Record:
    if not pipe.poll(timeout_s):
        raise WorkerError(f"no result within {timeout_s:g} s")
    try:
        message: Record | WorkerError = pipe.recv()
    except EOFError:
        raise WorkerError("the measuring process died") from None
    if isinstance(message, WorkerError):
        raise message
    return message
