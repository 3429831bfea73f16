"""`workload=file`: a graph that the user's own job wrote."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from graphopt.config.workloads import FileConfig
from graphopt.errors import GraphError
from graphopt.formats.files import read_graph
from graphopt.workloads.assembly import assemble
from graphopt.workloads.workload import Target, Workload


def load(config: FileConfig, target: Target) -> Workload:
    path = Path(config.path or "").expanduser()
    proto, form = read_graph(path)
    graph = _imported(getattr(proto, "graph_def", proto), path)
    return assemble(config, target, graph, proto, form, config.fetches)


def _imported(graph_def: Any, path: Path) -> Any:
    graph = tf.Graph()
    copy = type(graph_def)()  # importing fills in default attributes
    copy.CopyFrom(graph_def)
    try:
        for device in {node.device for node in graph_def.node}:
            tf.DeviceSpec.from_string(device)
        with graph.as_default():
            tf.graph_util.import_graph_def(copy, name="")
    except (ValueError, TypeError, KeyError, tf.errors.OpError) as error:
        cause = getattr(error, "message", str(error)).strip().partition("\n")[0]
        if cause.startswith("Op type not registered"):
            op = cause.split("'")[1]
            raise GraphError(
                f"{path} uses the op {op}, which TensorFlow {tf.__version__} does not have"
            ) from error
        raise GraphError(f"{path} is truncated or damaged: {cause[:300]}") from error
    return graph
