"""Refuses a step that could only hang or fail on the cluster, and says what it lacks."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from graphopt.errors import WorkloadError
from graphopt.workloads.discovery import needed_by, unknown_op

_WAITS = re.compile(
    r"QueueDequeue\w*|(Map|OrderedMap)?Unstage\w*|\w*AccumulatorTakeGradient|BarrierTakeMany"
)
_FILLS = re.compile(
    r"QueueEnqueue\w*|(Map|OrderedMap)?Stage|\w*AccumulatorApplyGradient|BarrierInsertMany"
)
_STORES = re.compile(r"\w*Queue(V2)?|\w*ConditionalAccumulator|Barrier")
_CALLS_PYTHON = re.compile(r"(Eager)?PyFunc(Stateless)?")
_ONLY_REWRITE = "or only rewrite the graph with mode=optimize"


def check_runs(needed: Sequence[Any], starting: Sequence[Any]) -> None:
    """`needed` are the step's ops, and `starting` those of its set-up."""
    for op in (*needed, *starting):
        if kind := unknown_op(op):
            raise WorkloadError(
                f"{op.name} uses the op {kind}, which TensorFlow {tf.__version__} does not have; "
                f"load it with cluster.op_libraries=[<file.so>], {_ONLY_REWRITE}"
            )
    fills = [(op, _stores(op)) for op in (*needed, *starting) if _FILLS.fullmatch(op.type)]
    for op in needed:
        if _CALLS_PYTHON.fullmatch(op.type):
            raise WorkloadError(
                f"{op.name} ({op.type}) calls Python code, which the cluster's tasks do not have; "
                f"give its outputs in workload.batches, {_ONLY_REWRITE}"
            )
        if _WAITS.fullmatch(op.type):
            stores = _stores(op)
            fillers = (filler for filler, filled in fills if filled.keys() & stores.keys())
            if all(op in needed_by([filler]) for filler in fillers):
                raise WorkloadError(_waiting(op, next(iter(stores.values()), op.name)))


def _stores(op: Any) -> dict[Hashable, str]:
    """The names of the queues that the op may work on, by what makes two of them one."""
    if "tage" in op.type:  # a staging area has no handle
        holders = [op]
    else:
        holders = [each for each in needed_by(op.inputs[:1]) if _STORES.fullmatch(each.type)]
    return {each.get_attr("shared_name") or each.name: each.name for each in holders}


def _waiting(op: Any, store: str) -> str:
    everything = op.graph.get_operations()
    tokens = [o.name for o in everything if "sync_token_q" in o.name and _STORES.fullmatch(o.type)]
    if tokens and ("Accumulator" in op.type or store in tokens):
        return (
            f"{op.name} ({op.type}) waits for other replicas: SyncReplicasOptimizer paces them "
            f"with the queue {tokens[0]}, which only the job's own chief fills. Export the graph "
            f"with the optimizer that it wraps, {_ONLY_REWRITE}"
        )
    source = "a staging area" if store == op.name else f"the queue {store}"
    return (
        f"{op.name} ({op.type}) waits for input from {source}, which the step does not "
        f"fill; give its outputs in workload.batches, {_ONLY_REWRITE}"
    )
