"""A penalty on a split table joins its parts on the worker. It is worked out part by part instead,
so that each share can go to its own task."""

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.frames import TOP, frames
from graphopt.analysis.joining import sums_in_any_order
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import constant, controls_of, shapes, static
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.push_down.regions import ELEMENTWISE, LARGE_BYTES
from graphopt.passes.push_down.rows import Builders, Refused
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire

_SPREADERS = ("Tile", "BroadcastTo", "Fill")
_MOST_NODES = 128


def work_by_parts(graph: Graph, report: PassReport) -> None:
    plans = []
    for node in step_nodes(graph):
        if node.op == "ConcatV2" and _joins_a_table(graph, node):
            try:
                plans.append(_Plan(graph, node))
            except Refused as reason:
                report.skip(node.output().name, str(reason))
    if not plans:
        return
    builders, claimed = Builders(graph), set[Node]()
    for plan in plans:
        if claimed.isdisjoint(own := [*plan.tall, *plan.ends]):
            claimed.update(own)
            report.rewrote("work by parts", plan.join.name, f"{len(plan.rows)} parts")
            plan.rewrite(builders.beside(plan.join))


def _joins_a_table(graph: Graph, join: Node) -> bool:
    where, known = placement(graph), shapes(graph)
    for part in join.inputs[:-1]:
        while part.node.op == "Identity":
            part = part.node.inputs[0]
        is_read = part.node.op == "ReadVariableOp" or part.node.op in ops.REF_VARIABLES
        if not is_read or where.host(part.node) == where.host(join) or known.size(part) is None:
            return False
    dtype = join.output().dtype
    is_precise = dtype.is_floating and sums_in_any_order(dtype)
    is_large = known.estimated_bytes(join.inputs[0]) >= LARGE_BYTES
    return is_precise and is_large and constant(graph, join.inputs[-1]) == 0


class _Plan:
    """`tall` nodes have a row for each of the table's. `ends` sum those up or cut them apart."""

    def __init__(self, graph: Graph, join: Node) -> None:
        self._graph, self._shapes, self.join = graph, shapes(graph), join
        self._shape = static(self._shapes.of(join.output())) or ()
        self.rows = [(static(self._shapes.of(part)) or ())[0] for part in join.inputs[:-1]]
        self.tall, self.ends = [join], dict[Node, int | None]()  # the part that an end takes
        step, where = step_nodes(graph), placement(graph)
        for node in self.tall:
            beside = where.host(node) == where.host(join) and frames(graph).of(node) == TOP
            if node in graph.pinned or not beside or len(self.tall) > _MOST_NODES:
                raise Refused("the split table is needed in one piece")
            if node.op in ELEMENTWISE:
                self._add([tensor.node for tensor in node.inputs if self._is_tall(tensor)])
            for user in graph.consumers(node.output()):
                if user in step and user.op in ELEMENTWISE:
                    self._add([user])
                elif user in step:
                    self.ends[user] = self._part_taken(user, node.output())

    def _is_tall(self, tensor: Tensor) -> bool:
        shape = static(self._shapes.of(tensor))
        if shape is None or len(shape) > len(self._shape):
            raise Refused("the split table is used with a tensor of another shape")
        return len(shape) == len(self._shape) and shape[0] != 1

    def _add(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node in self.tall:
                continue
            fits = self._shapes.of(node.output()) == self._shape
            if not fits or not (node.op in ELEMENTWISE or self._is_uniform(node)):
                raise Refused(f"a {node.op} needs the split table in one piece")
            self.tall.append(node)

    def _is_uniform(self, node: Node) -> bool:
        """One number in every place, as in the gradient of a sum."""
        return node.op in _SPREADERS and self._shapes.size(_number_in(node)) == 1

    def _part_taken(self, end: Node, tall: Tensor) -> int | None:
        """None if it sums over all rows."""
        graph = self._graph
        if end.op == "L2Loss":
            return None
        if end.op in ("Sum", "Mean") and end.inputs[0] == tall:
            axes = constant(graph, end.inputs[1])
            if axes is not None and 0 in axes.ravel() % len(self._shape):
                return None
        if end.op == "Slice" and (offsets := end.inputs[1]).node.op == "ConcatOffset":
            given = [constant(graph, tensor) for tensor in offsets.node.inputs]
            parts = [[rows, *self._shape[1:]] for rows in self.rows]
            same = [None if each is None else each.tolist() for each in given] == [0, *parts]
            if same and not graph.is_fed(offsets.node):
                size = constant(graph, end.inputs[2])
                if size is not None and size.tolist() == parts[offsets.port]:
                    return offsets.port
        raise Refused(f"a {end.op} needs the split table in one piece")

    def rewrite(self, build: Builder) -> None:
        graph, join = self._graph, self.join
        arrived = [
            build.node("Identity", part, after=controls_of(join), fresh=True)
            for part in join.inputs[:-1]
        ]
        copies = {join: arrived}

        def parts_of(node: Node) -> list[Node]:
            if node not in copies:
                copies[node] = [part_of(node, index) for index in range(len(self.rows))]
            return copies[node]

        def part_of(node: Node, index: int) -> Node:
            if node.op in _SPREADERS:
                shape = [self.rows[index], *self._shape[1:]]
                number, after = _number_in(node), controls_of(node)
                return build.node("BroadcastTo", number, shape, after=after, fresh=True)
            inputs = [
                parts_of(t.node)[index].output() if t.node in self.tall else t for t in node.inputs
            ]
            return build.copy(node, inputs, node.controls)

        def ended(end: Node, index: int | None) -> Node:
            if index is not None:
                # A write that followed the slice followed every read. A function's own edges
                # order its reads and writes.
                after = [*controls_of(end), *(() if graph.closed else arrived)]
                part = parts_of(end.inputs[0].node)[index].output()
                return build.node("Identity", part, after=after, fresh=True)
            sums = [part.output() for part in parts_of(end)]
            if end.op == "Mean":
                pairs = zip(sums, self.rows, strict=True)
                sums = [build("Mul", mean, rows / self._shape[0]) for mean, rows in pairs]
            return build.node("AddN", sums, fresh=True)

        replacements = {end: ended(end, index) for end, index in self.ends.items()}
        awaited = [n for n in self.tall if any(n in user.controls for user in graph.users(n))]
        signals = {
            # Waiting for its input alone keeps one part's task from waiting for another's.
            node: list(node.sources()) if node.op in _SPREADERS else parts_of(node)
            for node in awaited
        }
        graph.redirect({}, signals)
        orphans = [source for end in self.ends for source in end.sources()]
        graph.replace(replacements)
        retire(graph, self.tall, orphans)


def _number_in(spreader: Node) -> Tensor:
    return spreader.inputs[spreader.op == "Fill"]
