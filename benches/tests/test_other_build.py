"""The process of the other build, given a package that only says where it is."""

import subprocess
import sys
from pathlib import Path

import pytest

from side_by_side.other_build import OtherBuild


def test_the_other_process_imports_the_package_of_its_folder(tmp_path, capfd):
    (tmp_path / "flashcore").mkdir()
    (tmp_path / "flashcore" / "__init__.py").write_text("raise SystemExit('the other package')")
    with pytest.raises(RuntimeError, match="the other build's process died"):
        OtherBuild(str(tmp_path)).begin("graph")
    assert "the other package" in capfd.readouterr().err


def test_a_package_may_lack_what_its_cells_do_not_call(tmp_path):
    (tmp_path / "flashcore").mkdir()
    (tmp_path / "flashcore" / "__init__.py").write_text("_hooks = None")
    folders = [str(tmp_path), str(Path(__file__).parents[1])]
    program = f"import sys; sys.path[:0] = {folders}; import side_by_side.heat"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
