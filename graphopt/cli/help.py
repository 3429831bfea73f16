"""The text of `--help`, drawn from the config files so that it cannot fall behind them."""

import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

from graphopt.config.export import as_text
from graphopt.config.files import experiment_files
from graphopt.config.optimizer import optimizer_defaults
from graphopt.config.plugins import load_plugins
from graphopt.config.registry import registered
from graphopt.config.workloads import WORKLOAD_SCHEMAS

_TEXT = """\
usage: {command} [-m] [key=value ...]

Rewrites a distributed TensorFlow graph, checks it and times it against stock
TensorFlow, and records the result in MLflow (see it with `mlflow ui`).

{workloads}
{experiments}

Passes, in order. Set passes.<name>.<key>; enabled=false switches one off.
{passes}

Other keys: mode=benchmark|optimize  output=<path>  pipeline=[<name>,...]
  cluster=local|remote  cluster.{{ps,workers,gpus,spec,timeout_s}}  verify.steps
  cluster.strategy=parameter_server|mirrored
  timing.{{seconds,trace}}  tracking.{{enabled,uri,experiment}}
  plugins=[<file.py>,...]  dump=<folder>

Examples:
  {command} workload=many_features cluster.ps=4
  {command} workload=criteo_tf2 cluster.strategy=mirrored cluster.workers=2
  {command} workload=file workload.path=model.meta output=out/
  {command} workload=python workload.factory=my_model:build
  {command} -m passes.fuse_transfers.max_bytes=1024,65536,1048576
  {command} -m experiment=shard_sweep
  {command} experiment=path/to/best.yaml

  -m, --multirun   sweep over comma-separated values
  -c, --cfg job    print every key, with the given overrides, and stop"""


def help_text() -> str:
    optimizer = optimizer_defaults()
    load_plugins([])
    passes = []
    for name in dict.fromkeys([*optimizer.prepare, *optimizer.pipeline, *registered()]):
        keys = [item for item in registered()[name].defaults.items() if item[0] != "enabled"]
        passes.append(_row(f"  {name}", [f"{key}={as_text(value)}" for key, value in keys]))
    return _TEXT.format(
        command="python run.py" if Path(sys.argv[0]).name == "run.py" else "graphopt",
        workloads=_row("workload=", WORKLOAD_SCHEMAS),
        experiments=_row("experiment=", experiment_files()),
        passes="\n".join(passes),
    )


def _row(head: str, items: Iterable[str]) -> str:
    indent = 20 if head.startswith(" ") else 13
    text = f"{head:<{indent}}{'  '.join(items)}"
    return textwrap.fill(text, 80, subsequent_indent=" " * indent, break_long_words=False)
