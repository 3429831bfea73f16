"""Counts the collectives that a step really runs, and the bytes that it puts into them.

TensorFlow gives no sizes for a `tf.function`. So a copy of the step runs, in which each collective
first notes the size of its input in a queue.
"""

import re
import uuid
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.cluster.staging import rename_functions
from graphopt.graph import ops
from graphopt.graph.devices import Device

_SENDS = re.compile(
    r"Collective(Reduce|ReduceScatter|Gather|BcastSend|AllToAll)(V\d)?|NcclAllReduce"
)
_NOTE = [tf.int64.as_datatype_enum] * 2  # which collective, and its number of values


def collectives_run(
    trace: Any, args: Sequence[Any], skip: Collection[str]
) -> list[tuple[str, int]]:
    """Takes a step. Gives the name and bytes of each, but for those on the devices `skip`."""
    name, skipped = f"graphopt_{uuid.uuid4().hex}", set(map(_local, skip))
    with tf.device(tf.config.list_logical_devices("CPU")[0].name):
        queue = tf.raw_ops.FIFOQueueV2(component_types=_NOTE, shared_name=name)
    watched: list[tuple[str, int]] = []  # each one's name, and the bytes of one value

    def noting(*args: Any) -> None:
        trace(*args)
        graph = tf.compat.v1.get_default_graph()
        call = [op for op in graph.get_operations() if op.type in ops.CALLS][-1]
        copy = tf.compat.v1.GraphDef(library={"function": tf_private.functions_of(graph)})
        rename_functions(copy, name)
        for function in copy.library.function:
            for node in [*function.node_def]:
                if "_XlaMustCompile" in node.attr:  # XLA has no queues
                    del node.attr["_XlaMustCompile"]
                if _SENDS.fullmatch(node.op) and _local(node.device) not in skipped:
                    _add_note(function, node, len(watched), name, queue.device)
                    watched.append((node.name, tf.as_dtype(node.attr["T"].type).size))
            function.attr.pop("_XlaMustCompile", None)
        tf_private.redirect_call(call, call.get_attr("f").name + name, copy.library.function)

    tf.function(noting, autograph=False)(*args)
    found = []
    for _ in range(int(tf.raw_ops.QueueSizeV2(handle=queue))):
        number, values = tf.raw_ops.QueueDequeueV2(handle=queue, component_types=_NOTE)
        collective, width = watched[int(number)]
        found.append((collective, int(values) * width))
    return found


def _local(device: str) -> tuple[str | None, int | None]:
    return Device.parse(device).type, Device.parse(device).number


def _add_note(function: Any, collective: Any, number: int, queue: str, host: str) -> None:
    def add(op: str, device: str, *inputs: str, **attr: Any) -> str:
        name = f"{collective.name}/{queue}/{op}"
        function.node_def.add(name=name, op=op, input=inputs, device=device, attr=attr)
        return name

    int64, types = {"type": _NOTE[0]}, {"list": {"type": _NOTE}}
    handle = add("FIFOQueueV2", host, component_types=types, shared_name={"s": queue.encode()})
    which = add(
        "Const", host, dtype=int64, value={"tensor": tf.make_tensor_proto(number, tf.int64)}
    )
    size = add(
        "Size", collective.device, collective.input[0], T=collective.attr["T"], out_type=int64
    )
    inputs = f"{handle}:handle:0", f"{which}:output:0", f"{size}:output:0"
    collective.input.append("^" + add("QueueEnqueueV2", host, *inputs, Tcomponents=types))
