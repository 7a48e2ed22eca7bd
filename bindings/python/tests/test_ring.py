"""The ring's schedule and sums, for more ranks than there are processes."""

import random
import weakref

import torch

from flashcore.distributed._layout import share_of
from flashcore.distributed._partials import MOST_WAITING, Partials
from flashcore.distributed._schedule import Schedule
from oracle import normal


def visible(queries, keys, left, right, starts):
    age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    seen = ((age <= left) | (left < 0)) & ((-age <= right) | (right < 0))
    if starts is None:
        return seen
    documents = torch.bucketize(torch.arange(keys), torch.tensor(starts), right=True)
    return seen & (documents[:, None] == documents)


def scores_of(schedule, rank):
    """How often a rank computes each score of the whole sequence."""
    tokens = schedule.ranks * schedule.keys
    counts = torch.zeros(tokens, tokens, dtype=torch.int64)

    def positions(owner):
        return share_of(torch.arange(tokens), "ring", owner % schedule.ranks, schedule.ranks, 0)

    for step in schedule.steps(rank):
        borrowed = positions(rank - step.distance)[step.borrowed]
        for block in step.blocks:
            rows, columns = positions(rank)[block.queries], borrowed[block.keys]
            counts[rows[:, None], columns] += visible(
                len(rows), len(columns), *block.window, block.starts
            )
    return counts


def test_every_visible_score_is_computed_once():
    draw = random.Random(0)
    for _ in range(100):
        ranks, share = draw.randint(1, 7), 2 * draw.randint(1, 6)
        tokens = ranks * share
        left, right = (draw.choice([-1, 0, draw.randint(0, tokens), 2**40]) for _ in "lr")
        cuts = sorted(draw.choices(range(tokens + 1), k=draw.randint(0, 6)))
        starts = draw.choice([None, (0, *cuts, tokens)])
        schedule = Schedule(ranks, share, share, left, right, starts)
        counts = sum(scores_of(schedule, rank) for rank in range(ranks))
        assert torch.equal(counts, visible(tokens, tokens, left, right, starts).long()), schedule
        steps = [schedule.steps(rank) for rank in range(ranks)]
        for rank, own in enumerate(steps):
            assert all(
                x.lent == steps[(rank + x.distance) % ranks][x.distance].borrowed for x in own
            )
            diagonal = [
                row for block in own[0].blocks if block.is_diagonal for row in block.queries
            ]
            assert diagonal == list(range(share))


def test_causal_work_is_the_same_in_every_step_and_on_every_rank():
    steps = [step for rank in range(8) for step in Schedule(8, 6, 6, right=0).steps(rank)[1:]]
    assert {tuple(len(x.queries) * len(x.keys) for x in step.blocks) for step in steps} == {(18,)}


def test_a_short_window_borrows_only_the_rows_that_it_reaches():
    steps = Schedule(8, 200, 200, left=10, right=0).steps(3)
    assert [len(step.borrowed) for step in steps[1:]] == [10, 0, 0, 0, 0, 0, 10]


def joined(count):
    """The relative error of `count` parts' result, and the most parts that were ever kept."""
    outs = 1 + normal(count, 1, 8, 2, 64, dtype=torch.bfloat16) / 4
    lses = normal(count, 1, 2, 8, dtype=torch.float32) / 4 + 1000
    outs[:-1, :, 0], lses[:-1, ..., 0] = 0, -torch.inf
    partials, given, kept = Partials(), [], 0
    for index in range(count):
        partials.add((part := outs[index].clone(), lses[index]))
        given.append(weakref.ref(part))
        kept = max(kept, sum(reference() is not None for reference in given))
    out, lse = partials.finish()
    exact = (outs * lses.double().softmax(0).mT[..., None]).sum(0)
    torch.testing.assert_close(lse, lses.double().logsumexp(0).float())
    return ((out - exact).norm() / exact.norm()).item(), kept


def test_neither_error_nor_memory_grows_with_the_ranks():
    (few, _), (many, kept) = joined(8), joined(256)
    assert many < 1.5 * few < torch.finfo(torch.bfloat16).eps
    assert kept == MOST_WAITING
