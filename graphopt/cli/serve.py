"""`graphopt-serve`: serves one task of a cluster, with the logical GPUs that a run needs."""

import argparse
import os
import sys
import threading
from collections.abc import Sequence

from graphopt.cluster.quiet import import_tensorflow
from graphopt.cluster.remote import find_cluster
from graphopt.cluster.tasks import Cluster, Task, is_loopback
from graphopt.config.loading import load_run_config
from graphopt.errors import ConfigError, GraphOptError

_WARNING = "Anyone who can reach this port can run code on this machine, as this user."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="graphopt-serve",
        description=f"Serves one task of a cluster until it is stopped. {_WARNING}",
    )
    parser.add_argument("--task", help="such as ps:0; by default TF_CONFIG or Slurm tells")
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="key=value",
        help="as for the run: cluster.spec, cluster.gpus, passes.assign_streams.num_streams",
    )
    options = parser.parse_intermixed_args(arguments)
    try:
        _serve(options.task, options.settings)
    except GraphOptError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        os._exit(130)  # a TensorFlow server cannot be shut down


def _serve(chosen: str | None, settings: Sequence[str]) -> None:
    config = load_run_config(["cluster=remote", *settings])
    if config.cluster.is_mirrored:
        raise ConfigError("mirrored workers need no server: give each the run's own command")
    import_tensorflow()
    cluster, own = find_cluster(config.cluster)
    task = _choose(cluster, chosen, own)

    from graphopt.cluster.server import gpus_present, start_server
    from graphopt.graph.ops import load_libraries

    load_libraries(config.cluster.op_libraries)
    gpus = gpus_present() if config.cluster.gpus is None else config.cluster.gpus
    loopback = is_loopback(cluster.address(task))
    _server = start_server(cluster, task, gpus, config.passes.assign_streams.num_streams, loopback)
    reach = "loopback only" if loopback else "every interface"
    print(f"Serving {cluster.describe(task)}, on {reach}. {_WARNING}", flush=True)
    threading.Event().wait()  # unlike the server's `join`, it yields to Ctrl-C


def _choose(cluster: Cluster, chosen: str | None, own: Task | None) -> Task:
    if chosen is None and own is None:
        raise ConfigError("say which task to serve, as in --task ps:0")
    if own and chosen is None:
        chosen = f"{own.job}:{own.number}"
    for task in cluster.tasks:
        if chosen == f"{task.job}:{task.number}":
            return task
    raise ConfigError(f"there is no task {chosen}; the cluster's tasks are {cluster.summary}")


if __name__ == "__main__":
    main()
