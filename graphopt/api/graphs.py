"""The library call for graphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from google.protobuf.message import EncodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from graphopt.api.fallback import attempt, log
from graphopt.api.gpus import for_session
from graphopt.api.settings import is_disabled, load_settings
from graphopt.compiler.driver import Compiler, refuse_new_layouts
from graphopt.compiler.producer import Producer
from graphopt.config.loading import Source
from graphopt.config.optimizer import OptimizerConfig
from graphopt.config.run import RunConfig
from graphopt.errors import GraphError
from graphopt.formats.files import MAX_BYTES
from graphopt.formats.meta_graph import declare_meta_graph, output_names, to_meta_graph_def
from graphopt.formats.saved_model import INIT_SIGNATURE, has_objects, keep_function_names
from graphopt.graph.graph import Graph
from graphopt.graph.protos import copy_of, node_name
from graphopt.graph.streams import session_config, streams_in
from graphopt.pass_report import Report, left_whole


@dataclass(frozen=True)
class Optimized:
    graph_def: Any
    meta_graph_def: Any  # None if the input was a GraphDef
    report: Report
    streams_per_gpu: int

    @property
    def session_config(self) -> Any:
        """A ConfigProto with the devices that the graph needs, for a session or worker's server."""
        return session_config(self.streams_per_gpu)


def optimize_graph(
    graph: Any,
    fetches: Sequence[Any],
    feeds: Sequence[Any] = (),
    overrides: Sequence[str] = (),
    config: Source = None,
    keep: Sequence[Any] = (),
) -> Optimized:
    """Rewrites a copy of a tf.Graph, GraphDef or MetaGraphDef so that its step runs faster.

    `fetches` are the ops and tensors that you run, or their names. `feeds` are the tensors other
    than placeholders that you may feed. `overrides` are words as on the command line, and apply on
    top of `config`, a YAML file or a dict. `keep` are ops that you run apart from the step, such
    as a GraphDef's initialisers: they go on working, but are neither sped up nor estimated.
    """
    graph_def, meta = _protos(graph)
    if is_disabled(config):
        return _unchanged(graph_def, meta, "GRAPHOPT_DISABLE is set")
    settings = load_settings(overrides, config)
    if not isinstance(config, RunConfig):  # the command starts workers of its own
        settings = for_session(settings, runs_here=False)
    with attempt("the graph", settings) as tried:
        roles = {"fetches": _names(fetches), "feeds": _names(feeds), "keep": _names(keep)}
        producer = Producer(graph_def)
        result = producer.until_it_fits(
            lambda: _rewrite(_declared(graph_def, meta, roles), graph_def, meta, settings, producer)
        )
        log("the graph", result.report)
        return result
    return _unchanged(graph_def, meta, str(tried.fault))


def _unchanged(graph_def: Any, meta: Any, reason: str) -> Optimized:
    return Optimized(graph_def, meta, left_whole("graph", reason), streams_in(graph_def))


def _declared(graph_def: Any, meta: Any, roles: dict[str, list[str]]) -> Graph:
    graph = Graph(graph_def)
    if not roles["fetches"]:
        raise GraphError("fetches is empty: name the ops or tensors that a step runs")
    for role, names in roles.items():
        try:
            graph.declare(**{role: names})
        except GraphError as error:
            raise GraphError(f"{role}: {error}") from None
    if meta is not None:
        declare_meta_graph(graph, meta)
    return graph


def _rewrite(
    graph: Graph, original: Any, meta: Any, settings: OptimizerConfig, producer: Producer
) -> Optimized:
    library = graph.library
    objects = meta is not None and has_objects(meta)
    compiler = Compiler(library, settings, objects, producer)
    if objects:
        refuse_new_layouts(settings, "the SavedModel")
        signatures = (value for key, value in meta.signature_def.items() if key != INIT_SIGNATURE)
        served = {node_name(name) for each in signatures for name in output_names(each)}
        report = compiler.callees(graph, served)
    else:
        report = compiler.graph(graph)
    if not report.changed:  # whatever was only prepared, or withdrawn, is dropped
        rewritten = copy_of(original)
    else:
        rewritten = graph.to_graph_def()
        producer.translate(rewritten)
        if objects:
            keep_function_names(original, rewritten)
    new_meta = None if meta is None else to_meta_graph_def(graph, meta, rewritten)
    return Optimized(rewritten, new_meta, report, compiler.streams_per_gpu)


def _protos(graph: Any) -> tuple[Any, Any]:
    """The GraphDef, and the MetaGraphDef if there is one."""
    too_large = GraphError("the graph is over 2 GiB, the most that a TensorFlow graph can hold")
    if not isinstance(graph, tf.Graph | GraphDef | MetaGraphDef):
        kind = type(graph).__name__
        raise GraphError(f"expected a tf.Graph, GraphDef or MetaGraphDef, not {kind}")
    try:
        if isinstance(graph, tf.Graph):
            with graph.as_default():
                graph = tf.compat.v1.train.export_meta_graph(graph=graph)
        if graph.ByteSize() > MAX_BYTES:
            raise too_large
    except EncodeError:
        raise too_large from None
    graph_def, meta = (graph, None) if isinstance(graph, GraphDef) else (graph.graph_def, graph)
    if not graph_def.node:
        raise GraphError("the graph has no nodes")
    return graph_def, meta


def _names(items: Any) -> list[str]:
    return [item if isinstance(item, str) else item.name for item in tf.nest.flatten(items or [])]
