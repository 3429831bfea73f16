"""Sorts the ops of a traced step by what they do, and by whose layer or variable they serve."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum

from graphopt.cluster.trace import TracedOp
from graphopt.pass_report import Piece


class Kind(StrEnum):
    COMPUTE = "compute"
    LOOKUPS = "lookups"
    UPDATES = "updates"
    INPUT = "input"
    WAITING = "waiting"  # on transfers or collectives, with the work of packing them


SEVERAL = "several variables at once"  # the owner of an op that a rewrite has them share

_STORE = re.compile(r"VarHandleOp|Variable(V2)?|.*HashTable.*")
_ALIAS = re.compile(r"ReadVariableOp|Snapshot|(Ref)?(Identity|Enter|Switch)")
_LOOKUP = re.compile(r"(Resource)?Gather.*|SparseSegment(Sum|Mean|SqrtN).*|LookupTableFind.*")
_WRITE = re.compile(r".*Apply.*|(Resource)?Scatter.*|.*Assign.*|LookupTable(Insert|Remove).*")
_INPUT = re.compile(r"IteratorGetNext.*|QueueDequeue.*|Parse.*Example.*|Decode.*")
_MOVES = r"Concat(V2)?|SplitV?|Pack|Unpack|Reshape|Bitcast|Cast|Identity|Pad(V2)?|(Strided)?Slice"
_PACKS = re.compile(_MOVES)
_ARRANGES = re.compile(rf"{_MOVES}|Gather.*|.*DynamicStitch|.*Segment.*|Select(V2)?")
# The model's own arithmetic, where the search for an update's ops ends.
_MODEL = re.compile(r".*(MatMul|Conv|Einsum|BatchNorm|Softmax|(?<!Segment)Grad).*|Sum|Mean")
_OURS = "graphopt/"
# What TensorFlow and the passes put around the user's scopes.
_WRAPPERS = re.compile(
    r"^((graphopt/retired|gradients(_\d+)?|gradient_tape|Func|(Stateful)?PartitionedCall(_\d+)?)/)+"
    r"|(body|cond|then|else)/_\d+/|\w+Optimizer/.*"
)


class Step:
    """The ops of one step, each with its `kind` and, in the user's own words, its `owner`."""

    def __init__(
        self,
        ops: Sequence[TracedOp],
        layouts: Mapping[str, Sequence[Piece]] = {},
        stock: Step | None = None,
    ) -> None:
        self.ops, self._stock = ops, stock or self
        self._named = {op.name: op for op in ops}
        self._users: dict[str, list[TracedOp]] = defaultdict(list)
        for op in ops:
            for source in self._sources(op):
                self._users[source.name].append(op)
        self._replaced = sorted(layouts, key=len)
        self._origins: dict[str, str] = {}  # of the variables that replace the user's
        for name, pieces in layouts.items():
            for piece in pieces:
                alone = self._origins.get(piece.variable, name) == name
                self._origins[piece.variable] = name if alone else SEVERAL

        self.lookups = self._on_stores(_LOOKUP)  # with the variable of each
        self.writes = self._on_stores(_WRITE)
        self._found: dict[str, tuple[Kind, str]] = {}
        self._follow_updates()
        self._follow_lookups()
        self._packing = self._find_packing()

    def kind(self, op: TracedOp) -> Kind:
        if op.name in self._packing:
            return Kind.WAITING
        if _INPUT.fullmatch(op.type):
            return Kind.INPUT
        return self._found[op.name][0] if op.name in self._found else Kind.COMPUTE

    def owner(self, op: TracedOp) -> str:
        """A variable for a lookup or an update, and otherwise a layer."""
        if op.name in self._found:
            return self._found[op.name][1]
        name = _WRAPPERS.sub("", op.name).strip("/") or op.name
        if name.startswith(_OURS):
            return SEVERAL
        if replaced := [each for each in self._replaced if name.startswith(f"{each}/")]:
            return replaced[0]
        forward = re.sub(r"_grad(_\d+)?/.*", "", name)
        return forward.rpartition("/")[0] or self._stock.layer_by_weight(forward) or forward

    def layer_by_weight(self, name: str) -> str | None:
        """An op outside any scope is best known by its weight's name."""
        sources = self._sources(self._named[name]) if name in self._named else []
        weight = next(filter(None, map(self._store_behind, sources)), None)
        return (weight.name.rpartition("/")[0] or weight.name) if weight else None

    def bytes_read(self, task: str) -> Counter[str]:
        """Of each variable on `task`: the rows that are looked up, or all of it if it is sent."""
        read: Counter[str] = Counter()
        for op, store in self.lookups.items():
            if op.task == store.task == task:
                read[self.name_of(store)] += op.bytes
        whole = {
            behind: op.bytes
            for op in self.ops
            if op.task == task and (behind := self._store_behind(op)) and op.floating
            if any(u.task != task or u.name in self._packing for u in self._users[op.name])
        }
        for store, size in whole.items():
            read[self.name_of(store)] += size
        return read

    def used_whole(self) -> set[TracedOp]:
        """The variables that some arithmetic takes all of."""
        return {
            store
            for op in self.ops
            if op.floating and not _ALIAS.fullmatch(op.type)
            if op not in self.lookups and op not in self.writes
            for store in filter(None, map(self._store_behind, self._sources(op)))
        }

    def name_of(self, store: TracedOp) -> str:
        """The user's variable that it is, or is a part or an optimizer's slot of."""
        name = self._origins.get(store.name, store.name)
        parent = self._stock._named.get(name.rpartition("/")[0])
        name = parent.name if parent and _STORE.fullmatch(parent.type) else name
        return re.sub(r"/part_\d+", "", name)

    def _sources(self, op: TracedOp) -> list[TracedOp]:
        return [self._named[name] for name in op.inputs if name in self._named]

    def _store_behind(self, op: TracedOp | None) -> TracedOp | None:
        seen = set()  # names can repeat in the functions that a step calls
        while op and _ALIAS.fullmatch(op.type) and op.inputs and op.name not in seen:
            seen.add(op.name)
            op = self._named.get(op.inputs[0])
        return op if op and _STORE.fullmatch(op.type) else None

    def _on_stores(self, types: re.Pattern[str]) -> dict[TracedOp, TracedOp]:
        return {
            op: store
            for op in self.ops
            if op.inputs and types.fullmatch(op.type)
            if (store := self._store_behind(self._named.get(op.inputs[0])))
        }

    def _follow_updates(self) -> None:
        """An update has the ops that serve only updates, back to the model's arithmetic."""
        unserved = {name: len(users) for name, users in self._users.items()}
        owners: dict[str, set[str]] = defaultdict(set)
        todo = [(op, self.name_of(store)) for op, store in self.writes.items()]
        while todo:
            op, owner = todo.pop()
            self._found[op.name] = Kind.UPDATES, owner
            for source in self._sources(op):
                unserved[source.name] -= 1
                owners[source.name].add(owner)
                is_model = _MODEL.fullmatch(source.type) and not source.name.startswith(_OURS)
                if not (unserved[source.name] or is_model or source in self.writes):
                    first, *others = owners[source.name]
                    todo.append((source, SEVERAL if others else first))

    def _follow_lookups(self) -> None:
        """A lookup has the ops that make its ids, and those that arrange and pool its rows."""
        starts = {op: self.name_of(s) for op, s in self.lookups.items() if self._is_free(op)}
        self._spread(starts, self._sources, lambda op: not op.floating)
        self._spread(starts, lambda op: self._users[op.name], _is(_ARRANGES))

    def _spread(
        self,
        starts: Mapping[TracedOp, str],
        onward: Callable[[TracedOp], Iterable[TracedOp]],
        belongs: Callable[[TracedOp], bool],
    ) -> None:
        reached = dict(starts)
        todo = list(starts)
        while todo:  # an op is visited again only when it turns out to be shared
            op = todo.pop()
            for other in onward(op):
                if other not in starts and self._is_free(other) and belongs(other):
                    owner = reached[op] if reached.get(other) in (None, reached[op]) else SEVERAL
                    if reached.get(other) != owner:
                        reached[other] = owner
                        todo.append(other)
        self._found |= {op.name: (Kind.LOOKUPS, owner) for op, owner in reached.items()}

    def _is_free(self, op: TracedOp) -> bool:
        return op.name not in self._found and not _INPUT.fullmatch(op.type)

    def _find_packing(self) -> set[str]:
        """The ops that a pass added to move data, on either side of a message."""

        def neighbours(op: TracedOp) -> list[TracedOp]:
            return [*self._sources(op), *self._users[op.name]]

        def is_message(op: TracedOp, other: TracedOp) -> bool:
            return other.task != op.task or other.type.startswith("Collective")

        movers = {op for op in self.ops if op.name.startswith(_OURS) and _PACKS.fullmatch(op.type)}
        found = set()
        todo = [op for op in movers if any(is_message(op, other) for other in neighbours(op))]
        while todo:
            if (op := todo.pop()).name not in found:
                found.add(op.name)
                scope = op.name.rpartition("/")[0]
                todo += [o for o in neighbours(op) if o in movers and o.name.startswith(scope)]
        return found


def _is(types: re.Pattern[str]) -> Callable[[TracedOp], bool]:
    return lambda op: bool(types.fullmatch(op.type))
