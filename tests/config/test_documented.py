import re
from dataclasses import asdict, fields
from pathlib import Path

from graphopt.config.export import as_text
from graphopt.config.loading import load_run_config
from graphopt.config.schema import flatten
from graphopt.config.workloads import WORKLOAD_SCHEMAS

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
ROWS = dict(re.findall(r"^\| `([a-z][\w.<>]+)` \| (.*?) \|", PAGE.read_text("utf-8"), re.MULTILINE))


def test_the_page_has_every_key_and_its_default():
    defaults = {
        re.sub(r"^passes\.\w+\.enabled", "passes.<name>.enabled", key): f"`{as_text(value)}`"
        for key, value in flatten(asdict(load_run_config())).items()
    }
    workload_keys = {
        f"workload.{field.name}" for schema in WORKLOAD_SCHEMAS.values() for field in fields(schema)
    }
    # These two are set by choosing `workload=` and `cluster=`.
    assert ROWS.keys() == (defaults.keys() | workload_keys) - {"workload.name", "cluster.kind"}
    for key in ROWS.keys() - workload_keys - {"pipeline", "cluster.labels"}:
        assert ROWS[key] == defaults[key], key
