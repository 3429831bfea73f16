"""Finds the input pipelines of a file's step that cannot run here, and where to cut them off."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import tensorflow as tf

from graphopt.errors import WorkloadError
from graphopt.graph.reach import file_writer
from graphopt.workloads.discovery import find_initialisers, needed_by, unknown_op
from graphopt.workloads.synthetic import Sparse

v1 = tf.compat.v1

_NEXT = ("IteratorGetNext", "IteratorGetNextSync")
_FIRST_BATCH_S = 30


@dataclass
class Cut:
    """The tensors to feed in place of an iterator's elements."""

    dense: list[Any] = field(default_factory=list)
    sparse: list[Sparse] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [each.name for each in (*self.dense, *(t for parts in self.sparse for t in parts))]


def cut_dead_pipelines(graph: Any, needed: Sequence[Any]) -> Cut:
    cut, step = Cut(), set(needed)
    for op in needed:
        if op.type in _NEXT and (cause := _why_dead(graph, op)):
            for output in op.outputs:
                _cut_at(output, [user for user in output.consumers() if user in step], cut)
            cut.remarks.append(
                f"The input pipeline cannot run here ({cause}), so the step was cut at {op.name} "
                "and fed made-up batches."
            )
    return cut


def _cut_at(output: Any, users: list[Any], cut: Cut) -> None:
    if output.dtype != tf.variant:
        cut.dense += [output] if users else []
        return
    for user in users:  # an iterator hands a sparse tensor over boxed
        if user.type != "DeserializeSparse":
            raise WorkloadError(
                f"the input pipeline cannot run here, and {output.name} cannot be made up; give "
                f"the outputs of {user.name} in workload.batches"
            )
        cut.sparse.append(Sparse(*user.outputs))


def _why_dead(graph: Any, get_next: Any) -> str | None:
    """Takes one element in this process, and tells what kept it from coming."""
    setup = find_initialisers(graph, needed_by([get_next])).values()
    makers = [op for op in setup if op.type == "MakeIterator"]
    setup = find_initialisers(graph, pipeline := needed_by([get_next, *makers])).values()
    used = set(pipeline)
    first = [op for op in setup if op not in makers and op.inputs[0].op in used]
    pipeline = needed_by([get_next, *makers, *first])
    if kind := next(filter(None, map(unknown_op, pipeline)), None):
        return f"this TensorFlow has no op {kind}"
    whole = graph.as_graph_def()
    if writer := file_writer(whole, [op.name for op in pipeline]):
        return f"{writer.name} would write files"
    part = v1.GraphDef(versions=whole.versions, library=whole.library)
    part.node.extend(op.node_def for op in pipeline)
    for node in chain(part.node, *(function.node_def for function in part.library.function)):
        node.device = ""
        node.attr.pop("_class", None)
    stages = [[op.name for op in ops] for ops in (first, makers, [get_next])]
    causes = [f"it gave no batch in {_FIRST_BATCH_S} s"]
    # A remote file system's retries outlast a session's timeout.
    thread = threading.Thread(target=lambda: causes.append(_failure(part, stages)), daemon=True)
    thread.start()
    thread.join(_FIRST_BATCH_S)
    return causes[-1] or None


def _failure(graph_def: Any, stages: list[list[str]]) -> str:
    config = v1.ConfigProto(device_count={"GPU": 0}, operation_timeout_in_ms=_FIRST_BATCH_S * 1000)
    try:
        with tf.Graph().as_default(), v1.Session(config=config) as session:
            tf.graph_util.import_graph_def(graph_def, name="")
            for stage in stages:
                session.run(stage)
    except tf.errors.OpError as error:
        while isinstance(error.__context__, tf.errors.OpError):  # without the Python stack
            error = error.__context__
        return re.split(r"\n| in binary running", error.message.strip())[0][:200].rstrip(".")
    return ""
