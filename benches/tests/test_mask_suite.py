"""The masks of the `masks` suite, and its checks of a learned bias and of dropout."""

import operator
from dataclasses import replace

import pytest
import torch

from side_by_side import contenders, mask_building, mask_mods, patterns
from side_by_side.cells import Contender
from side_by_side.inputs import make_inputs
from side_by_side.mask_cells import PATTERNS
from side_by_side.problem import Problem
from side_by_side.score_checking import reference_for

CPU = torch.device("cpu")
TRAINING = Problem(batch=3, seq=96, heads=2, kv_heads=2, dim=32, training=True)


def gradients(problem, inputs):
    peer = Contender("peer", problem, "pytorch")
    return [contenders.in_layout_of_q(peer, x) for x in contenders.make_call(peer, inputs)()]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_work_counted_is_what_the_mask_keeps(pattern):
    kept = mask_mods.dense(pattern, 1024, CPU).sum().item()
    assert patterns.kept_scores(pattern, 1024) == pytest.approx(kept, rel=0.01)


def test_the_check_catches_a_wrong_gradient_of_the_bias():
    problem = replace(TRAINING, modifier="bias")
    (inputs,) = make_inputs(problem, CPU, l2_bytes=0)
    reference = reference_for(problem, inputs)
    *others, dbias = gradients(problem, inputs)
    assert operator.le(*reference.judge(*others, dbias))
    assert operator.gt(*reference.judge(*others, dbias / problem.batch))


@pytest.mark.parametrize("dropout", [0.0, 0.05, 0.1, 0.2])
def test_the_check_catches_a_wrong_rate_of_dropout(dropout):
    torch.manual_seed(0)
    problem = replace(TRAINING, dropout=0.1)
    (inputs,) = make_inputs(problem, CPU, l2_bytes=0)
    results = gradients(replace(problem, dropout=dropout), inputs)
    assert operator.le(*reference_for(problem, inputs).judge(*results)) == (dropout == 0.1)


def test_timed_masks_are_checked_against_their_mask_mod(device, monkeypatch):
    monkeypatch.setattr(mask_building, "STRIP", 128)
    mask = mask_building.builders("prefix", 140, device)["make_block_mask of its result"]()
    assert mask_building.is_right(mask, "prefix")
    assert not mask_building.is_right(mask, "documents")
