"""The suites for wide heads and latent attention."""

from dataclasses import replace

import pytest

from side_by_side.cells import Contender
from side_by_side.inputs import make_inputs
from side_by_side.problem import Problem
from side_by_side.suites import SUITES

LATENT = Problem(1, 40, 8, 1, 576, dtype="bf16", dim_v=512, latent=True)
STEP = replace(LATENT, causal=True, page_rows=64, packed_lengths=(30, 10), query_lengths=(2, 2))


def test_latent_attention_counts_each_key_once_and_only_chosen_scores():
    few, _, _, many, chosen, _ = (cell.problem for cell in SUITES["latent"].cells)
    assert few.cache_bytes == 96 * 6144 * 576 * 2
    assert many.flops == pytest.approx(2 * 64 * 2 * 128 * 8192 * (576 + 512), rel=1e-3)
    assert chosen.flops == 2 * 8192 * 128 * 2048 * (576 + 512)


def test_latent_values_lie_in_the_keys(device):
    (inputs,) = make_inputs(STEP, device, l2_bytes=1)
    assert inputs.v.data_ptr() == inputs.k.data_ptr()
    assert inputs.pages.v.data_ptr() == inputs.pages.k.data_ptr()


@pytest.mark.parametrize(
    "contender",
    [
        Contender("view", STEP),
        Contender("qv", STEP, "qv"),
        Contender("chosen", replace(LATENT, seq=12, chosen_keys=5)),
    ],
    ids=lambda contender: contender.name,
)
def test_latent_calls_are_measured_and_checked(measure, contender):
    result = measure(contender)[contender.name]
    assert not {"failed", "refused"} & result.keys()
    assert 0 < result["error"] <= result["error_bound"] < 0.1
