"""Gradient descent, with and without momentum, as one pass over the variable."""

from dataclasses import dataclass

from graphopt.analysis.updates import ASSIGN, DENSE_ADDS, SPARSE_ADDS, last_write, takes
from graphopt.graph.node import Node, Tensor
from graphopt.passes.fuse_updates import Settings
from graphopt.passes.fuse_updates.expressions import Expressions, Scaled, Sparse, zeros
from graphopt.passes.fuse_updates.fusion import Fusion
from graphopt.passes.fuse_updates.guards import Guards
from graphopt.rewrite.builder import Builder


@dataclass(frozen=True)
class _Velocity:
    """`slot = slot * momentum + push`."""

    writes: list[Node]
    momentum: Tensor
    push: Scaled
    ids: Tensor | None = None  # if `push` is rows that a scatter adds


def match_descent(known: Expressions, write: Node, settings: Settings) -> Fusion | None:
    """`variable -= rate * gradient`."""
    step, variable = known.scaled(write.inputs[1], DENSE_ADDS[write.op]), write.inputs[0]
    shape = known.table_shape(variable)
    if not step.factor or shape is None or known.table_shape(step.core) != shape:
        return None
    if known.read(step.core, variable):
        return None  # the op would have to copy the variable

    def build(build: Builder, after: list[Node], guards: Guards) -> Node:
        operands = variable, step.coefficient(build, -1), step.core
        return build.node("ResourceApplyGradientDescent", *operands, use_locking=True, after=after)

    return Fusion("fused descent", [write], [step.core, step.factor], build)


def match_momentum(known: Expressions, write: Node, settings: Settings) -> Fusion | None:
    """`variable += velocity`, or after Nesterov, `variable += velocity * momentum + push`."""
    variable, sign = write.inputs[0], DENSE_ADDS[write.op]
    terms = known.terms(write.inputs[1], sign) or [known.scaled(write.inputs[1], sign)]
    carried, *again = sorted(terms, key=lambda term: not known.read(term.core))
    if carried.sign < 0 or not (velocity := _velocity(known, carried.core)):
        return None
    slot, push, shape = velocity.writes[0].inputs[0], velocity.push, known.table_shape(variable)
    if shape is None or known.table_shape(slot) != shape or takes(write, slot):
        return None

    # With scatters, Nesterov's second push is a write of its own, and stays one.
    nesterov = bool(carried.factor)
    if nesterov and not known.are_equal(carried.factor, velocity.momentum):
        return None
    if bool(again) != (nesterov and not velocity.ids):
        return None
    if again and not _is_same_push(known, again[0], push):
        return None
    dense = None if velocity.ids else push.core
    if known.shapes.rank(push.core) != len(shape) or (dense and known.table_shape(dense) != shape):
        return None
    rows = Sparse(velocity.ids, push.core) if velocity.ids else known.sparse(push.core)
    if dense and rows and (push.factor or not known.outweighs(dense, rows.ids, settings.min_bytes)):
        rows = None

    def build(build: Builder, after: list[Node], guards: Guards) -> Node:
        def apply(rate: Tensor, gradient: Tensor, after: list[Node]) -> Node:
            operands = variable, slot, rate, gradient, velocity.momentum
            options = {"use_locking": True, "use_nesterov": nesterov}
            return build.node("ResourceApplyKerasMomentum", *operands, after=after, **options)

        if not rows:
            return apply(push.coefficient(build, -1), push.core, after)
        # The push is linear, so its rows can go in beside a pass that has no gradient.
        ids, values = rows.ids, rows.values
        if dense:
            ids, (values,) = rows.summed(build, values)
        moved = pushed = build("Mul", values, push.coefficient(build))
        if nesterov:
            moved = build("Mul", pushed, velocity.momentum)
            moved = build("AddV2", moved, pushed) if again else moved
        first = build.node("ResourceScatterAdd", variable, ids, moved, after=after)
        decay = apply(build.constant(0, values.dtype), zeros(build, shape, values), [first])
        return build.node("ResourceScatterAdd", slot, ids, pushed, after=[decay])

    pushes = [push, *again]
    gradient = [rows.ids, rows.values] if rows else [push.core]
    twins = [each.factor for each in (carried, *again) if each.factor]
    gradient += [each.core for each in pushes[1:] if not rows]
    gradient += [s.values for each in again if rows and (s := known.sparse(each.core))]
    operands = [*gradient, push.factor, velocity.momentum, *twins]
    assumed = [each.node for each in (velocity.momentum, *twins) if each.node.op == "Const"]
    return Fusion("fused momentum", [*velocity.writes, write], operands, build, assumed)


def _velocity(known: Expressions, tensor: Tensor) -> _Velocity | None:
    if not (write := (read := known.read(tensor)) and last_write(read)):
        return None
    slot, ids, writes = write.inputs[0], None, [write]
    if write.op == ASSIGN:
        terms = sorted(known.terms(write.inputs[1]), key=lambda t: not known.read(t.core, slot))
    elif write.op in SPARSE_ADDS and (decay := last_write(write)) and decay.op == ASSIGN:
        terms = [
            known.scaled(decay.inputs[1]),
            known.scaled(write.inputs[2], SPARSE_ADDS[write.op]),
        ]
        ids, writes = write.inputs[1], [decay, write]
    else:
        return None
    if not terms or (ids and known.shapes.rank(ids) != 1):
        return None
    kept, push = terms
    if kept.sign > 0 and kept.factor and known.read(kept.core, slot):
        return _Velocity(writes, kept.factor, push, ids)
    return None


def _is_same_push(known: Expressions, one: Scaled, other: Scaled) -> bool:
    if one.sign != other.sign or not known.are_equal(one.factor, other.factor):
        return False
    first, second = known.sparse(one.core), known.sparse(other.core)
    if first and second and first.ids == second.ids:
        alike = known.table_shape(one.core) == known.table_shape(other.core)
        return alike and known.scaled(first.values) == known.scaled(second.values)
    return one.core == other.core
