"""Lets a tensor that a rewrite sends between hosts outgrow the 2 GiB of one gRPC message.

Every edge between hosts costs a message in every step, even a dead one, so there is no spare edge
for the excess. Instead a tensor that turns out too large stays on its host in pieces, and a ticket
travels in its place, with which the receiver fetches them by remote calls. The ordinary step only
compares a size at one end and a rank at the other.

A ticket lists the key of the first piece, the number of pieces and the letters of the sender's
device name. It must pass for a tensor of any dtype, so it holds them bit by bit, and is known by
its rank.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from graphopt.analysis.frames import frames
from graphopt.analysis.gpus import gpus
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.analysis.traffic import crossings
from graphopt.formats.function import Body
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.library import Library
from graphopt.graph.node import Node, Tensor
from graphopt.rewrite.builder import Builder, built

LIMIT_BYTES = 1 << 30
_PIECES = 4  # in the limit; a remote call holds several copies of its piece
_TICKET_RANK = 128  # no real tensor comes near it
_BITS = list(range(62))  # of each number on a ticket
_STRING_OVERHEAD_BYTES = 6  # for each element of a message


def guard_messages(graph: Graph) -> None:
    """Guards each new tensor that goes to another host and whose size only the step knows."""
    new = built(graph)
    if not new:
        return
    where, known, context = placement(graph), shapes(graph), frames(graph)
    on_gpu = gpus(graph)
    functions = functools.cache(lambda dtype: _Functions(graph.library, dtype))
    calls: list[Node] = []
    arrivals: dict[Node, dict[Tensor, Tensor]] = {}
    for crossing in crossings(graph):
        tensor = crossing.tensor
        if crossing.is_control or tensor.node not in new or not _may_outgrow(graph, tensor):
            continue
        scope, frame = graph.fresh_scope(f"{tensor.node.name}/guard"), context.of(tensor).frame
        sender = Builder(graph, scope, where[tensor.node].cpu, frame)
        receiver = Builder(graph, scope, where[crossing.users[0]].cpu, frame)
        made = functions(tensor.dtype)

        # TensorFlow moves a Switch to its input's device, and Grappler may drop an Identity.
        is_here = tensor.dtype == tf.string or not on_gpu.may_run(tensor.node)
        here = tensor if is_here else sender("Snapshot", tensor)
        sent = _call_if(sender, _is_large(sender, here), made.deposit, here, calls)
        there = receiver("EnsureShape", sent, shape=None)
        is_ticket = receiver("GreaterEqual", receiver("Rank", there), _TICKET_RANK)
        arrived = _call_if(receiver, is_ticket, made.collect, there, calls)
        if (shape := known.of(tensor)) is not None:
            arrived = receiver("EnsureShape", arrived, shape=shape)
        for user in crossing.users:
            arrivals.setdefault(user, {})[tensor] = arrived
    for user, changes in arrivals.items():
        graph.substitute(user, changes)
    graph.supply(call.proto for call in calls)


def _may_outgrow(graph: Graph, tensor: Tensor) -> bool:
    dtype = tensor.dtype
    is_plain = dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool
    if tensor.is_handle or tensor.node.op == "Const":
        return False
    return bool(dtype == tf.string or (is_plain and shapes(graph).size(tensor) is None))


def _is_large(build: Builder, tensor: Tensor) -> Tensor:
    if tensor.dtype == tf.string:
        total = build("Sum", _string_bytes(build, build("Reshape", tensor, [-1])), 0)
        return build("Greater", total, LIMIT_BYTES)
    size = build("Size", tensor, out_type=tf.int64)
    return build("Greater", size, LIMIT_BYTES // tensor.dtype.size)


def _string_bytes(build: Builder, flat: Tensor) -> Tensor:
    lengths = build.cast(build("StringLength", flat), tf.int64)
    return build("AddV2", lengths, _STRING_OVERHEAD_BYTES)


def _call_if(
    build: Builder, condition: Tensor, function: str, tensor: Tensor, calls: list[Node]
) -> Tensor:
    """The function's result if the condition holds, and else the tensor itself."""
    usual, rare = build.node("Switch", tensor, condition).outputs
    calls.append(build.node("PartitionedCall", [rare], Tout=[tensor.dtype], f=function))
    return build("Merge", [usual, calls[-1].output()])


