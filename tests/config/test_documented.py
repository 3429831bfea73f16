import re
from dataclasses import fields
from pathlib import Path

from graphopt.config.export import as_text
from graphopt.config.loading import load_run_config
from graphopt.config.schema import flatten
from graphopt.config.workloads import WORKLOAD_SCHEMAS

DOCS = Path(__file__).parents[2] / "docs"
TEXT = (DOCS / "configuration.md").read_text("utf-8") + "".join(
    page.read_text("utf-8").partition("## Settings")[2] for page in DOCS.glob("passes/*.md")
)
ROWS = dict(re.findall(r"^\| `([a-z][\w.<>]+)` \| (.*?) \|", TEXT, re.MULTILINE))


def test_the_page_has_every_key_and_its_default():
    defaults = {
        re.sub(r"^passes\.\w+\.enabled", "passes.<name>.enabled", key): f"`{as_text(value)}`"
        for key, value in flatten(load_run_config().to_dict()).items()
    }
    workload_keys = {
        f"workload.{field.name}" for schema in WORKLOAD_SCHEMAS.values() for field in fields(schema)
    }
    # These two are set by choosing `workload=` and `cluster=`.
    assert ROWS.keys() == (defaults.keys() | workload_keys) - {"workload.name", "cluster.kind"}
    for key in ROWS.keys() - workload_keys - {"prepare", "pipeline", "cluster.labels"}:
        assert ROWS[key] == defaults[key], key
