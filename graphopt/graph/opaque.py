"""Ops that this TensorFlow does not know, such as Horovod's.

Their nodes are kept as they are, and taken to be stateful. Only the types of their outputs must be
worked out, which the nodes that use them give away.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tensorflow.core.framework.types_pb2 import DT_FLOAT

from graphopt.graph import ops
from graphopt.graph.library import Library
from graphopt.graph.node import Node, input_args
from graphopt.graph.protos import copy_of

MARK = "_graphopt_stands_for"  # on a stand-in: the op that it replaces
_MOST_OUTPUTS = 1 << 16  # a damaged file may name any port


def output_types(graph_def: Any) -> dict[str, tuple[int, ...]]:
    """By name, for each node whose op is unknown."""
    functions = {each.signature.name: each.signature for each in graph_def.library.function}
    kinds = {proto.op for proto in graph_def.node} - functions.keys()
    unknown = {kind for kind in kinds if ops.op_def(kind) is None}
    if not unknown:
        return {}
    opaque = {proto.name: proto for proto in graph_def.node if proto.op in unknown}
    wanted: defaultdict[str, dict[int, int | None]] = defaultdict(dict)
    for user in graph_def.node:
        if any(source.partition(":")[0] in opaque for source in user.input):
            types = _input_types(user, functions)
            for source in user.input:
                (name, _, port), dtype = source.partition(":"), next(types, None)
                if name in opaque and (port.isdecimal() or not port):
                    ports = wanted[name]
                    ports[int(port or 0)] = dtype or ports.get(int(port or 0))
    return {name: _filled(wanted[name], proto) for name, proto in opaque.items()}


def make_stand_in(proto: Any, dtypes: tuple[int, ...]) -> None:
    """Turns the NodeDef into one that TensorFlow can import, and knows as little about."""
    proto.attr.clear()
    proto.attr[MARK].s = proto.attr["token"].s = proto.op.encode()
    proto.attr["Tin"].list.SetInParent()
    proto.attr["Tout"].list.type.extend(dtypes)
    proto.op = "PyFunc"
    sources = (source.lstrip("^").partition(":")[0] for source in proto.input)
    proto.input[:] = [f"^{name}" for name in dict.fromkeys(sources)]


def importable(graph_def: Any) -> Any:
    """A copy with a stand-in for each unknown op. It runs as long as no step needs one."""
    copy, types = copy_of(graph_def), output_types(graph_def)
    library = Library(graph_def.library.function)
    for proto in copy.node:
        if proto.name in types:
            make_stand_in(proto, types[proto.name])
        elif proto.op in ops.CALLS and (op := library.unknown_op_in(proto)):
            proto.op = op
            make_stand_in(proto, tuple(proto.attr["Tout"].list.type))
    return copy


def _input_types(proto: Any, functions: dict[str, Any]) -> Iterator[int | None]:
    if proto.op in functions:
        yield from (arg.type for arg in functions[proto.op].input_arg)
    attr = Node(proto).attr
    for arg in input_args(proto.op):
        if arg.list_attr:
            yield from listed.list.type if (listed := attr(arg.list_attr)) else ()
        else:
            dtype = given.type if arg.type_attr and (given := attr(arg.type_attr)) else arg.type
            count = number.i if arg.number_attr and (number := attr(arg.number_attr)) else 1
            yield from [dtype] * min(count, len(proto.input))


def _filled(ports: dict[int, int | None], proto: Any) -> tuple[int, ...]:
    """An output that no known op uses is never touched, so a guess will do for it."""
    guess = next((proto.attr[key].type for key in ("T", "dtype") if key in proto.attr), 0)
    count = min(max(ports, default=0) + 1, _MOST_OUTPUTS)
    return tuple(ports.get(port) or guess or DT_FLOAT for port in range(count))
