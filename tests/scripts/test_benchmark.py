import importlib
import re
import sys
from pathlib import Path

import pytest

from graphopt.config.loading import load_run_config

ROOT = Path(__file__).parents[2]
SMALL = ["workload.tables=3", "workload.row_scale=0.01", "workload.batch=8", "verify.steps=1"]
QUICK = ["timing.blocks=6", "timing.block_steps=1", "timing.warmup_steps=1"]


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "scripts"), *sys.path])
    return importlib.import_module("benchmark")


def test_every_case_has_valid_settings(benchmark):
    configs = [load_run_config(list(case.words)) for case in benchmark.CASES.values()]
    factories = {getattr(config.workload, "factory", None) for config in configs} - {None}
    assert factories
    for file, _, function in (name.rpartition(":") for name in factories):
        assert f"def {function}(" in Path(file).read_text()


def test_the_page_has_no_table_that_the_command_does_not_write(benchmark):
    page = benchmark.tables.PAGE.read_text()
    assert set(re.findall(r"<!-- ([\w-]+) -->", page)) == {*benchmark.tables.COLUMNS, "end"}
    assert "| ---" not in re.sub(r"(?s)<!-- [\w-]+ -->.*?<!-- end -->", "", page)


def test_a_rerun_changes_only_its_own_rows(benchmark, tmp_path):
    ((_, figures),) = benchmark.run(["criteo"], [*SMALL, *QUICK])
    page, store = tmp_path / "page.md", tmp_path / "results.json"
    page.write_text("Above\n<!-- graphs -->\nstale\n<!-- end -->\n<!-- cost --><!-- end -->\nBelow")

    benchmark.tables.publish({"criteo": figures, "rnn": figures}, [page], store)
    rows = [line for line in page.read_text().splitlines() if "`criteo`" in line]
    assert len(rows) == 2 and f"**{figures['speedup']:.2f}x**" in rows[0]

    benchmark.tables.publish({"rnn": {"error": "a task was lost"}}, [page], store)
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("Above", "Below") and "stale" not in lines
    assert [line for line in lines if "`criteo`" in line] == rows
    assert [line for line in lines if "`rnn`" in line] == ["`rnn` failed: a task was lost"]


def test_a_wrong_result_gives_no_figure(benchmark, tmp_path):
    (tmp_path / "wrong.py").write_text(
        "import dataclasses, graphopt\n"
        "@graphopt.register_pass('negate', dataclasses.make_dataclass('Settings', []))\n"
        "def negate(graph, settings, report):\n"
        "    node = next(node for node in graphopt.step_nodes(graph) if node.op == 'Relu')\n"
        "    build = graphopt.Builder(graph, 'negate', node.proto.device)\n"
        "    graph.rewire(node, [build('Neg', node.inputs[0])])\n"
    )
    wrong = [f"plugins=['{tmp_path}/wrong.py']", "pipeline=[negate]"]
    ((_, figures),) = benchmark.run(["criteo"], [*SMALL, *QUICK, *wrong])
    assert list(figures) == ["error"] and "differ" in figures["error"]
