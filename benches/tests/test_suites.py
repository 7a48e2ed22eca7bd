"""What the suites hold, and who races in their cells."""

import pytest

from side_by_side.lineup import Lineup
from side_by_side.suites import SUITES
from side_by_side.zoo_cells import HALVES


def problems(suite):
    return [cell.problem for cell in suite.cells]


def test_the_grid_and_its_flops():
    grid = problems(SUITES["grid"])
    assert len(set(grid)) == 18
    assert {(p.batch * p.seq, p.heads * p.dim) for p in grid} == {(16384, 2048)}
    assert grid[0].flops == 4 * 16 * 32 * 1024 * 1024 * 64 == 2 * grid[9].flops
    assert problems(SUITES["training"])[0].flops == 3.5 * grid[0].flops
    assert problems(SUITES["training"].backward_alone())[0].flops == 2.5 * grid[0].flops


@pytest.mark.parametrize("name", SUITES)
def test_cells_have_names_of_their_own(name):
    cells = SUITES[name].cells
    assert len({cell.name for cell in cells}) == len(cells)


def test_what_serving_calls_read():
    megabytes = [problem.cache_bytes / 1e6 for problem in problems(SUITES["steps"])]
    assert megabytes == pytest.approx([1719, 1719, 667, 672, 2266, 1194, 127], rel=0.01)
    assert min(problem.cache_bytes for problem in problems(SUITES["decode-batches"])) > 200e6


def test_the_zoo_holds_out_whole_models():
    cells = SUITES["zoo"].cells
    halves = [{c.label.split(", ")[0] for c in cells if c.panel == half} for half in HALVES]
    assert len({cell.problem for cell in cells}) >= 200
    assert min(map(len, halves)) >= 20
    assert not set.intersection(*halves)


def test_a_suite_in_another_type():
    grid, serving, peaked = (
        SUITES[name].in_dtype("bf16") for name in ("grid", "serving", "peaked")
    )
    assert grid.title.endswith("2,048, bf16")
    assert not any(cell.beside for cell in grid.cells)
    assert {cell.baseline.problem.dtype for cell in serving.cells} == {"bf16"}
    assert peaked.cells == tuple(cell for cell in SUITES["peaked"].cells if "bf16" in cell.name)


def test_the_lineup():
    lineup = Lineup(peers=["flash"], skipped=["bf16"], archs=["sm_80"], kernel_patterns=["*_b"])
    racing = lineup.contenders(SUITES["grid"].cells[0], lineup.matching(["k_a", "k_b"]))
    assert [c.name for c in racing] == ["flashcore", "flash", "sm_80", "k_b"]
    assert {c.against for c in racing} == {"flash"}
    with pytest.raises(ValueError, match="no kernel matches"):
        lineup.matching(["k_a"])


def test_the_peer_is_the_same_at_every_dim():
    assert {Lineup().contenders(cell, [])[0].against for cell in SUITES["training"].cells} == {
        "cudnn"
    }


def test_kernels_race_in_their_own_pass_and_dim():
    kernels = [
        "k_d128",
        "k_backward_d64",
        "k_backward_d128_a",
        "k_backward_d128_b",
        "k_backward_d256",
    ]

    def forced(suite):
        racing = Lineup(peers=[]).contenders(suite.cells[3], kernels)
        return [(c.kernel, c.backward_kernel) for c in racing if c.name in kernels]

    backward = [(None, "k_backward_d128_a"), (None, "k_backward_d128_b")]
    assert forced(SUITES["grid"]) == [("k_d128", None)]
    assert forced(SUITES["training"]) == [("k_d128", None), *backward]
    assert forced(SUITES["training"].backward_alone()) == backward
