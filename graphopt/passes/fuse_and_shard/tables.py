"""Rewrites each stage of lookups or updates onto one route."""

from collections import Counter
from collections.abc import Hashable, Sequence

from graphopt.analysis.gpus import gpus
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import constant, shapes, static
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_and_shard.keys import Listed, Slot, Span, Table
from graphopt.passes.fuse_and_shard.parts import Part
from graphopt.passes.fuse_and_shard.relayout import Relayout
from graphopt.passes.fuse_and_shard.routing import Route
from graphopt.passes.fuse_and_shard.stages import Stage
from graphopt.passes.fuse_and_shard.units import Unit
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import swap
from graphopt.rewrite.copying import copy_subgraph


def bypass_routing(graph: Graph, units: list[Unit]) -> None:
    """Whatever waits on routing that is about to go waits on that routing's inputs instead."""
    routing = {node for unit in units for node in unit.routing}
    inputs = {tensor.node for unit in units for tensor in unit.inputs}
    stand_ins: dict[Node, list[Node]] = {}
    for unit in units:
        for node in unit.routing:
            if any(node in user.controls for user in graph.users(node)):
                found = [node]
                for inner in found:
                    if inner in routing:
                        data = (
                            t.node for t in inner.inputs if t.node in routing or t.node in inputs
                        )
                        found += [
                            n for n in dict.fromkeys((*data, *inner.controls)) if n not in found
                        ]
                kept = [source for source in found if source not in routing]
                # A control edge from a Switch would not carry its branch.
                if not any(source.op in ops.SWITCH for source in kept):
                    stand_ins[node] = kept
    graph.redirect({}, stand_ins)


