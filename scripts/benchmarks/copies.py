"""A step's copies to and from GPUs, counted by TensorFlow's placer. It needs no GPU."""

from graphopt.config.loading import load_run_config
from graphopt.errors import ClusterError


def gpu_copies(runner, words, ps_gpus=0):
    """For a worker with one GPU, and two ps tasks. Nothing is run or timed."""
    from benchmarks.placer import Machines, place, why_unavailable
    from graphopt import optimize_graph
    from graphopt.workloads import Target, load_workload

    if reason := why_unavailable():
        raise ClusterError(f"counting copies {reason}")
    config = load_run_config([*words, "cluster.gpus=1"])
    workload = load_workload(config.workload, Target(gpus=1))
    step = workload.fetches, workload.feeds
    result = optimize_graph(workload.graph, *step, config=config, keep=workload.setup_ops)
    graphs = {"baseline": workload.graph_def, "optimized": result.graph_def}
    return {
        f"{side}/copies": len(place(graph_def, Machines(ps_gpus=ps_gpus), *step).copies)
        for side, graph_def in graphs.items()
    }
