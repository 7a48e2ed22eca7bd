"""The process of the other build, given a package that only says where it is."""

import pytest

from side_by_side.other_build import OtherBuild


def test_the_other_process_imports_the_package_of_its_folder(tmp_path, capfd):
    (tmp_path / "flashcore").mkdir()
    (tmp_path / "flashcore" / "__init__.py").write_text("raise SystemExit('the other package')")
    with pytest.raises(RuntimeError, match="the other build's process died"):
        OtherBuild(str(tmp_path)).begin("graph")
    assert "the other package" in capfd.readouterr().err
