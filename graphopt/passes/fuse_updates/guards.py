"""Checks at run time that a shortcut gives what the original would, and else goes the long way.

Skipping a row is right only while its update is zero, which 0/0 and 0*inf are not. All the checks
on a device meet in one branch, whose usual side just hands on what the shortcut made.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphopt.analysis.effects import effects, needs
from graphopt.formats.function import Body
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.library import Library
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import propagate
from graphopt.graph.protos import copy_of, references
from graphopt.passes.fuse_updates.expressions import SCOPE
from graphopt.rewrite.builder import Builder

type Check = tuple[Literal["positive", "zero", "finite"], Tensor]  # of a scalar
type LongWay = Callable[[Builder, dict[Tensor, Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class _Guard:
    build: Builder
    checks: Sequence[Check]
    usual: Sequence[Tensor]
    ranks: Sequence[int]
    given: Sequence[Tensor]
    long_way: LongWay


class Guards:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._guards: dict[Node, _Guard] = {}  # by the node that stands in until `finish`

    def add(
        self,
        build: Builder,
        checks: Sequence[Check],
        usual: Sequence[tuple[Tensor, int]],
        given: Sequence[Tensor],
        long_way: LongWay,
    ) -> list[Tensor]:
        """The `usual` tensors, each with its rank, or what `long_way` builds from those `given`."""
        results, ranks = zip(*usual, strict=True)
        taken = [*results, *given, *(scalar for _, scalar in checks)]
        stand_in = build.node("IdentityN", taken, fresh=True)
        self._guards[stand_in] = _Guard(build, checks, results, ranks, given, long_way)
        return stand_in.outputs[: len(results)]

    def finish(self) -> None:
        if not self._guards:
            return
        graph = self._graph

        def guards_above(node: Node, known: dict[Node, int]) -> int:
            return max((known[s] for s in node.sources()), default=0) + (node in self._guards)

        depth, needed, after = propagate(graph, 0, guards_above), needs(graph), effects(graph)
        groups: defaultdict[Hashable, list[Node]] = defaultdict(list)
        for node, guard in self._guards.items():
            groups[guard.build.device, depth[node], needed[node], after[node]].append(node)
        for group in groups.values():
            self._branch(group)

    def _branch(self, stand_ins: list[Node]) -> None:
        graph, guards = self._graph, [self._guards[node] for node in stand_ins]
        build = guards[0].build
        # An input may have been replaced since, as by another guard's result.
        now = {
            old: new
            for node, guard in zip(stand_ins, guards, strict=True)
            for old, new in zip(
                [*guard.usual, *guard.given, *(scalar for _, scalar in guard.checks)],
                node.inputs,
                strict=True,
            )
        }
        usual = [tensor for guard in guards for tensor in guard.usual]
        taken = list(dict.fromkeys([*usual, *(t for guard in guards for t in guard.given)]))
        ways: dict[str, LongWay] = {
            "then_branch": lambda _, inner: [inner[tensor] for tensor in usual],
            "else_branch": functools.partial(_in_turn, guards),
        }
        proto = NodeDef(name=f"{SCOPE}/guard", op="StatelessIf", device=str(build.device))
        for name, way in ways.items():
            proto.attr[name].func.name = graph.library.add(_function(graph, taken, usual, way))
        proto.attr["Tcond"].type = tf.bool.as_datatype_enum
        proto.attr["Tin"].list.type.extend(t.dtype.as_datatype_enum for t in taken)
        proto.attr["Tout"].list.type.extend(t.dtype.as_datatype_enum for t in usual)
        proto.attr["output_shapes"].list.shape.extend(
            tf.TensorShape([None] * rank).as_proto() for guard in guards for rank in guard.ranks
        )
        # As one op, it spends nothing on the side not taken. But a GPU may lack a kernel for that.
        is_lowered = proto.attr["_lower_using_switch_merge"].b = build.device.type != "CPU"
        graph.supply([proto])
        holds = _all_hold(build, [(kind, now[t]) for guard in guards for kind, t in guard.checks])
        inputs = [now[tensor] for tensor in taken]
        if is_lowered:  # that ties a Switch on this device to each input, which may ask for another
            inputs = [build("Identity", tensor) for tensor in inputs]
        branch = graph.add(proto, [holds, *inputs])
        results = [
            node.output(port)
            for node, guard in zip(stand_ins, guards, strict=True)
            for port in range(len(guard.usual))
        ]
        graph.redirect(
            dict(zip(results, branch.outputs, strict=True)), {node: [branch] for node in stand_ins}
        )
        for node in stand_ins:
            graph.remove(node)


def _in_turn(guards: list[_Guard], body: Builder, inner: dict[Tensor, Tensor]) -> list[Tensor]:
    """The long ways. A branch that starts beside one that has failed reports only that it was
    cancelled, and may do so first."""
    results: list[Tensor] = []
    for guard in guards:
        last = [tensor.node for tensor in results[-1:]]
        given = {tensor: body("Identity", inner[tensor], after=last) for tensor in guard.given}
        results += guard.long_way(body, given)
    return results


def _all_hold(build: Builder, checks: list[Check]) -> Tensor:
    alike: defaultdict[tuple[str, Any], list[Tensor]] = defaultdict(list)
    for kind, scalar in dict.fromkeys(checks):
        alike[kind, scalar.dtype].append(scalar)
    verdicts = []
    for (name, _), scalars in alike.items():
        packed = build("Pack", scalars)
        if name == "finite":
            verdicts.append(build("IsFinite", packed))
        else:
            verdicts.append(build("Greater" if name == "positive" else "Equal", packed, 0))
    return build("All", build.concat(verdicts), 0)


def _function(graph: Graph, taken: list[Tensor], like: list[Tensor], way: LongWay) -> Any:
    """A FunctionDef whose results have the types of `like`, which are among those `taken`."""
    function, position = FunctionDef(), {tensor: index for index, tensor in enumerate(taken)}
    signature = function.signature
    signature.name = "guarded_update"
    for index, tensor in enumerate(taken):
        signature.input_arg.add(name=f"input_{index}", type=tensor.dtype.as_datatype_enum)
    for index, tensor in enumerate(like):
        signature.output_arg.add(name=f"output_{index}", type=tensor.dtype.as_datatype_enum)
        function.ret[f"output_{index}"] = f"input_{position[tensor]}"
    body = Body(function, graph.library)
    inner = {tensor: node.output() for tensor, node in zip(taken, body.arguments, strict=True)}
    results = way(Builder(body.graph, "long_way", Device()), inner)
    for fetch, result in zip(list(body.graph.fetches), results, strict=False):
        body.graph.rewire(fetch, [result])
    return _on_callers_host(body.to_function(), graph.library)


def _on_callers_host(function: Any, library: Library) -> Any:
    """An edge to another host costs a message in every step, even on the side not taken."""
    for proto in function.node_def:
        proto.device = str(Device().cpu) if Device.parse(proto.device).type == "CPU" else ""
        for called in references(proto):
            called.name = library.add(_on_callers_host(copy_of(library[called.name]), library))
    return function
