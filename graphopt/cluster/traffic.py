"""Reads what a step really sent between tasks from its RunMetadata."""

import math
import re
from collections import Counter
from typing import Any

import tensorflow as tf

from graphopt.cluster.devices import task_of
from graphopt.cluster.stepper import Tensors
from graphopt.pass_report import Transfer

Edge = tuple[str, str, str]  # its name, source device and destination device

# How a task logs a tensor that it received: "[12B] [0.1Mb/s] edge_7_x from <device> to <device>".
_RECEIPT = re.compile(r"\] (\S+) from (\S+) to (\S+)$")


def transfers_in(metadata: Any, feed: Tensors | None = None) -> tuple[Transfer, ...]:
    """One for each edge between tasks in the partition graphs, with the bytes that it carried.

    It takes a run with `output_partition_graphs` and a full trace. An edge inside a loop counts
    once, with the bytes of all iterations.

    Tasks start logging their receipts a moment into the step and miss the first ones, so sizes
    come from the senders' outputs too. Only the receipts show the edges inside called functions.
    """
    received, produced = _sizes(metadata.step_stats)
    produced.update({name: value.nbytes for name, value in (feed or {}).items()})
    tensors: dict[Edge, str] = {edge: re.sub(r"^edge_\d+_", "", edge[0]) for edge in received}
    for partition in metadata.partition_graphs:
        nodes = {node.name: node for node in partition.node}
        for node in partition.node:
            if node.op in ("_Send", "_HostSend"):
                keys = ("tensor_name", "send_device", "recv_device")
                name, source, destination = (node.attr[key].s.decode() for key in keys)
                tensors[name, source, destination] = _tensor_sent(node, nodes)

    found = []
    for edge, tensor in tensors.items():
        sender, receiver = task_of(edge[1]), task_of(edge[2])
        if sender != receiver:
            size = max(received[edge], produced[tensor])
            found.append(Transfer(tensor, str(sender), str(receiver), size))
    return tuple(sorted(found, key=lambda transfer: (transfer.tensor, transfer.destination)))


def _sizes(step_stats: Any) -> tuple[Counter[Edge], Counter[str]]:
    """The bytes received over each edge, and the bytes of each tensor that an op produced."""
    received: Counter[Edge] = Counter()
    produced: Counter[str] = Counter()
    for device in step_stats.dev_stats:
        for stats in device.node_stats:
            receipt = stats.node_name == "RecvTensor" and _RECEIPT.search(stats.timeline_label)
            for output in stats.output:
                tensor = output.tensor_description
                if receipt:
                    size = tensor.allocation_description.requested_bytes
                    received[receipt[1], receipt[2], receipt[3]] += size
                elif tensor.dtype:
                    count = math.prod(dimension.size for dimension in tensor.shape.dim)
                    size = count * tf.as_dtype(tensor.dtype).size
                    produced[f"{stats.node_name}:{output.slot}"] += size
    return received, produced


def _tensor_sent(send: Any, nodes: dict[str, Any]) -> str:
    """In the graph's own terms: "name:0", or "^name" for a control edge."""
    name, _, port = send.input[0].partition(":")
    producer = nodes[name]
    if producer.op == "_Recv" and producer.attr["client_terminated"].b:  # a feed
        return str(producer.attr["tensor_name"].s.decode())
    origin = send.attr["_src"].s.decode()
    if producer.op == "Const" and name != origin and f"^{origin}" in producer.input:
        return f"^{origin}"  # the partitioner sends an empty constant that waits for the origin
    return f"{name}:{port or 0}"
