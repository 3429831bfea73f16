"""Runs the benchmark's cases beside stock TensorFlow, and prints or publishes their tables.

    python scripts/benchmark.py criteo 'many_features*'   # print these cases
    python scripts/benchmark.py --write                   # run all, and update docs/benchmarks.md
    python scripts/benchmark.py --write 'rnn*'            # update only these rows
    python scripts/benchmark.py --list

Every case is verified before it is timed. Run it on an idle machine.
"""

import argparse
import json
import logging
import os
import re
import sys
import time
import warnings
from dataclasses import astuple, dataclass
from fnmatch import fnmatch
from pathlib import Path

from graphopt.cluster.local import start_launcher
from graphopt.config.loading import load_run_config
from graphopt.errors import GraphOptError

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"
RESULTS = ROOT / "docs" / "benchmarks.json"
START, END = "<!-- benchmark:start -->", "<!-- benchmark:end -->"


@dataclass(frozen=True)
class Case:
    words: tuple[str, ...]  # as on the command line
    one_host: bool = False  # also time the stock graph with everything on the worker
    whole: bool = False  # also time stock with whole tables
    cost: bool = False  # also time optimizing itself


def model(name, scale=1):
    factory = f"workload.factory='{ROOT}/scripts/models/{name}.py:build'"
    return "workload=python", factory, f"+workload.args.scale={scale}"


PACKING = "pipeline=[fuse_transfers,coalesce_control]"
MERGED = "passes.fuse_and_shard.merge_tables=true"
MANY = "workload=many_features"
BREADTH = (
    *("feature_columns", "deepfm", "attention", "two_tower"),
    *("rnn", "mobilenet", "large_mlp", "inference"),
)
# Cases of one workload are neighbours, so that the runner builds it once.
CASES = {
    "criteo": Case(("workload=criteo",), one_host=True, whole=True, cost=True),
    "criteo-packing": Case(("workload=criteo", PACKING)),
    "many_features": Case((MANY,), one_host=True, whole=True, cost=True),
    "many_features-merged": Case((MANY, MERGED), whole=True),
    "many_features-packing": Case((MANY, PACKING)),
    "wide_deep": Case(("workload=wide_deep",), one_host=True, whole=True, cost=True),
    "wide_deep-packing": Case(("workload=wide_deep", PACKING)),
    "keras_tables": Case(("workload=keras_tables",), one_host=True),
    "small_variables": Case(model("small_variables"), one_host=True),
    "small_variables-packing": Case((*model("small_variables"), PACKING)),
    **{name: Case(model(name), one_host=True) for name in BREADTH},
    **{f"{name}-x10": Case(model(name, 10), one_host=True) for name in BREADTH},
    "small_variables-x10": Case(model("small_variables", 10), one_host=True),
    "many_features-8ps": Case((MANY, "cluster.ps=8"), whole=True, cost=True),
    "many_features-8ps-merged": Case((MANY, "cluster.ps=8", MERGED), whole=True),
    "optimize-500k-nodes": Case((MANY, "workload.tables=2950", "mode=optimize"), cost=True),
}


def measure(case, runner, settings):
    """The figures of one case, under the runner's names for them and a few more."""
    from graphopt.workloads import Target, load_workload

    config = load_run_config([*case.words, *settings])
    target = Target(ps=config.cluster.ps)
    if config.mode == "optimize":
        return cost_of_optimizing(load_workload(config.workload, target), config)
    result = runner.run(config)
    figures = {key: value for key, value in result.metrics().items() if "passes/" not in key}
    if case.cost:
        figures |= cost_of_optimizing(runner.workload, config)
    references = {}
    if case.one_host:
        references["one_host"] = on_one_host(runner.workload.graph_def), runner.workload
    if case.whole:
        whole = load_run_config([*case.words, *settings, "workload.partitioned=false"])
        workload = load_workload(whole.workload, target)  # its smallest tables may have fewer rows
        references["whole"] = workload.graph_def, workload
    return figures | time_references(references, runner.workload, result, config)


def cost_of_optimizing(workload, config):
    import tensorflow as tf

    from graphopt import optimize_graph

    start = time.perf_counter()
    with tf.Graph().as_default():
        tf.import_graph_def(workload.graph_def, name="")
    imported = time.perf_counter()
    fetches = [*workload.fetches, *workload.setup_ops]
    optimize_graph(workload.graph, fetches, workload.feeds, config=config)
    return {
        "baseline/nodes": len(workload.graph_def.node),
        "import_s": imported - start,
        "optimize_s": time.perf_counter() - imported,
    }


def on_one_host(graph_def):
    from graphopt.cluster.devices import move_nodes
    from graphopt.graph.protos import copy_of

    graph_def = copy_of(graph_def)
    move_nodes(graph_def, lambda device: device._replace(job="worker", task=0))
    return graph_def


