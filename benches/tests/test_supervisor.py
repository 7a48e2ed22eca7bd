"""Workers import this file, so it imports nothing slow."""

import os
import time

import pytest

from side_by_side.supervisor import WorkerError, supervise


def work(jobs):
    if jobs[0] == "cannot start":
        raise RuntimeError("no GPU")
    yield {"card": "a card"}
    for job in jobs:
        if job == "raise":
            raise RuntimeError("a fault")
        if job == "die":
            os._exit(1)
        if job == "hang":
            time.sleep(60)
        yield {"job": job}


def outcomes(jobs, restarts):
    return [
        str(outcome) if isinstance(outcome, WorkerError) else outcome["job"]
        for _, outcome in supervise(work, jobs, timeout_s=2, restarts=restarts)
    ]


def test_a_failure_costs_only_its_own_job():
    assert outcomes(["a", "raise", "b", "die", "hang", "c"], restarts=3) == [
        "a",
        "RuntimeError: a fault",
        "b",
        "the measuring process died",
        "no result within 2 s",
        "c",
    ]


def test_restarts_are_limited():
    assert outcomes(["raise", "a"], restarts=0)[1] == "not run, after too many failures"


def test_a_worker_that_cannot_start_ends_the_run():
    with pytest.raises(WorkerError, match="no GPU"):
        outcomes(["cannot start"], restarts=3)
