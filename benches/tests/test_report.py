"""The command, and what it stores and prints."""

import json

import pytest

from side_by_side import __main__ as command
from side_by_side import charts, report
from side_by_side.cells import Cell
from side_by_side.suites import SMALL, SUITES
from side_by_side.supervisor import WorkerError

MACHINE = {"card": "a card", "pytorch": "2.11"}


def stored_cells(cells):
    stored = report.new_report("small", SUITES["small"], MACHINE, rounds=9)
    for label, results in cells.items():
        outcome = {
            name: result | {"against": "cudnn", "peer": name != "flashcore"}
            for name, result in results.items()
        }
        report.add_cell(stored, Cell("panel", label, SMALL, "us"), outcome)
    return stored


def test_the_summary_leaves_out_wrong_results_and_counts_refusals():
    ours = {
        "a": {"us": 5},
        "b": {"us": 20},
        "c": {"us": 1, "failed": "wrong"},
        "d": {"refused": "no"},
    }
    stored = stored_cells(
        {label: {"flashcore": r, "cudnn": {"us": 10}} for label, r in ours.items()}
    )
    (row,) = stored["summary"]
    assert (row["cells"], row["worst"], row["worst_cell"]) == (2, 0.5, "panel, b")
    assert row["geometric_mean"] == pytest.approx(1)
    for line in ("FAILED flashcore: wrong", "REFUSED no", "flashcore refused 1 of 4 cells"):
        assert line in report.as_text(stored)


def test_a_survey_sums_up_each_panel(tmp_path):
    stored = report.new_report("zoo", SUITES["zoo"], MACHINE, rounds=9)
    for panel, label, us in [("one", "a", 5), ("one", "b", 1.25), ("two", "a", 20)]:
        times = {"flashcore": us, "pytorch": 10}
        outcome = {name: {"us": time, "against": "pytorch"} for name, time in times.items()}
        report.add_cell(stored, Cell(panel, label, SMALL, "us"), outcome)
    means = {panel: row["geometric_mean"] for panel, (row,) in stored["summary_by_panel"].items()}
    assert means == pytest.approx({"one": 4, "two": 0.5})
    assert "two: flashcore against pytorch: 0.500×" in report.as_text(stored)
    charts.draw(stored, tmp_path / "zoo.png")
    assert (tmp_path / "zoo.png").read_bytes().startswith(b"\x89PNG")


def test_the_best_peer_is_the_fastest_that_is_right():
    fa3 = {
        "a": {"us": 5},
        "b": {"us": 40},
        "c": {"us": 1, "failed": "wrong"},
        "d": {"refused": "no"},
    }
    others = {"flashcore": {"us": 10}, "cudnn": {"us": 20}}
    stored = stored_cells({label: others | {"fa3": result} for label, result in fa3.items()})
    assert [cell["best_peer"] for cell in stored["cells"]] == ["fa3", "cudnn", "cudnn", "cudnn"]
    rows = [row for row in stored["summary"] if row["contender"] == "flashcore"]
    means = {row["against"]: row["geometric_mean"] for row in rows}
    assert means == pytest.approx({"best peer": 2**0.5, "cudnn": 2, "fa3": 2**0.5})


def test_the_command_saves_every_cell_and_redraws(monkeypatch, tmp_path, capsys):
    def outcomes(work, jobs, *limits):
        yield MACHINE, WorkerError("a fault")
        for _ in jobs[1:]:
            figures = {"us": 4.0, "terabytes_per_s": 2.0, "against": "cudnn"}
            peers = {name: figures | {"peer": True} for name in ("cudnn", "fa3")}
            yield MACHINE, {"flashcore": dict(figures), **peers}

    monkeypatch.setattr(command, "supervise", outcomes)
    assert command.main(["small", "decode", "--quick", "--out", str(tmp_path)]) == 1
    small = json.loads((tmp_path / "small.json").read_text())
    assert (small["rounds"], [cell.get("failed") for cell in small["cells"]]) == (
        3,
        ["a fault", None],
    )
    assert not (tmp_path / "decode.png").exists()
    assert command.main(["--redraw", str(tmp_path / "decode.json")]) == 0
    assert (tmp_path / "decode.png").read_bytes().startswith(b"\x89PNG")
    assert command.main(["--redraw", str(tmp_path / "decode.png")]) == 2
    assert "decode.png is not JSON" in capsys.readouterr().err


def test_options_that_cannot_apply_are_refused(tmp_path, capsys):
    assert command.main(["grid", "--backward"]) == 2
    assert "grid has none" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        command.main(["grid", "--build", str(tmp_path)])
    assert "holds flashcore/" in capsys.readouterr().err
