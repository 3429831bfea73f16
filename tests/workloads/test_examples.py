import re
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def test_the_manuals_factory_trains(load, started, tmp_path):
    manual = (ROOT / "docs/models.md").read_text()
    (tmp_path / "my_model.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    workload = load("python", f"factory='{tmp_path}/my_model.py:build'", "+workload.args.tables=2")
    session = started(workload)
    losses = [session.run(workload.fetches, workload.batch(0))[1] for _ in range(3)]
    assert losses[2] < losses[0]


@pytest.mark.parametrize("name", ["two_tower", "attention"])
def test_a_benchmark_model_takes_a_step(load, started, name):
    workload = load("python", f"factory='{ROOT}/scripts/models/{name}.py:build'")
    assert np.isfinite(started(workload).run(workload.fetches, workload.batch(0))[-1])
