"""A wrong call raises on every rank and leaves the group usable; a dead rank hangs nobody."""

import os
import re
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from flashcore import distributed
from oracle import integers, normal, qkv
from ranks import Processes, on_ranks


def packed(*starts):
    return {"cu_seqlens_q": integers(starts), "cu_seqlens_k": integers(starts)}


def shares(tokens=4, heads=3, **sizes):
    return dict(zip("qkv", qkv(1, tokens, tokens, heads, 1, **sizes), strict=True))


ON_ONE_RANK = {
    r"ValueError.*q is .*\(1, 4, 3, 64\).* on rank 0, but .*\(1, 6, 3, 64\).* on rank 1": (
        lambda: shares(6)
    ),
    r"disagree: q is \(torch.float16": lambda: shares(dtype=torch.bfloat16),
    "causal is not given on rank 0, but True on rank 1": lambda: {"causal": True},
    "method is 'ring' on rank 0, but 'ulysses'": lambda: {"method": "ulysses"},
    "return_lse is False": lambda: {"return_lse": True},
    "k.requires_grad is False": lambda: {"k": shares()["k"].requires_grad_()},
    "disagree: cu_seqlens_q": lambda: packed(0, 5, 12),
    "TypeError: on rank 1: v must be a torch.Tensor": lambda: {"v": None},
    "TypeError: on rank 1: k is torch.float32": lambda: {"k": shares()["k"].float()},
    "TypeError: on rank 1: unexpected keyword 'casual'": lambda: {"casual": True},
    "on rank 1: .*softcap": lambda: {"softcap": -1.0},
}
ON_ALL_RANKS = {
    "15 tokens.* multiple of 6: pad it to 18": lambda: shares(5),
    "cannot deal 4 query heads to 3 ranks": lambda: shares(heads=4) | {"method": "ulysses"},
    'method must be "ring" or "ulysses"': lambda: {"method": "star"},
    "NotImplementedError.*dropout": lambda: {"dropout": 0.1},
    "NotImplementedError.*alibi_slopes": lambda: {"alibi_slopes": normal(3).float()},
    "as many queries as keys, not 2 and 4": lambda: {"q": shares(2)["q"], "causal": True},
    r"tokens are \(1, 4\), but v's are \(1, 6\)": lambda: {"v": shares(6)["v"]},
    "must rise from 0 to 12": lambda: packed(0, 4),
    "must rise from 0": lambda: packed(0, 7, 5, 12),
    "two equal vectors": lambda: packed(0, 12) | {"cu_seqlens_k": integers([0, 6, 12])},
}


def error_of(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def wrong_call(group, message):
    is_wrong = message in ON_ALL_RANKS or dist.get_rank(group) == 1
    change = (ON_ONE_RANK | ON_ALL_RANKS)[message]() if is_wrong else {}
    return error_of(distributed.attention, group=group, **shares() | change)


def right_call(group):
    return error_of(distributed.attention, group=group, **shares())


@pytest.mark.parametrize("message", ON_ONE_RANK | ON_ALL_RANKS)
def test_every_rank_raises(message):
    errors = on_ranks(3, wrong_call, message)
    assert len(set(errors)) == 1
    assert re.search(message, errors[0])
    assert on_ranks(3, right_call) == ["no error"] * 3


def wrong_layouts(group):
    return (
        error_of(distributed.shard, normal(1, 9), group=group),
        error_of(distributed.shard, normal(1, 9), group=group, method="ulysses"),
        error_of(distributed.unshard, normal(1, 2 + 2 * dist.get_rank(group)), group=group),
    )


def test_wrong_layouts():
    for ring, ulysses, uneven in on_ranks(2, wrong_layouts):
        assert ring.endswith("a multiple of 4: pad it to 12")
        assert ulysses.endswith("a multiple of 2: pad it to 10")
        assert "the ranks disagree: x" in uneven


TIMEOUT_S = 3


def losing_a_rank(_, method, transfers):
    """Rank 1 exits when it is about to start one transfer more than `transfers`."""

    def train(group):
        q, k, v = (x.requires_grad_() for x in shares().values())
        distributed.attention(q, k, v, group=group, method=method).sum().backward()
        distributed.attention(q, k, v, group=group, method=method)

    def dying(*arguments, **keywords):
        if dist.get_rank() == 1 and counted.call_count > transfers:
            os._exit(1)
        return send(*arguments, **keywords)

    train(None)
    hasty, send = dist.new_group(timeout=timedelta(seconds=TIMEOUT_S)), dist.all_to_all_single
    dist.barrier()
    with mock.patch.object(dist, "all_to_all_single", side_effect=dying) as counted:
        start = time.monotonic()
        return error_of(train, hasty), time.monotonic() - start


@pytest.mark.parametrize(("method", "transfers"), [("ring", 2), ("ring", 6), ("ulysses", 5)])
def test_a_dead_rank_ends_the_others_call(method, transfers):
    processes = Processes(3)
    try:
        first, dead, last = processes.run(3, losing_a_rank, method, transfers)
    finally:
        processes.close()
    assert dead == "died"
    for error, seconds in (first, last):
        assert re.search("(?i)timed out|connection", error)
        # The default group's timeout is 60 s.
        assert seconds < 10 * TIMEOUT_S
