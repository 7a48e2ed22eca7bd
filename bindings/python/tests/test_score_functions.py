"""Builds the score function of docs/score-functions.md as that page says, and runs both passes."""

import shutil
import subprocess
from functools import partial

import pytest
import torch

import flashcore
from flashcore import _hooks
from manual import CHECKOUT, run_examples
from oracle import assert_gradients, assert_within_bound, gradients, normal, qkv

ROWS = {
    "hopper": ("hopper_f16_d64_128x128_s2_e32", "hopper_backward_f16_d64_128x128_s4_p64_kreg"),
    "ampere": ("ampere_f16_d64_64x128_b3", "ampere_backward_f16_d64_32x32_s1_w2"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not (CHECKOUT / "kernels-gpu").exists() or not shutil.which("cargo"):
        pytest.skip("needs the Rust source")
    out = tmp_path_factory.mktemp("example")
    variants = [f"--variant={row},scores=example" for rows in ROWS.values() for row in rows]
    subprocess.run(
        ["cargo", "xtask", "build-ptx", "--out", out, *variants], cwd=CHECKOUT, check=True
    )
    return str(out)


def test_the_page_shows_the_source_as_it_is(folder):
    source = (CHECKOUT / "kernels-gpu/src/attention/functions/example.rs").read_text()
    page = (CHECKOUT / "docs/score-functions.md").read_text()
    assert source[source.index("pub struct") :] in page


def test_the_example_of_the_page_runs(folder):
    with _hooks.forcing(kernels=folder):
        assert run_examples("docs/score-functions.md")["q"].grad.isfinite().all()


def unfused(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scaled = q @ k.mT * q.shape[-1] ** -0.5
    bound = 2 + torch.arange(q.shape[1], dtype=q.dtype)[:, None, None]
    positions = torch.arange(k.shape[2] - q.shape[2], k.shape[2])
    distance = positions[:, None] - torch.arange(k.shape[2])
    visible = (distance >= -40) & ((distance.abs() <= 16) | (distance % 4 == 0))
    scores = (bound * scaled / (bound + scaled.abs())).masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)


@pytest.mark.parametrize("family", ROWS)
def test_a_new_score_function_gets_both_passes(folder, family):
    forward, backward = (f"{row}_example" for row in ROWS[family])
    attend = partial(
        flashcore.attention, window=(None, 40), kernel=forward, backward_kernel=backward
    )
    inputs, dout = qkv(1, 70, 150, heads=2, kv_heads=1), normal(1, 70, 2, 64)
    with _hooks.forcing(kernels=folder):
        out, actual = attend(*inputs), gradients(attend, inputs, dout)
    exact, rounded = (
        unfused(*(x.to("cpu", dtype) for x in inputs)) for dtype in (torch.float64, torch.float16)
    )
    assert_within_bound(out, exact, rounded)
    assert_gradients(actual, unfused, inputs, dout)


def test_no_call_mixes_it_with_other_scores(folder):
    forward, backward = (f"{row}_example" for row in ROWS["hopper"])
    inputs, dout = qkv(1, 3, 5), normal(1, 3, 4, 64)
    for options, message in [
        ({"kernel": forward, "softcap": 30.0}, "has no score modifiers"),
        ({"kernel": forward}, "must name a kernel with the score function `example`"),
        ({"kernel": forward, "backward_kernel": ROWS["hopper"][1]}, "lacks the score function"),
        ({"backward_kernel": backward}, "whose `kernel` has it too"),
    ]:
        with _hooks.forcing(kernels=folder), pytest.raises(Exception, match=message):
            gradients(partial(flashcore.attention, **options), inputs, dout)
