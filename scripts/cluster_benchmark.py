"""Measures graphopt across hosts, and prints Markdown tables, each row as it is finished.

    python scripts/cluster_benchmark.py                     # every part
    python scripts/cluster_benchmark.py criteo memory
    python scripts/cluster_benchmark.py many_features --ps 2 --ps 4 timing.seconds=8

`criteo` and `many_features` need root: each task is a plain TensorFlow server in a network
namespace of its own. The hosts share this machine's cores. `memory` steps the optimized `criteo`
on a local cluster, and `scale` only rewrites.
"""

import argparse
import logging
import os
import signal
import socket
import sys
import time
from functools import partial

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import psutil
from namespaces import Network, spec_of, why_unavailable

from graphopt.cluster.health import wait_for_tasks
from graphopt.cluster.local import LocalCluster
from graphopt.cluster.tasks import Cluster, Task, split_address
from graphopt.config.loading import load_run_config

WORKLOADS = ["criteo", "many_features"]
BRIEF = ["timing.seconds=3", "timing.blocks=10", "timing.warmup_steps=3", "verify.steps=1"]
TIMEOUT_S = 600  # for stock's first step
WORKERS = (1, 2, 4)
SCALE_PS = 32
HOSTS_COLUMNS = [
    *("Workload", "ps tasks", "Workers", "Round trip, ms", "Speed-up (95% interval)"),
    *("Stock, ms by worker", "Optimized, ms by worker", "Steps a second", "Transfers", "Verified"),
]


def across_hosts(workload, ps, settings):
    """With 2 ps tasks, the delay and the number of workers are varied too."""
    with Network() as network:
        spec = spec_of(network.serve(ps, max(WORKERS) if ps == 2 else 1))
        points = [(spec, 1)]
        if ps == 2:
            points.append((spec_of(network.serve(ps, 1, delay_ms=1)), 1))
            points += [(spec, count) for count in WORKERS[1:]]
        network.add_host().call(run_points, workload, points, settings)


def run_points(workload, points, settings):
    """They share one runner, so that the workload is built once."""
    verified = set()
    with new_runner() as runner:
        for index, (spec, workers) in enumerate(points):
            ps, trip_ms = len(spec["ps"]), round_trip_ms(spec)
            cheap = index == 0 and (workload == "criteo" or ps == 2)
            words = [
                *(f"workload={workload}", "cluster=remote", f"cluster.workers={workers}"),
                *(f"cluster.timeout_s={TIMEOUT_S}", f"verify.enabled={cheap}", *BRIEF),
            ]
            config = load_run_config([*words, *settings])
            config.cluster.spec = spec
            result = runner.run(config)
            status = "same graph as above" if result.optimized_hash in verified else "no"
            if result.verification:
                verified.add(result.optimized_hash)
                status = "yes"
            row(f"`{workload}`", ps, workers, f"{trip_ms:.2f}", *figures(result), status)


def round_trip_ms(spec):
    """From this host to the first ps task, as the quickest of some TCP handshakes."""
    cluster = Cluster(spec)
    wait_for_tasks(cluster, cluster.tasks, 60)
    times = []
    for _ in range(50):
        start = time.perf_counter()
        with socket.create_connection(split_address(spec["ps"][0]), 5):
            times.append((time.perf_counter() - start) * 1000)
    return min(times)


def figures(result):
    stock, ours, speedup = result.baseline.times, result.optimized.times, result.speedup
    return (
        f"**{speedup.ratio:.2f}x** ({speedup.low:.2f}-{speedup.high:.2f})",
        *(", ".join(f"{ms:.1f}" for ms in side.worker_medians_ms) for side in (stock, ours)),
        f"{stock.steps_per_s:.1f} to {ours.steps_per_s:.1f}",
        transfers(result),
    )


def memory(steps, settings):
    """The first row comes after a hundredth of the steps, when the buffers have been made."""
    from graphopt.cluster.watchdog import Watchdog
    from graphopt.experiment.graph_trial import GraphTrial
    from graphopt.workloads import Target, load_workload

    config = load_run_config(["workload=criteo", *settings])
    trial = GraphTrial(load_workload(config.workload, Target(ps=config.cluster.ps)), config)
    needs = trial.needs()
    with LocalCluster(needs.jobs) as cluster:
        watchdog = Watchdog(cluster, needs.tasks, Task("worker", 0), TIMEOUT_S)
        processes = {"Runner": psutil.Process()}
        processes |= {f"`{task}`": psutil.Process(cluster.pid(task)) for task in needs.tasks}
        header("Steps of the optimized `criteo`", *(f"{name}, MB" for name in processes))
        with trial.stage(needs, watchdog).optimized() as stepper:
            for done in range(1, steps + 1):
                stepper.step(done)
                if done in (steps // 100, steps // 10, steps // 2, steps):
                    row(f"{done:,}", *(p.memory_info().rss // 10**6 for p in processes.values()))


def scale(tables, settings):
    """Split over every task, 1,000 tables would be 32,000 variables and millions of nodes."""
    header("`many_features` tables", "Layout", "ps tasks", "Transfers (estimated, not run)")
    layouts = {True: "each split over every ps task", False: "each whole, on one ps task"}
    sizes = [(True, tables // 250), (True, tables // 125), (False, tables // 10), (False, tables)]
    with new_runner() as runner:
        for split, count in sizes:
            words = ["mode=optimize", "workload=many_features", f"cluster.ps={SCALE_PS}", *settings]
            words += [f"workload.partitioned={split}", f"workload.tables={max(count, 1)}"]
            result = runner.run(load_run_config(words))
            row(f"{max(count, 1):,}", layouts[split], SCALE_PS, transfers(result))


def new_runner():
    from graphopt.experiment.runner import Runner

    logging.disable(logging.WARNING)
    return Runner()


def transfers(result):
    return f"{len(result.baseline.transfers):,} to {len(result.optimized.transfers):,}"


def header(*names):
    print()
    row(*names)
    row("---", *["---:"] * (len(names) - 1))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="parts, and key=value settings for every run")
    parser.add_argument("--ps", type=int, action="append", help="may be repeated; 2, 4 and 8")
    parser.add_argument("--steps", type=int, default=10_000, help="for `memory`")
    parser.add_argument("--tables", type=int, default=1000, help="for `scale`")
    options = parser.parse_intermixed_args()
    settings = [word for word in options.words if "=" in word]
    others = {"memory": partial(memory, options.steps), "scale": partial(scale, options.tables)}
    parts = [word for word in options.words if "=" not in word] or [*WORKLOADS, *others]
    if unknown := set(parts) - {*WORKLOADS, *others}:
        parser.error(f"unknown part {unknown.pop()}; choose from {[*WORKLOADS, *others]}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the hosts are removed
    logging.disable(logging.WARNING)

    if workloads := [name for name in WORKLOADS if name in parts]:
        if reason := why_unavailable():
            sys.exit(f"error: {reason}")
        header(*HOSTS_COLUMNS)
    for workload in workloads:
        for ps in options.ps or (2, 4, 8):
            across_hosts(workload, ps, settings)
    for name, measure in others.items():
        if name in parts:
            measure(settings)


if __name__ == "__main__":
    main()
