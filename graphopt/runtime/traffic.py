"""Reads what a step really sent between tasks from its RunMetadata."""

import re
from collections import Counter
from typing import Any

from graphopt.report import Transfer
from graphopt.runtime.devices import task_of

# How a task logs a tensor that it received: "[12B] [0.1Mb/s] edge_7_x from <device> to <device>".
_RECEIPT = re.compile(r"\] (\S+) from (\S+) to (\S+)$")


def transfers_in(metadata: Any) -> tuple[Transfer, ...]:
    """One for each edge between tasks in the partition graphs, with the bytes that it carried.

    It takes a run with `output_partition_graphs` and a full trace. An edge inside a loop counts
    once, with the bytes of all iterations. Edges inside called functions are in the trace only.
    """
    carried: Counter[tuple[str, str, str]] = Counter()
    for device in metadata.step_stats.dev_stats:
        for stats in device.node_stats:
            if stats.node_name == "RecvTensor" and (log := _RECEIPT.search(stats.timeline_label)):
                size = stats.output[0].tensor_description.allocation_description.requested_bytes
                carried[log[1], log[2], log[3]] += size

    tensors = {}
    for partition in metadata.partition_graphs:
        nodes = {node.name: node for node in partition.node}
        for node in partition.node:
            if node.op in ("_Send", "_HostSend"):
                keys = ("tensor_name", "send_device", "recv_device")
                edge, source, destination = (node.attr[key].s.decode() for key in keys)
                tensors[edge, source, destination] = _tensor_sent(node, nodes)

    found = []
    for key in sorted(tensors.keys() | carried.keys()):
        edge, source, destination = key[0], task_of(key[1]), task_of(key[2])
        if source != destination:
            tensor = tensors.get(key) or re.sub(r"^edge_\d+_", "", edge)
            found.append(Transfer(tensor, str(source), str(destination), carried[key]))
    return tuple(found)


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
