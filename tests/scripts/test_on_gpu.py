import importlib
import sys

import pytest

from tests.scripts.test_benchmark import QUICK, ROOT, SMALL


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "scripts"), *sys.path])
    return importlib.import_module("on_gpu")


def test_without_a_gpu_no_table_is_written(on_gpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["on_gpu.py", str(tmp_path / "table.md")])
    with pytest.raises(SystemExit, match="2"):
        on_gpu.main()
    assert "sees no GPU" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_table_has_a_row_for_a_run_and_a_line_for_a_failure(on_gpu):
    runs = {"small": ["workload=keras_tables", *SMALL, *QUICK], "wrong": ["workload.tables=0"]}
    lines, verified = on_gpu.measure(runs)
    assert lines[2].startswith("| `small` | **") and " to " in lines[2]
    assert lines[-1].startswith("`wrong` failed") and not verified
