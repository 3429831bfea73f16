"""Runs the pipeline on a graph and on the functions inside it: calls, loops and branches."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphopt.analysis.check import check
from graphopt.analysis.collectives import sparse_all_reduce
from graphopt.analysis.effects import Nodes, Traces, effects, needs, step_nodes
from graphopt.analysis.lowering import lowered
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import constant, shapes, variable_of
from graphopt.compiler.guard import raises_traffic, withdrawn
from graphopt.compiler.pipeline import Pipeline
from graphopt.compiler.producer import Producer
from graphopt.config.optimizer import OptimizerConfig
from graphopt.errors import ConfigError, GraphError
from graphopt.formats.function import Argument, Body, colocate_with_resources
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.library import DATASET_LOOP, MAX_DEPTH, Library, passed_through
from graphopt.graph.node import Node, Tensor
from graphopt.graph.protos import references
from graphopt.graph.streams import has_streams, inherit_mark
from graphopt.pass_report import FUNCTIONS, PassReport, Report, combined, empty_report, left_whole


class Compiler:
    """Adds the functions that it rewrites to `library`, beside the originals.

    `portable` functions name no task of their own: any worker may call them, and they load
    without a cluster.
    """

    def __init__(
        self,
        library: Library,
        config: OptimizerConfig,
        portable: bool = False,
        producer: Producer | None = None,
    ) -> None:
        self._library, self._config, self._portable = library, config, portable
        self._producer = producer or Producer()
        self._depth = 0
        self.streams_per_gpu = 1

    def graph(self, graph: Graph) -> Report:
        """Rewrites it in place. If the report has no change, go on with the original instead."""
        self.streams_per_gpu, graph.gpus = graph.streams_per_gpu, self._config.cluster.gpus
        pipeline = Pipeline(graph, self._config, self._producer)
        return self._finish(graph, pipeline, list(pipeline.prepare()))

    def callees(self, graph: Graph, names: Collection[str]) -> Report:
        """Rewrites the functions of the step's calls among `names`, and nothing of the graph."""
        self.streams_per_gpu = graph.streams_per_gpu
        check(graph)
        stage, calls = (
            PassReport(FUNCTIONS),
            [node for node in step_nodes(graph) if node.name in names],
        )
        return combined(empty_report(), [stage], self._functions_in(graph, calls, stage))

    def function(
        self,
        name: str,
        arguments: Sequence[Argument],
        caller: Device,
        call: Node | None = None,
        wanted_by: Sequence[Nodes] = (),
        given_after: Sequence[Traces] = (),
    ) -> tuple[str, Report]:
        """The name of the rewritten function, which is `name` if nothing could be improved.

        Where it may run only in part, `wanted_by` has the caller's roots that need each result,
        and `given_after` the side effects before each argument.
        """
        try:
            body = Body(self._library[name], self._library, arguments)
            graph = body.graph
            graph.client, graph.portable = caller, self._portable
            graph.gpus = self._config.cluster.gpus
            graph.wanted_by = dict(zip((n.name for n in graph.fetches), wanted_by, strict=False))
            graph.given_after = dict(
                zip((n.name for n in body.arguments), given_after, strict=False)
            )
            graph.streams_per_gpu = max(graph.streams_per_gpu, self.streams_per_gpu)
            if call is not None:
                for node in body.nodes:
                    inherit_mark(node.proto, call.proto)
            prepared, devices = [], _devices(graph)
            pipeline = Pipeline(graph, self._config, self._producer)
            for done in pipeline.prepare():
                prepared.append(done)
                if done.only_prepares:  # what it adds is still the user's own placement
                    devices = _devices(graph)
        except GraphError as error:
            return name, left_whole(name, str(error))
        self._depth += 1
        report = self._finish(graph, pipeline, prepared)
        self._depth -= 1
        if not report.changed:
            return name, report
        moved = [node for node in graph if devices.get(node) != node.proto.device]
        handles = [node for node in body.arguments if node.output().is_handle]
        if graph.streams_per_gpu > 1:  # the caller's GPUs are not numbered by stream yet
            handles = [n for n in handles if not has_streams(Device.parse(n.proto.device))]
        if not self._portable:  # a tie from an op on the CPU would take a variable off its GPU
            asked = {node: Device.parse(node.proto.device) for node in handles}
            handles = [node for node in handles if asked[node].type or asked[node].task is None]
        # Inlining replaces the arguments, so the ties go to ops that use them.
        leaders = [
            (_first_user(graph, node), node.proto.device)
            for node in handles
            if placement(graph).host(node) != caller
        ]
        followers = colocate_with_resources(graph, moved, leaders)
        if self._portable:
            for node in followers:
                graph.set_device(node, "")
            if any(node.op == "Bitcast" and node not in devices for node in graph):
                _refuse_gradients(graph)
        return self._library.add(body.to_function()), report

    def _finish(self, graph: Graph, pipeline: Pipeline, prepared: list[PassReport]) -> Report:
        stage = PassReport(FUNCTIONS)
        inner = self._functions_in(graph, step_nodes(graph), stage)
        report = pipeline.run()
        self.streams_per_gpu = max(self.streams_per_gpu, graph.streams_per_gpu)
        # A loop's own traffic may grow so that its body's, in every turn, can fall. And mirrored
        # workers must all keep one plan, whatever each estimates.
        is_judged = self._config.is_default and not any(
            n.op.startswith("Collective") for n in graph
        )
        hoisted = any(done.rewrites and not done.only_prepares for done in [*prepared, stage])
        if is_judged and not hoisted and raises_traffic(report):
            return withdrawn(report, FUNCTIONS, graph.name)
        return combined(report, [*prepared, stage], inner)

    def _functions_in(
        self, graph: Graph, nodes: Iterable[Node], stage: PassReport
    ) -> list[tuple[str, Report]]:
        """Points the nodes at rewritten functions. Gives a report for each function."""
        reports = []
        changed = []
        for node in [
            node for node in nodes if node.op in ops.FUNCTIONAL or node.op == DATASET_LOOP
        ]:
            if sparse_all_reduce(graph, node):  # fuse_collectives must find it as it was traced
                continue
            reason = self._library.why_whole(node)
            if reason or self._depth == MAX_DEPTH:
                stage.skip(node.name, reason or "it is nested too deeply")
                continue
            arguments = self._arguments(graph, node)
            # A branch may be on a ps task, as those of Keras's optimizers are.
            is_entry = self._portable and not graph.closed
            caller = Device() if is_entry else placement(graph).host(node)
            in_part = not self._portable and node in lowered(graph)
            parts = (needs(graph).results[node], effects(graph).arguments(node)) if in_part else ()
            for reference in references(node.proto):
                is_test = node.op in ops.LOOPS and reference.name == node.attr("cond").func.name
                name, report = self.function(
                    reference.name, arguments, caller, node, *(() if is_test else parts)
                )
                reports.append((node.name, report))
                if name != reference.name:
                    stage.rewrote("rewritten function", node.name, reference.name)
                    reference.name = name
                    changed.append(node.proto)
        graph.supply(changed)
        return reports

    def _arguments(self, graph: Graph, node: Node) -> list[Argument]:
        passed = node.inputs[1:] if node.op in ops.BRANCHES else node.inputs
        known = [_describe(graph, tensor) for tensor in passed]
        if node.op not in ops.LOOPS:
            return known
        # Of a value that the loop changes, only the rank holds for every iteration.
        kept = passed_through(self._library[node.attr("body").func.name])
        return [
            argument if port in kept else Argument(_rank_only(shapes(graph).of(node.output(port))))
            for port, argument in enumerate(known)
        ]


