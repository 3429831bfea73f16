import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from graphopt.config.loading import load_run_config
from graphopt.experiment.runner import Runner


@pytest.fixture(scope="module")
def benchmark():
    return SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "scripts/benchmark.py"))


def test_every_case_has_valid_settings(benchmark):
    configs = [load_run_config(list(case.words)) for case in benchmark.CASES.values()]
    factories = {getattr(config.workload, "factory", None) for config in configs} - {None}
    assert factories and all(Path(name.rpartition(":")[0]).is_file() for name in factories)


def test_a_rerun_changes_only_its_own_rows(benchmark, tmp_path):
    small = ["workload.tables=3", "workload.row_scale=0.01", "workload.batch=8", "verify.steps=1"]
    quick = ["timing.blocks=6", "timing.block_steps=1", "timing.warmup_steps=1"]
    with Runner() as runner:
        figures = benchmark.measure(benchmark.CASES["criteo"], runner, [*small, *quick])
    page, store = tmp_path / "page.md", tmp_path / "results.json"
    page.write_text(f"Above\n{benchmark.START}\nstale\n{benchmark.END}\nBelow\n")

    benchmark.publish({"criteo": figures, "rnn": figures}, page, store)
    rows = [line for line in page.read_text().splitlines() if "`criteo`" in line]
    assert len(rows) == 2 and not any("|  |" in row for row in rows)
    assert f"**{figures['speedup']:.2f}x**" in rows[0]

    benchmark.publish({"rnn": {"error": "a task was lost"}}, page, store)
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("Above", "Below") and "stale" not in lines
    assert [line for line in lines if "`criteo`" in line] == rows
    assert [line for line in lines if "`rnn`" in line] == ["`rnn` failed: a task was lost"]