class TableRewriter:
    """New nodes are built first and swapped in at the end, so that one stage can feed the next."""

    def __init__(self, graph: Graph, relayout: Relayout, report: PassReport) -> None:
        self._graph, self._relayout, self._report = graph, relayout, report
        self._where, self._shapes = placement(graph), shapes(graph)
        self._gpus = gpus(graph)
        self._routed: dict[Hashable, tuple[Route, Stage, Table]] = {}  # each lookup, by `_use`
        self._results: dict[Node, Node] = {}
        self._signals: dict[Node, list[Node]] = {}  # new nodes that stand for an old one's control
        self._replaced: list[Node] = []
        self._update_order: dict[Hashable, list[Tensor]] = {}

    def rewrite(self, stages: list[Stage]) -> None:
        updates = [unit for stage in stages if stage.kind == "update" for unit in stage.units]
        self._update_order = {_identity(unit): unit.ids for unit in updates}
        for stage in stages:
            emit = {"stitch": self._look_up, "sum": self._pool, "update": self._update}[stage.kind]
            emit(stage)
            for unit in stage.units:
                self._replaced += unit.routing
                self._report.rewrote(unit.rule.name, unit.subject, f"{len(unit.parts)} parts")
        self._graph.redirect({}, self._signals)
        orphans = [t.node for unit in updates for part in unit.parts for t in part.split_inputs]
        swap(self._graph, self._results, [*self._replaced, *self._relayout.old_updates()], orphans)

    def _table(self, units: list[Unit], ids: list[Tensor], number: int) -> Table:
        spans = []
        for index, part in enumerate(units[0].parts):
            device = self._gpus.beside(part.table.node)
            own = Slot((number, index), device, part.dtype, part.shape[1:])
            placed = self._relayout.spans(part) or [(0, own, 0)]
            spans += [Span(index, *place) for place in placed]
        name = units[0].parts[0].store.name
        rows = tuple(part.shape[0] for part in units[0].parts)
        return Table(name, units[0].layout, rows, tuple(spans), ids)

    def _route(
        self, stage: Stage, tables: list[Table], blocks: Sequence[list[Listed]] = ()
    ) -> Route:
        scope = self._graph.fresh_scope("graphopt/route")
        build = Builder(self._graph, scope, stage.home, stage.context.frame)
        return Route(build, tables, stage.dedup, stage.waits, blocks)

    def _copy_body(
        self, part: Part, slot: Slot, there: Builder, changes: dict[Tensor, Tensor]
    ) -> Node:
        if slot.is_new:
            changes = {**changes, part.table: self._relayout.table_for(part, slot)}
        taken = [tensor for node in part.body for tensor in node.inputs]
        axes = [t for t in taken if t.node.op == "Const" and t.node in part.match.nodes]
        # An axis keeps its own waits: Grappler drops the route's where ids that are fed imply them.
        local = {
            axis: there.copy(axis.node, after=axis.node.controls).output()
            if axis.node.controls
            else there.constant(constant(self._graph, axis))
            for axis in axes
        }
        copy = copy_subgraph(there, part.body, local | changes)[part.anchor]
        self._graph.rename(copy, f"{there.scope}/{part.store.name.replace(':', '_')}")  # for errors
        return copy

    def _look_up(self, stage: Stage) -> None:
        same_table: dict[Hashable, list[Unit]] = {}
        for unit in stage.units:
            reads = tuple((p.table, *(c for n in p.body for c in n.controls)) for p in unit.parts)
            same_table.setdefault((unit.rule.name, unit.layout, reads), []).append(unit)
        groups, tables = list(same_table.values()), []
        for number, units in enumerate(groups):
            ids = [unit.ids[0] for unit in units]
            wanted = self._update_order.get(_identity(units[0]), [])
            # In its update's order, the route can serve the update too.
            ids = wanted if Counter(wanted) == Counter(ids) else list(dict.fromkeys(ids))
            tables.append(self._table(units, ids, number))
        listed = {u: (t, u.ids[0]) for units, t in zip(groups, tables, strict=True) for u in units}
        # A list that is wanted twice cannot lie in two places.
        wanted_once = Counter([*listed.values(), *((t, ids) for t in tables for ids in t.ids)])
        blocks = [[listed[unit] for unit in block] for block in stage.blocks]
        blocks = [block for block in blocks if all(wanted_once[each] == 2 for each in block)]
        # Interleaving changes the order in which a shared table's gradients are summed.
        blocks = [block for block in blocks if all(table.may_reorder for table, _ in block)]
        route = self._route(stage, tables, blocks)
        uses = [_use(stage, units[0], t) for units, t in zip(groups, tables, strict=True)]
        if len(set(uses)) == len(tables):
            self._routed.update(
                (use, (route, stage, t)) for use, t in zip(uses, tables, strict=True)
            )

        parts_of: dict[Slot, list[Part]] = {}
        for units, table in zip(groups, tables, strict=True):
            for span in table.spans:
                parts_of.setdefault(span.slot, []).extend(unit.parts[span.part] for unit in units)
        replies = []
        for request in route.requests:
            rows = []
            for index, slot in enumerate(request.slots):
                first = parts_of[slot][0]
                local = request.ids(first.ids.dtype)[index]
                gather = self._copy_body(first, slot, request.there, {first.ids: local})
                rows.append(gather.output())
                for part in parts_of[slot]:
                    self._signals.setdefault(part.anchor, []).append(gather)
            replies.append(request.there.concat(rows))
            request.reply = replies[-1].node
        stitched = route.stitch(replies)
        for unit, own in listed.items():
            self._deliver(unit, stage, route, stitched[own])

    def _deliver(self, unit: Unit, stage: Stage, route: Route, rows: Tensor) -> None:
        assert unit.output is not None
        build, ids, row = route.build, unit.ids[0], unit.parts[0].shape[1:]
        after = unit.output.controls if len(unit.parts) > 1 else ()
        if self._shapes.rank(ids) == 1:
            result = build.node("Identity", rows, after=after, fresh=True)
        else:
            known = self._shapes.of(ids)
            dims = static(known)
            if dims is None and known and (inner := static(known[1:])) and all(inner):
                dims = (-1, *inner)
            shape = build.concat([build("Shape", ids), row]) if dims is None else [*dims, *row]
            result = build.node("Reshape", rows, shape, after=after, fresh=True)
        self._finish(unit, result)
        for node in unit.parts[0].postprocessing:
            self._graph.move(node, stage.home)

    def _finish(self, unit: Unit, result: Node) -> None:
        assert unit.output is not None
        self._results[unit.output] = result
        self._replaced += [n for part in unit.parts for n in part.body if n is not unit.output]

    def _pool(self, stage: Stage) -> None:
        """Each variable sums its own share, and the partial sums are added."""
        (unit,) = stage.units
        table, part = self._table([unit], unit.ids, 0), unit.parts[0]
        route = self._route(stage, [table])
        shares = {tensor: route.scatter({table: [tensor]}) for (tensor,) in unit.rows.values()}
        partial = []
        for request in route.requests:
            for index, slot in enumerate(request.slots):
                changes = {old: request.spread(new[request])[index] for old, new in shares.items()}
                changes[part.ids] = request.ids(part.ids.dtype)[index]
                partial.append(self._copy_body(part, slot, request.there, changes).output())
        self._finish(unit, route.build.node("AddN", partial, fresh=True))

    def _update(self, stage: Stage) -> None:
        units = stage.units
        tables = [self._table([unit], unit.ids, number) for number, unit in enumerate(units)]
        route, tables = self._lookups_route(stage, tables) or (self._route(stage, tables), tables)
        pairs = list(zip(tables, units, strict=True))
        after = [node for node in stage.waits if node not in route.waits]
        values = {
            table: [self._as_rows(route.build, tensor, unit.parts[0]) for tensor in tensors]
            for table, unit in pairs
            for tensors in unit.rows.values()
        }
        part_of = {s.slot: unit.parts[s.part] for table, unit in pairs for s in table.spans}
        for request, share in route.scatter(values, after).items():
            if request.reply:  # the lookups go first, even if the gradient does not depend on them
                share = request.there("Identity", share, after=[request.reply])
            for index, (slot, rows) in enumerate(
                zip(request.slots, request.spread(share), strict=True)
            ):
                part = part_of[slot]
                changes = {
                    taken: rows
                    if part.rule.split[name] == "row"
                    else request.ids(taken.dtype)[index]
                    for taken, name in part.split_inputs.items()
                }
                if slot.is_new:
                    self._relayout.copy_update(part, slot, changes, request.there)
                else:
                    self._feed(part, changes)
        for unit in units:
            for part in unit.parts:
                replaced = part.match.nodes if part.rule.yields else part.body
                self._replaced += [node for node in replaced if node is not part.anchor]
                self._replaced += [part.anchor] if part.rule.yields else []

    def _lookups_route(self, stage: Stage, tables: list[Table]) -> tuple[Route, list[Table]] | None:
        """It has the ids where they are needed already. It can serve if using it runs no more, and
        if the stage updates every table of the requests that it uses."""
        uses = [_use(stage, unit, table) for unit, table in zip(stage.units, tables, strict=True)]
        found = [self._routed[use] for use in dict.fromkeys(uses) if use in self._routed]
        if len(found) < len(tables) or len({route for route, _, _ in found}) > 1:
            return None
        (route, earlier, _), own = found[0], [table for _, _, table in found]
        kinds = {table.kind for table in own}
        whole_requests = len(own) == sum(table.kind in kinds for table in route.tables)
        return (route, own) if whole_requests and stage.needed_by <= earlier.needed_by else None

    def _feed(self, part: Part, changes: dict[Tensor, Tensor]) -> None:
        """The update stays as it is, and takes its ids and gradients from the route."""
        for taker in part.takers:
            inputs = [changes.get(tensor, tensor) for tensor in taker.inputs]
            self._graph.rewire(taker, inputs, [*taker.controls, *part.dropped_waits(taker)])
        for node in part.body:  # the route has brought the rows to the table
            if self._where.host(node) != self._where.host(part.table.node):
                self._graph.move(node, self._gpus.beside(part.table.node))
        self._shapes.forget(node for node in part.body if node is not part.anchor)

    def _as_rows(self, build: Builder, tensor: Tensor, part: Part) -> Tensor:
        shape, row = self._shapes.of(tensor), part.shape[1:]
        if shape and shape[1:] == row:
            return tensor
        if shape and row and tensor in part.split_inputs:  # no reshape has laid its rows out
            tensor = build("EnsureShape", tensor, shape=(*shape[: -len(row)], *row))
        return build.reshape_rows(tensor, row)


def _identity(unit: Unit) -> Hashable:
    return tuple(part.store for part in unit.parts), unit.layout


def _use(stage: Stage, unit: Unit, table: Table) -> Hashable:
    """Equal for a lookup and an update that can share a route."""
    return stage.dedup, stage.home, stage.context, _identity(unit), tuple(table.ids)
