"""The calls and the checks of the FP8 suites."""

import operator
from dataclasses import replace

import pytest

from side_by_side import contenders
from side_by_side.cells import Contender
from side_by_side.inputs import make_inputs
from side_by_side.problem import Problem
from side_by_side.score_checking import reference_for
from side_by_side.suites import SUITES

DENSE = Problem(batch=2, seq=48, heads=2, kv_heads=1, dim=64, causal=True, dtype="bf16")
STEP = replace(DENSE, batch=1, packed_lengths=(3, 36, 9), query_lengths=(3, 7, 1), page_rows=16)


@pytest.mark.parametrize(
    "problem",
    [replace(STEP, fp8="cache"), replace(STEP, fp8="all"), replace(DENSE, fp8="quantize")],
    ids=lambda problem: problem.fp8,
)
def test_the_check_passes_the_call_and_catches_a_wrong_scale(device, problem):
    (inputs, *_) = make_inputs(problem, device, l2_bytes=1)
    ours, reference = Contender("ours", problem), reference_for(problem, inputs)
    out = contenders.in_layout_of_q(ours, *contenders.make_call(ours, inputs)())
    assert operator.le(*reference.judge(out))
    assert operator.gt(*reference.judge(out * 1.05))


def test_decodes_read_as_many_bytes_as_their_baseline():
    for cell in SUITES["fp8-decode"].cells:
        racing = (cell.problem, *(contender.problem for contender in cell.beside))
        assert {problem.cache_bytes for problem in racing} == {cell.baseline.problem.cache_bytes}
