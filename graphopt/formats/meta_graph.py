"""A MetaGraphDef around the one graph type: the names it relies on, and its collections."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.control_flow_pb2 import CondContextDef, WhileContextDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
from tensorflow.core.protobuf.queue_runner_pb2 import QueueRunnerDef
from tensorflow.core.protobuf.saver_pb2 import SaverDef

from graphopt.errors import GraphError
from graphopt.graph.graph import Graph, NewVariable
from graphopt.graph.node import Node
from graphopt.graph.protos import copy_of, node_name

_KEYS = tf.compat.v1.GraphKeys
_CONTEXTS = {_KEYS.COND_CONTEXT: CondContextDef, _KEYS.WHILE_CONTEXT: WhileContextDef}
_VARIABLE_KEYS = re.compile(
    r"((trainable|moving_average|local|model|metric)_)?variables|global_step"
)
_RUNNABLE = {_KEYS.SAVERS: SaverDef, _KEYS.QUEUE_RUNNERS: QueueRunnerDef}


def declare_meta_graph(graph: Graph, meta: Any) -> None:
    """Tells the graph what the MetaGraph lets its users run, feed and look up."""

    def nodes(names: Any) -> dict[Node, None]:
        found = (graph.find(node_name(name)) for name in names)
        return dict.fromkeys(node for node in found if node)

    runnable, named, fed = _strings(meta.saver_def), [], [meta.saver_def.filename_tensor_name]
    snapshots = []
    for signature in (meta.signature_def[key] for key in sorted(meta.signature_def)):
        runnable += output_names(signature)
        fed += [name for info in signature.inputs.values() for name in _strings(info)]
    for key in sorted(meta.collection_def):
        collection = meta.collection_def[key]
        runnable += collection.node_list.value
        for entry in _entries(key, collection):
            if isinstance(entry, VariableDef):
                runnable.append(entry.initializer_name)
                snapshots.append(entry.snapshot_name)
                named += [entry.variable_name, entry.initial_value_name]
            elif key in _CONTEXTS:
                named += _strings(entry, skip="values_def")
            else:
                runnable += _strings(entry)
                fed += [entry.filename_tensor_name] if isinstance(entry, SaverDef) else []
    fed += [asset.tensor_info.name for asset in assets_of(meta)]
    graph.snapshots.update(nodes(snapshots).keys() - nodes([*runnable, *named]).keys())
    graph.roots.update(nodes([*runnable, *snapshots]))
    graph.pinned.update(nodes([*runnable, *snapshots, *named]))
    graph.declare(feeds=[name for name in fed if nodes([name])])


def output_names(signature: Any) -> list[str]:
    """The tensors behind a signature's outputs, which may be sparse or ragged."""

    def names(info: Any) -> list[str]:
        parts = info.composite_tensor.components
        return [name for part in parts for name in names(part)] if parts else _strings(info)

    return [name for key in sorted(signature.outputs) for name in names(signature.outputs[key])]


def input_names(signatures: Any, chosen: Sequence[str] = ()) -> dict[str, list[str]]:
    """The tensors behind each input of the chosen signatures, or of all.

    The parts of a sparse input are named as those of a sparse placeholder are.
    """
    found: dict[str, list[str]] = {}
    for key in chosen or sorted(signatures):
        for name, info in sorted(signatures[key].inputs.items()):
            sparse = info.coo_sparse
            tensors = {
                name: info.name,
                f"{name}/indices": sparse.indices_tensor_name,
                f"{name}/values": sparse.values_tensor_name,
                f"{name}/shape": sparse.dense_shape_tensor_name,
            }
            for alias, tensor in tensors.items():
                if tensor and tensor not in found.setdefault(alias, []):
                    found[alias].append(tensor)
    return found


def assets_of(meta: Any) -> list[Any]:
    collections = (meta.collection_def[key] for key in sorted(meta.collection_def))
    packed = (entry for collection in collections for entry in collection.any_list.value)
    return [*meta.asset_file_def, *(a for a in map(_as_asset, packed) if a is not None)]