def refuse_new_layouts(config: OptimizerConfig, owner: str) -> None:
    fuse = config.settings("fuse_and_shard")
    if config.runs("fuse_and_shard") and fuse.relays_variables:
        key = "merge_tables" if fuse.merge_tables else "num_shards"
        raise ConfigError(
            f"passes.fuse_and_shard.{key} would replace variables that {owner} owns. To split "
            "tables, give ParameterServerStrategy a variable_partitioner"
        )


def _devices(graph: Graph) -> dict[Node, str]:
    return {node: node.proto.device for node in graph}


def _first_user(graph: Graph, handle: Node) -> Node:
    """An op that runs where the resource lives, or else the handle itself."""
    users = graph.consumers(handle.output())
    return next((u for u in users if u.op not in ops.FUNCTIONAL and not ops.is_pure(u.op)), handle)


def _describe(graph: Graph, tensor: Tensor) -> Argument:
    if tensor.dtype != tf.resource:
        # A sparse gradient enters a branch with its table's shape, as under loss scaling.
        is_shape = graph.closed and tensor.dtype.is_integer and shapes(graph).rank(tensor) == 1
        return Argument(
            shapes(graph).of(tensor), value=constant(graph, tensor) if is_shape else None
        )
    where = placement(graph)
    device = str(where[tensor.node]) if tensor.node.op not in ops.FUNCTIONAL else ""
    if (variable := variable_of(tensor)) is None:
        return Argument(device=device)
    name = variable.attr("shared_name").s.decode(errors="replace") or variable.name
    return Argument(shapes(graph).stored(tensor), device, variable.attr("dtype").type, name)


def _rank_only(shape: Any) -> Any:
    return None if shape is None else (None,) * len(shape)


def _refuse_gradients(graph: Graph) -> None:
    """Once saved and loaded, a function is differentiated as it stands, and a gradient would end
    unnoticed at a Bitcast."""
    for result in list(graph.fetches):
        if result.inputs and (dtype := result.inputs[0].dtype).is_floating:
            source = result.inputs[0].node
            if source not in graph.pinned:
                proto = NodeDef(name="graphopt/no_gradient", op="PreventGradient")
                proto.attr["T"].type = dtype.as_datatype_enum
                proto.attr["message"].s = b"graphopt rewrote this function; use the original"
                graph.rewire(result, [graph.add(proto, result.inputs).output()])
