"""Measures graphopt across hosts, and prints Markdown tables.

    python scripts/cluster_benchmark.py [delay] [workers] [ps] [memory] [scale]

Each task is a plain TensorFlow server in a network namespace of its own, so all parts but
`memory` and `scale` need root. The hosts share this machine's cores. To save time the runs are
not verified, unless `--set verify.enabled=true` asks for it.
"""

import argparse
import logging
import os
import signal
import socket
import statistics
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import psutil
from namespaces import PORT, Network, spec_of, why_unavailable

from graphopt.config.loading import load_run_config
from graphopt.runtime.cluster import Cluster
from graphopt.runtime.health import wait_for_tasks

WORKLOADS = ["criteo", "many_features"]
BRIEF = ["timing.seconds=4", "timing.blocks=10", "timing.warmup_steps=4", "verify.enabled=false"]
SMALL = ["workload.tables=6", "workload.batch=64"]
COLUMNS = ["Stock ms", "Optimized ms", "Speed-up (95%)", "Steps/s", "Transfers"]


def run(words, spec=None, **options):
    from graphopt.runner import Runner

    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    config = load_run_config(["cluster=remote", *words] if spec else words)
    config.cluster.spec = spec
    with Runner() as runner:
        return runner.run(config, **options)


def round_trip_ms(spec):
    """From this host to the first ps task, as the time that a TCP handshake takes."""
    cluster = Cluster(spec)
    wait_for_tasks(cluster, cluster.tasks, 60)
    times = []
    for _ in range(21):
        start = time.perf_counter()
        with socket.create_connection((spec["ps"][0].partition(":")[0], PORT), 5):
            times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


class Benchmark:
    def __init__(self, settings, steps, tables):
        self._settings, self._steps, self._tables = settings, steps, tables
        self._measured = {}

    def delay(self):
        header("Workload", "Round trip ms", *COLUMNS)
        for workload in WORKLOADS:
            for delay_ms in (0, 1):
                trip_ms, result = self._across_hosts(workload, delay_ms=delay_ms)
                row(workload, f"{trip_ms:.2f}", *figures(result))

    def workers(self):
        header("Workload", "Workers", *COLUMNS)
        for workload in WORKLOADS:
            for count in (1, 2, 4):
                row(workload, count, *figures(self._across_hosts(workload, workers=count)[1]))

    def ps(self):
        header("Workload", "ps tasks", *COLUMNS)
        for workload in WORKLOADS:
            for count in (2, 4, 8):
                row(workload, count, *figures(self._across_hosts(workload, ps=count)[1]))

    def memory(self):
        """Of the runner and its local tasks together, with shared pages counted once."""
        samples = {}

        def sample(stage, done, total):
            if stage == "time" and done % 2 == 0:
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                samples[done] = sum(process.memory_full_info().pss for process in family)

        block = self._steps // 20
        words = ["timing.blocks=10", f"timing.block_steps={block}", "verify.enabled=false"]
        run([*words, *SMALL, *self._settings], progress=sample)
        header("Steps of both graphs (a small `criteo`)", *(2 * block * done for done in samples))
        row("MB", *(size >> 20 for size in samples.values()))

    def scale(self):
        header("Whole tables", "ps tasks", "Transfers (estimated, not run)")
        for tables in (self._tables // 10, self._tables):
            words = [
                "mode=optimize",
                "workload=many_features",
                "cluster.ps=32",
                "workload.partitioned=false",
            ]
            result = run([*words, *self._settings, f"workload.tables={tables}"])
            row(tables, 32, transfers(result))

    def _across_hosts(self, workload, ps=2, workers=1, delay_ms=0):
        key = workload, ps, workers, delay_ms
        if key not in self._measured:
            words = [f"workload={workload}", f"cluster.workers={workers}", *BRIEF, *self._settings]
            with Network() as network:
                hosts = network.serve(ps, workers, delay_ms)
                spec, home = spec_of(hosts), hosts["worker"][0]
                self._measured[key] = home.call(round_trip_ms, spec), home.call(run, words, spec)
        return self._measured[key]


def figures(result):
    stock, ours, speedup = result.baseline.times, result.optimized.times, result.speedup
    return (
        f"{stock.median_ms:.1f}",
        f"{ours.median_ms:.1f}",
        f"{speedup.ratio:.2f}x ({speedup.low:.2f}-{speedup.high:.2f})",
        f"{stock.steps_per_s:.1f} to {ours.steps_per_s:.1f}",
        transfers(result),
    )


def transfers(result):
    return f"{len(result.baseline.transfers):,} to {len(result.optimized.transfers):,}"


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parts = ["delay", "workers", "ps", "memory", "scale"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--steps", type=int, default=10_000, help="for `memory`")
    parser.add_argument("--tables", type=int, default=1000, help="for `scale`")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="for every run")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the hosts are removed
    benchmark = Benchmark(options.set, options.steps, options.tables)
    for part in options.parts or parts:
        if part not in ("memory", "scale") and (reason := why_unavailable(part == "delay")):
            print(f"\n{part}: not measured, as {reason}")
        else:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