class _Functions:
    """`deposit` gives a ticket for a tensor, and `collect` the tensor for a ticket.

    Each piece is stored with the shape of the whole.
    """

    def __init__(self, library: Library, dtype: Any) -> None:
        self._library, self._dtype = library, dtype
        self._area: dict[str, Any] = {
            "dtypes": [dtype, tf.int64],
            "shared_name": f"graphopt_pieces_{dtype.name}",
        }
        self.deposit = self._define(self._deposit, [dtype], [dtype])
        self.collect = self._define(self._collect, [dtype], [dtype])

    def _deposit(self, build: Builder, tensor: Tensor) -> list[Tensor]:
        flat = build("Reshape", tensor, [-1])
        element = build.constant(self._dtype.size, tf.int64)
        if self._dtype == tf.string:
            element = build("Max", _string_bytes(build, flat), 0)
        length = build("Maximum", build("FloorDiv", LIMIT_BYTES // _PIECES, element), 1)
        last = build("FloorDiv", build("Sub", build("Size", flat, out_type=tf.int64), 1), length)
        count = build("AddV2", last, 1)
        # Steps that run at the same time must not take each other's pieces.
        key = build("RandomUniformInt", [], build.constant(0, tf.int64), 1 << len(_BITS))
        shape = build("Shape", tensor, out_type=tf.int64)
        key = self._repeat(build, count, self._store_piece, key, flat, shape, length)[0]
        # The op names its own device, whatever resource it is given.
        device = build("IteratorGetDevice", build("DummyIterationCounter"))
        letters = build.cast(build("DecodeRaw", device, out_type=tf.uint8), tf.int64)
        numbers = build.concat([build("Pack", [key, count]), letters])
        bits = build("BitwiseAnd", build("RightShift", build.reshape_rows(numbers, [1]), _BITS), 1)
        is_text = self._dtype == tf.string
        bits = build("AsString", bits) if is_text else build.cast(bits, self._dtype)
        return [build("Reshape", bits, [-1] + [1] * (_TICKET_RANK - 1))]

    def _collect(self, build: Builder, ticket: Tensor) -> list[Tensor]:
        bits = build("Reshape", ticket, [-1, len(_BITS)])
        if self._dtype == tf.string:
            bits = build("StringToNumber", bits, out_type=tf.int64)
        numbers = build("Sum", build("LeftShift", build.cast(bits, tf.int64), _BITS), 1)
        key, count = build.gather(numbers, 0), build.gather(numbers, 1)
        letters = build.cast(build("Slice", numbers, [2], [-1]), tf.int32)
        bounds = build("Pack", [0, build("Size", letters)])
        device = build.gather(build("UnicodeEncode", letters, bounds, output_encoding="UTF-8"), 0)
        nothing = build("Slice", build("Reshape", ticket, [-1]), [0], [0])
        state = key, device, nothing, numbers
        *_, flat, shape = self._repeat(build, count, self._fetch_piece, *state)
        return [build("Reshape", flat, shape)]

    def _store_piece(self, build: Builder, turn: Tensor, *state: Tensor) -> list[Tensor]:
        key, flat, shape, length = state
        turn = build.cast(turn, tf.int64)
        start = build("Pack", [build("Mul", turn, length)])
        piece = build("StridedSlice", flat, start, build("AddV2", start, length), [1])
        own = build("AddV2", key, turn)
        stored = build.node("MapStage", own, [0, 1], [piece, shape], **self._area)
        return [build("Identity", key, after=[stored]), *state[1:]]

    def _fetch_piece(self, build: Builder, turn: Tensor, *state: Tensor) -> list[Tensor]:
        key, device, flat, _ = state
        dtypes, own = [self._dtype, tf.int64], build("AddV2", key, build.cast(turn, tf.int64))
        take = self._define(self._take, [tf.int64], dtypes)
        piece, shape = build.node("RemoteCall", device, [own], Tout=dtypes, f=take).outputs
        return [key, device, build.concat([flat, piece]), shape]

    def _take(self, build: Builder, key: Tensor) -> list[Tensor]:
        return build.node("MapUnstage", key, [0, 1], **self._area).outputs

    def _repeat(
        self, build: Builder, count: Tensor, turn: Callable[..., list[Tensor]], *state: Tensor
    ) -> list[Tensor]:
        dtypes = [tensor.dtype for tensor in state]
        body = self._define(turn, [tf.int32, *dtypes], dtypes)
        return build.node("For", 0, build.cast(count, tf.int32), 1, state, body=body).outputs

    def _define(
        self, make: Callable[..., list[Tensor]], dtypes: list[Any], results: list[Any]
    ) -> str:
        """Adds to the library the function whose nodes `make` builds, and gives its name."""
        function = FunctionDef()
        function.signature.name, function.signature.is_stateful = f"pieces{make.__name__}", True
        if make in (self._deposit, self._collect):  # one dead node a step, instead of all theirs
            function.attr["_noinline"].b = True
        for index, dtype in enumerate(dtypes):
            function.signature.input_arg.add(name=f"given_{index}", type=dtype.as_datatype_enum)
        for index, dtype in enumerate(results):
            function.signature.output_arg.add(name=f"result_{index}", type=dtype.as_datatype_enum)
            function.ret[f"result_{index}"] = "given_0"  # until the nodes are built
        body = Body(function, self._library)
        arguments = (node.output() for node in body.arguments)
        # A remote call's results must be on its target, which a request for any CPU leaves open.
        device = Device() if make == self._take else Device().cpu
        made = make(Builder(body.graph, "pieces", device), *arguments)
        for result, tensor in zip(body.graph.fetches, made, strict=False):
            body.graph.rewire(result, [tensor])
        return self._library.add(body.to_function())