def time_references(references, workload, result, config):
    """Times each of these stock graphs in turn with the optimized one."""
    from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

    from graphopt.cluster.local import LocalCluster
    from graphopt.cluster.session import Program, open_session
    from graphopt.cluster.tasks import Task
    from graphopt.cluster.watchdog import Watchdog
    from graphopt.experiment.result import no_progress
    from graphopt.experiment.timing import time_in_turn

    if not references:
        return {}
    figures, worker = {}, Task("worker", 0)
    tasks = [Task(job, number) for job, count in result.cluster.items() for number in range(count)]
    setup = [(call.fetches, call.feed) for call in workload.setup]
    config.timing.seconds /= 2
    with LocalCluster(result.cluster) as cluster:
        watchdog = Watchdog(cluster, tasks, worker, config.cluster.timeout_s)

        def session(name, graph_def, layouts, source):
            batches = [source.batch(step) for step in range(32)]
            program = Program(name, graph_def, setup, workload.fetches, batches, layouts, {}, True)
            return open_session(program, [worker], watchdog)

        optimized = MetaGraphDef.FromString(result.optimized_graph).graph_def
        with session("optimized", optimized, result.report.layouts, workload) as ours:
            for name, (graph_def, source) in references.items():
                with session(name, graph_def, {}, source) as stock:
                    times, _, ratio = time_in_turn(
                        stock, ours, config.timing, watchdog, no_progress
                    )
                keys = (f"{name}/{key}" for key in ("speedup", "speedup_low", "speedup_high"))
                figures |= dict(zip(keys, astuple(ratio), strict=True))
                figures[f"{name}/step_ms"] = times.median_ms
    return figures


SPEED_COLUMNS = {
    "Speed-up (95% interval)": "**{speedup:.2f}x** ({speedup_low:.2f}-{speedup_high:.2f})",
    "Stock, ms": "{baseline/step_ms:.1f}",
    "Optimized, ms": "{optimized/step_ms:.1f}",
    "Transfers": "{baseline/transfers:,} to {optimized/transfers:,}",
    "Stock on one host, ms": "{one_host/step_ms:.1f}",
    "Over stock with whole tables": "{whole/speedup:.2f}x",
}
COST_COLUMNS = {
    "Optimizing, s": "{optimize_s:.2f}",
    "`import_graph_def`, s": "{import_s:.2f}",
    "Nodes": "{baseline/nodes:,}",
    "Stock's first step, s": "{baseline/first_step_s:.2f}",
    "Optimized first step, s": "{optimized/first_step_s:.2f}",
}


def table(results, columns):
    """A row for each case that has a figure for the first column."""

    def cell(template, figures):
        try:
            return template.format_map(figures)
        except KeyError:
            return ""

    rows = [
        [f"`{name}`", *(cell(template, results[name]) for template in columns.values())]
        for name in CASES
        if name in results
    ]
    rows = [row for row in rows if row[1]]
    return markdown(["Case", *columns], rows) if rows else ""


def markdown(heading, rows):
    rule = ["---", *["---:"] * (len(heading) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, rule, *rows])


def tables(results):
    parts = [table(results, SPEED_COLUMNS), table(results, COST_COLUMNS)]
    parts += [f"`{name}` failed: {row['error']}" for name, row in results.items() if "error" in row]
    return "\n\n".join(filter(None, parts))


def publish(new, page=PAGE, store=RESULTS):
    """Keeps these cases' results beside the others, and rewrites the page's tables."""
    results = (json.loads(store.read_text()) if store.exists() else {}) | new
    results = {name: results[name] for name in CASES if name in results}
    store.write_text(json.dumps(results, indent=1) + "\n")
    block = f"{START}\n{tables(results)}\n{END}"
    page.write_text(re.sub(f"(?s){START}.*{END}", lambda _: block, page.read_text()))


def start_runner():
    """A runner, with TensorFlow kept quiet."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    start_launcher()
    from graphopt.experiment.runner import Runner

    return Runner()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="patterns of cases, and key=value settings")
    parser.add_argument("--write", action="store_true", help=f"update {PAGE.name}")
    parser.add_argument("--brief", action="store_true", help="time against stock alone")
    parser.add_argument("--list", action="store_true", help="show the cases and their settings")
    arguments = parser.parse_args()
    settings = [word for word in arguments.words if "=" in word]
    patterns = [word for word in arguments.words if "=" not in word] or ["*"]
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in CASES):
            parser.error(f"no case matches {pattern!r}; see --list")
    names = [name for name in CASES if any(fnmatch(name, pattern) for pattern in patterns)]
    if arguments.list:
        print("\n".join(f"{name:26}{' '.join(CASES[name].words)}" for name in names))
        return 0
    if arguments.write and not (
        PAGE.exists() and re.search(f"(?s){START}.*{END}", PAGE.read_text())
    ):
        parser.error(f"{PAGE} needs the lines {START} and {END}")
    if arguments.write and not all(word.startswith("timing.") for word in settings):
        parser.error("--write takes timing settings only: others would change what a row means")

    quick = ["timing.seconds=4", "timing.blocks=12", "timing.warmup_steps=4", "verify.steps=2"]
    results = {}
    with start_runner() as runner:
        for name in names:
            start = time.perf_counter()
            try:
                case = CASES[name]
                case = Case(case.words) if arguments.brief else case
                results[name] = measure(case, runner, [*quick, *settings])
            except GraphOptError as error:
                results[name] = {"error": " ".join(str(error).split())}
            if arguments.write:
                publish({name: results[name]})
            row = next(line for line in tables({name: results[name]}).splitlines() if name in line)
            print(f"{row} ({time.perf_counter() - start:.0f} s)", file=sys.stderr, flush=True)
    print(tables(results))
    return int(any("error" in row for row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
