"""A ParameterServerStrategy on a local cluster."""

import os
import socket
import threading
from typing import Any

import tensorflow as tf

from graphopt.cluster.server import bind_listeners_to_loopback, confine_to_loopback
from graphopt.cluster.tasks import Cluster


def local_strategy(cluster: Cluster, variable_partitioner: Any = None) -> Any:
    """Makes this process the cluster's coordinator, for good. No other host can reach it.

    The strategy starts a server here that listens on every interface, and offers no hook. It
    serves only once it has heard from every task, so a thread confines it in the meantime.
    """
    os.environ.setdefault("GRPC_FAIL_FAST", "use_caller")  # lets it notice a lost worker
    with socket.socket() as holder:  # bound but not listening, as LocalCluster holds its ports
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port = holder.getsockname()[1]
        spec = tf.train.ClusterSpec({**cluster.spec, "chief": [f"127.0.0.1:{port}"]})
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            spec, task_type="chief", task_id=0, rpc_layer="grpc"
        )
        connected = threading.Event()

        def watch() -> None:
            while not (bind_listeners_to_loopback(port) or connected.wait(0.0002)):
                pass

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            strategy = tf.distribute.ParameterServerStrategy(resolver, variable_partitioner)
        finally:
            connected.set()
            watcher.join()
        confine_to_loopback(port)
    return strategy