def to_meta_graph_def(graph: Graph, original: Any, graph_def: Any) -> Any:
    """The original MetaGraphDef around the rewritten graph."""
    meta = copy_of(original)
    meta.graph_def.CopyFrom(graph_def)
    for key, collection in meta.collection_def.items():
        if key in _CONTEXTS:
            entries = list(_entries(key, collection))
            if sum(_forget_lost_values(graph, context) for context in entries):
                _store(collection, entries)
        elif graph.layouts and _VARIABLE_KEYS.fullmatch(key) and collection.bytes_list.value:
            _store(collection, _relaid(graph, list(_entries(key, collection))))
    listed = meta.meta_info_def.stripped_op_list.op
    if listed and graph_def != original.graph_def:
        known = {op.name for op in listed}
        used = tf.compat.v1.train.export_meta_graph(graph_def=graph_def, graph=tf.Graph())
        listed.extend(op for op in used.meta_info_def.stripped_op_list.op if op.name not in known)
    return meta


def _entries(key: str, collection: Any) -> Iterator[Any]:
    kind = VariableDef if _VARIABLE_KEYS.fullmatch(key) else (_CONTEXTS | _RUNNABLE).get(key)
    for data in collection.bytes_list.value if kind else ():
        try:
            yield kind.FromString(data)  # type: ignore[union-attr]
        except DecodeError:
            raise GraphError(f"the MetaGraph's collection {key!r} is damaged") from None


def _store(collection: Any, entries: list[Any]) -> None:
    collection.bytes_list.value[:] = [e.SerializeToString(deterministic=True) for e in entries]


def _as_asset(packed: Any) -> Any:
    asset = AssetFileDef()
    return asset if packed.Unpack(asset) else None


def _strings(message: Any, skip: str = "") -> list[str]:
    """All text in a message, since any of it may name a node."""
    found: list[str] = []
    for field, value in message.ListFields():
        for item in () if field.name == skip else value if field.is_repeated else [value]:
            if field.type == field.TYPE_STRING:
                found.append(item)
            elif field.type == field.TYPE_MESSAGE:
                found += _strings(item, skip)
    return found


def _forget_lost_values(graph: Graph, context: Any) -> int:
    """A control-flow context lists every tensor in it, and fails to import if one is gone."""

    def exists(name: str) -> bool:
        return graph.find(name.partition(":")[0]) is not None

    listed = context.values_def
    lost = [name for name in listed.values if not exists(name)]
    outside = [k for k, v in listed.external_values.items() if not (exists(k) and exists(v))]
    listed.values[:] = [name for name in listed.values if exists(name)]
    for name in outside:
        del listed.external_values[name]
    nested = (getattr(c, c.WhichOneof("ctxt")) for c in context.nested_contexts)
    return len(lost) + len(outside) + sum(_forget_lost_values(graph, inner) for inner in nested)


def _relaid(graph: Graph, variables: list[Any]) -> list[Any]:
    """The collection with each replaced variable's successors in its place."""
    successors: dict[str, list[NewVariable]] = {}
    for new in graph.new_variables:
        successors.setdefault(new.like, []).append(new)
    entries = []
    for old in variables:
        name = node_name(old.variable_name)
        if name not in graph.layouts:
            entries.append(old)
        entries += [_variable_def(new, old) for new in successors.get(name, ())]
    return entries


def _variable_def(new: NewVariable, old: Any) -> Any:
    entry = VariableDef(
        variable_name=new.handle.output().name,
        initializer_name=new.initializer.name,
        snapshot_name=new.snapshot.output().name,
        is_resource=old.is_resource,
        trainable=old.trainable and new.handle.attr("dtype").type != tf.bool.as_datatype_enum,
    )
    if new.rows is not None:
        row = [dim.size for dim in new.handle.attr("shape").shape.dim][1:]
        saved = entry.save_slice_info_def
        saved.full_name = old.save_slice_info_def.full_name or new.like
        saved.full_shape[:] = [new.total_rows, *row]
        saved.var_offset[:] = [new.rows.start] + [0] * len(row)
        saved.var_shape[:] = [len(new.rows), *row]
    return entry
