"""Prints the bytes that embedding lookups put on the wire, with and without graphopt.

    python scripts/embedding_bytes.py

The bytes are those of a step that ran, after verification. Nothing is timed.
"""

import statistics

from benchmark import ROOT, markdown, start_runner

from graphopt.config.loading import load_run_config

WORKER = "/job:worker/task:0"


def run(runner, factory, *settings, **arguments):
    words = [
        "workload=python",
        f"workload.factory='{ROOT}/scripts/models/tables.py:{factory}'",
        *(f"+workload.args.{key}={value}" for key, value in arguments.items()),
    ]
    result = runner.run(load_run_config([*words, *settings, "timing.enabled=false"]))
    return result.baseline, result.optimized


def kilobytes(side, end):
    """What the worker sent ("source") or received ("destination")."""
    return sum(each.bytes for each in side.transfers if getattr(each, end) == WORKER) / 1000


def traffic(name, stock, optimized):
    ends = ("destination", "source")
    return [name, *(f"{kilobytes(stock, e):,.0f} to {kilobytes(optimized, e):,.0f}" for e in ends)]


def balance(name, stock, optimized):
    hosts = [f"/job:ps/task:{task}" for task in range(4)]

    def stored(side, host):
        return side.stored_bytes.get(host, 0)

    def moved(side, host):
        return sum(size for route, size in side.bytes_by_route().items() if host in route)

    def busiest(load, side):
        loads = [load(side, host) for host in hosts]
        return f"{max(loads) / statistics.mean(loads):.2f}x"

    return [name, *(f"{busiest(by, stock)} to {busiest(by, optimized)}" for by in (stored, moved))]


def main():
    with start_runner() as runner:
        rows = [
            traffic("Keras table, 100,000 rows", *run(runner, "keras_table", rows=100_000)),
            traffic("Keras table, 1,000,000 rows", *run(runner, "keras_table", rows=1_000_000)),
            traffic("Bags of 100, width 256", *run(runner, "bags", distinct=100_000)),
            traffic("The same in 2 parts", *run(runner, "bags", distinct=100_000, parts=2)),
            traffic("The same with 20 distinct ids", *run(runner, "bags", distinct=20, parts=2)),
        ]
        print(markdown(["Model", "To the worker, kB", "From the worker, kB"], rows), end="\n\n")
        shards = ("cluster.ps=4", "passes.fuse_and_shard.num_shards=4")
        rows = [
            balance("Uniform", *run(runner, "lopsided", *shards, skewed=False)),
            balance("Zipf(1.2)", *run(runner, "lopsided", *shards, skewed=True)),
        ]
        print(markdown(["Ids", "Fullest ps task over the mean", "Busiest over the mean"], rows))


if __name__ == "__main__":
    main()
