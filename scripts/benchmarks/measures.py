"""Ways to measure a case. Each takes a runner and the case's words, and gives named figures."""

import socket
import statistics
import time

import psutil
from namespaces import Network, spec_of, why_unavailable

from graphopt.cluster.health import wait_for_tasks
from graphopt.cluster.local import LocalCluster
from graphopt.cluster.tasks import Cluster, split_address
from graphopt.config.loading import load_run_config
from graphopt.errors import ClusterError, VerificationError

WORKER = "/job:worker/task:0"


def timed(runner, words):
    result = runner.run(load_run_config(words))
    if not result.is_function and result.optimized.transfers:
        _check_estimate(result)
    return result.metrics()


def _check_estimate(result):
    """The cut in transfers that `mode=optimize` would claim."""
    claimed = len(result.report.before.transfers) / len(result.report.after.transfers)
    counted = len(result.baseline.transfers) / len(result.optimized.transfers)
    if not 1 / 1.5 <= claimed / counted <= 1.5:
        raise VerificationError(f"a cut of {counted:.1f}x was estimated as {claimed:.1f}x")


def with_cost(runner, words):
    """Also times optimizing itself, beside TensorFlow's import of the same graph."""
    import tensorflow as tf

    from graphopt import optimize_graph

    figures, workload = timed(runner, words), runner.workload
    config, fetches = load_run_config(words), [*workload.fetches, *workload.setup_ops]
    start = time.perf_counter()
    optimize_graph(workload.graph, fetches, workload.feeds, config=config)
    optimized = time.perf_counter()
    with tf.Graph().as_default():
        tf.import_graph_def(workload.graph_def, name="")
    return figures | {"optimize_s": optimized - start, "import_s": time.perf_counter() - optimized}


def traffic(runner, words):
    """The bytes of a step that ran, and how evenly they and the variables lie on the ps tasks."""
    result = runner.run(load_run_config([*words, "timing.enabled=false"]))
    hosts, figures = [f"/job:ps/task:{task}" for task in range(result.cluster["ps"])], {}
    for name, side in (("baseline", result.baseline), ("optimized", result.optimized)):
        routes = side.bytes_by_route().items()
        stored = [side.stored_bytes.get(host, 0) for host in hosts]
        moved = [sum(size for route, size in routes if host in route) for host in hosts]
        figures |= {
            f"{name}/sent_kb": sum(size for (start, _), size in routes if start == WORKER) / 1000,
            f"{name}/received_kb": sum(size for (_, end), size in routes if end == WORKER) / 1000,
            f"{name}/fullest": max(stored) / statistics.mean(stored),
            f"{name}/busiest": max(moved) / statistics.mean(moved),
        }
    return figures


def across_hosts(runner, words, ps=2, workers=1, delay_ms=0):
    """Each task is a plain TensorFlow server in a network namespace of its own."""
    if reason := why_unavailable():
        raise ClusterError(reason)
    with Network() as network:
        spec = spec_of(network.serve(ps, workers, delay_ms))
        words = [*words, "cluster=remote", f"cluster.workers={workers}"]
        return network.add_host().call(_from_a_host, words, spec)


def _from_a_host(words, spec):
    from graphopt.experiment.runner import Runner

    config, cluster, trips_ms = load_run_config(words), Cluster(spec), []
    config.cluster.spec = spec
    wait_for_tasks(cluster, cluster.tasks, config.cluster.timeout_s)
    for _ in range(50):
        start = time.perf_counter()
        with socket.create_connection(split_address(spec["ps"][0]), 5):
            trips_ms.append((time.perf_counter() - start) * 1000)
    with Runner() as runner:
        return runner.run(config).metrics() | {"round_trip_ms": min(trips_ms)}


def memory(runner, words):
    """Resident sizes over a long run of the optimized graph, once its buffers have been made."""
    from graphopt.experiment.graph_trial import GraphTrial
    from graphopt.experiment.measuring import watch

    config = load_run_config([*words, "timing.enabled=false"])
    runner.run(config)
    trial, sizes_mb = GraphTrial(runner.workload, config), []
    needs = trial.needs()
    with LocalCluster(needs.jobs) as cluster:
        processes = [psutil.Process(cluster.pid(task)) for task in needs.tasks]
        watchdog = watch(cluster, needs, config.cluster.timeout_s)
        with trial.stage(needs, watchdog).optimized() as stepper:
            for steps in (range(100), range(100, 10_000)):
                for number in steps:
                    stepper.step(number)
                sizes_mb.append([process.memory_info().rss / 1e6 for process in processes])
    growth_mb = max(late - early for early, late in zip(*sizes_mb, strict=True))
    return {"early_mb": max(sizes_mb[0]), "growth_mb": growth_mb}
