"""Rule files for fuse_and_shard, checked as they are loaded."""

import functools
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import networkx as nx
from omegaconf import OmegaConf

from graphopt.config.checks import MAX_SHARDS
from graphopt.config.files import CONF_DIR, read_yaml
from graphopt.config.schema import unknown
from graphopt.errors import ConfigError
from graphopt.graph import ops
from graphopt.rewrite.patterns import Call, Choice, Name, Port, Term, evaluate, parse, walk

RULES_DIR = CONF_DIR / "rules"
SPLITS = ("table", "id", "mod", "range", "row", "broadcast")
MERGES = ("stitch", "concat", "sum")
_LONGEST_CAUSE = 300
_CONDITIONS = {
    "rank": int,
    "dtype": str,
    "attrs": dict,
    "value": str | int,
    "name": str,
    "beside": str,
    "indexes": str,
    "fills": str,
}


@dataclass(frozen=True)
class Pattern:
    terms: Mapping[str, Term]  # the first is the anchor
    where: Mapping[str, Mapping[str, Any]]

    @property
    def anchor(self) -> str:
        return next(iter(self.terms))

    @property
    def inputs(self) -> list[str]:
        """The names that stand for tensors from outside."""
        used = [t.name for term in self.terms.values() for t in walk(term) if isinstance(t, Name)]
        used += [c[key] for c in self.where.values() for key in ("indexes", "fills") if key in c]
        return [name for name in dict.fromkeys(used) if name not in self.terms and name != "_"]

    def anchor_ops(self, term: Term | None = None) -> set[str]:
        match term or self.terms[self.anchor]:
            case Call(op, _):
                return {op}
            case Choice(options):
                return {op for option in options for op in self.anchor_ops(option)}
            case Port(inner, _):
                return self.anchor_ops(inner)
            case Name(name, _) if name in self.terms:
                return self.anchor_ops(self.terms[name])
        raise ValueError("its first entry must be an op")


@dataclass(frozen=True)
class Sharding:
    name: str
    split: Mapping[str, str]
    merge: Mapping[str, str]
    dedup: bool
    shards: int | None  # None: one a ps task
    id_limit: int | None  # the ids that a `range` split spreads are 0..id_limit-1

    def role(self, kind: str) -> list[str]:
        return [name for name, split in self.split.items() if split == kind]


@dataclass(frozen=True)
class Rule(Sharding):
    pattern: Pattern
    yields: Mapping[str, str]  # entries that compute a deduplicated input
    into: Term | None  # what replaces a match of a rule that only fuses


@dataclass(frozen=True)
class Partition(Sharding):
    """Its `split` is keyed by "Op:input" and its `merge` by "Op:output"."""

    scope: str
    local_ops: Sequence[str]


@dataclass
class Rules:
    rules: list[Rule] = field(default_factory=list)
    partitions: list[Partition] = field(default_factory=list)


def load_rules(sources: Sequence[str]) -> Rules:
    """Each source is the name of a file in conf/rules, or a path."""
    shipped = {path.stem: path for path in sorted(RULES_DIR.glob("[!_]*.yaml"))}
    loaded = Rules()
    for source in sources:
        path = shipped.get(source) or Path(source).expanduser()
        if not path.suffix and not path.exists():
            raise unknown("rule file", source, shipped)
        content = _shipped(path) if source in shipped else _read(path)
        with _blaming(str(path)):
            _keys(content, {"rules": dict, "partitions": dict})
        for name, entry in content.get("rules", {}).items():
            loaded.rules.append(_rule(f"{path}: rule {name!r}", str(name), entry))
        for name, entry in content.get("partitions", {}).items():
            loaded.partitions.append(_partition(f"{path}: partition {name!r}", str(name), entry))
    return loaded


@functools.cache
def partitioned_forms() -> dict[str, Pattern]:
    path = RULES_DIR / "_partitioned.yaml"
    return {name: _pattern(f"{path}: {name}", entry) for name, entry in _read(path).items()}


def _read(path: Path) -> Any:
    return OmegaConf.to_container(read_yaml(path))


_shipped = functools.cache(_read)  # every loop body and branch asks for them


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, ZeroDivisionError, re.error, ConfigError) as error:
        cause = textwrap.shorten(str(error), _LONGEST_CAUSE)  # it may quote the file
        raise ConfigError(f"{where}: {cause}") from None


def _keys(entry: Any, types: Mapping[str, Any]) -> None:
    if not isinstance(entry, dict):
        raise ValueError(f"expected fields such as {', '.join(types)}")
    for key, value in entry.items():
        if key not in types:
            raise unknown("field", str(key), types)
        if not isinstance(value, types[key]):
            raise ValueError(f"field {key!r} cannot be {value!r}")


def _pattern(where: str, entry: Any) -> Pattern:
    terms = {}
    for name, text in entry.get("match", {}).items():
        with _blaming(f"{where}, field match.{name}"):
            terms[str(name)] = parse(str(text))
    pattern = Pattern(terms, entry.get("where", {}))
    with _blaming(f"{where}, field match"):
        if not terms:
            raise ValueError("it is missing")
        uses: nx.DiGraph[str] = nx.DiGraph()
        uses.add_nodes_from(terms)
        uses.add_edges_from((n, t.name) for n in terms for t in walk(terms[n]) if type(t) is Name)
        if not nx.is_directed_acyclic_graph(uses):
            raise ValueError(f"{nx.find_cycle(uses)[0][0]!r} is defined through itself")
        if unused := set(terms) - nx.descendants(uses, pattern.anchor) - {pattern.anchor}:
            raise ValueError(f"{min(unused)!r} does not lead to the first entry")
        pattern.anchor_ops()
    for name, conditions in pattern.where.items():
        with _blaming(f"{where}, field where.{name}"):
            _keys(conditions, _CONDITIONS)
    for name, conditions in pattern.where.items():
        with _blaming(f"{where}, field where.{name}"):
            for used in (name, conditions.get("beside", name)):
                _among("name", used, [*terms, *pattern.inputs])
            evaluate(str(conditions.get("value", 0)), {"rows": 1, "parts": 1})
            re.compile(conditions.get("name", ""))
    return pattern


def _among(kind: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise unknown(kind, str(value), choices)


def _sharding(where: str, name: str, entry: Any, extra: Mapping[str, Any]) -> tuple[Any, ...]:
    """The fields that rules and partitions share."""
    shared = {"split": dict, "merge": dict, "dedup": bool, "shards": int, "id_limit": int}
    with _blaming(where):
        _keys(entry, {**shared, **extra})
    split, merge = entry.get("split", {}), entry.get("merge", {})
    for key, table, kinds in (("split", split, SPLITS), ("merge", merge, MERGES)):
        for item, kind in table.items():
            with _blaming(f"{where}, field {key}.{item}"):
                _among(key, kind, kinds)
    with _blaming(f"{where}, field shards"):
        if not 1 <= entry.get("shards", 1) <= MAX_SHARDS:
            raise ValueError(f"must be from 1 to {MAX_SHARDS}")
    with _blaming(f"{where}, field id_limit"):
        if "range" in split.values() and not 0 < entry.get("id_limit", 0) < 2**63:
            raise ValueError("a range split needs the number of ids")
    return name, split, merge, entry.get("dedup", False), entry.get("shards"), entry.get("id_limit")


def _rule(where: str, name: str, entry: Any) -> Rule:
    own = {"match": dict, "where": dict, "yields": dict, "into": str}
    shared, pattern = _sharding(where, name, entry, own), _pattern(where, entry)
    with _blaming(f"{where}, field into"):
        into = _replacement(entry["into"], pattern) if "into" in entry else None
    rule = Rule(*shared, pattern=pattern, yields=entry.get("yields", {}), into=into)  # type: ignore[misc]
    if not entry.keys() <= {"match", "where", "into"}:
        _check_sharding(where, rule)
    return rule


def _replacement(text: str, pattern: Pattern) -> Term:
    for term in walk(whole := parse(text)):
        match term:
            case Name(name, _):
                _among("input", name, pattern.inputs)
            case Call(op, _) if not ops.is_pure(op):
                raise ValueError(f"{op} is not a stateless op")
            case Call(op, args) if len(args or ()) != (count := len(ops.op_def(op).input_arg)):
                raise ValueError(f"{op} takes {count} input{'s' * (count != 1)}")
            case Choice() | Port():
                raise ValueError("it can hold only ops, inputs and numbers")
    return whole


def _check_sharding(where: str, rule: Rule) -> None:
    pattern, tables = rule.pattern, rule.role("table")
    with _blaming(f"{where}, field into"):
        if rule.into:
            raise ValueError("a rule either shards its match or replaces it")
    with _blaming(f"{where}, field shards"):
        if tables and rule.shards:
            raise ValueError(
                "a table's ids go to its rows; passes.fuse_and_shard.num_shards splits it"
            )
    with _blaming(f"{where}, field split"):
        for item in rule.split:
            _among("input", item, pattern.inputs)
        if missing := [item for item in pattern.inputs if item not in rule.split]:
            raise ValueError(f"the input {missing[0]!r} has no split")
        keys = [kind for kind in rule.split.values() if kind in ("id", "mod", "range")]
        if len(keys) > 1 or len(tables) > 1 or (keys == ["id"]) != bool(tables):
            raise ValueError("at most one input is split by id, and `id` goes with one `table`")
        if not keys and not rule.role("row"):
            raise ValueError("nothing is split")
    with _blaming(f"{where}, field merge"):
        for item in rule.merge:
            _among("entry", item, [pattern.anchor] if tables else list(pattern.terms))
        if not tables and pattern.anchor not in rule.merge:
            raise ValueError(f"the output {pattern.anchor!r} has no merge")
        if "concat" in rule.merge.values() and keys:
            raise ValueError("rows that were split by id must be stitched, not concatenated")
    with _blaming(f"{where}, field dedup"):
        if rule.dedup and (not keys or "sum" in rule.merge.values()):
            raise ValueError("it needs a split by id, and no sum")
        if rule.dedup and rule.merge and rule.role("row"):
            raise ValueError("a result cannot be gathered again once its row inputs are summed")
    with _blaming(f"{where}, field yields"):
        for item, source in rule.yields.items():
            _among("entry", item, list(pattern.terms))
            _among("input", source, [*rule.role("id"), *rule.role("row")])
        if rule.yields and not (tables and rule.dedup and not rule.merge):
            raise ValueError("it needs a table, dedup and no merge")
    with _blaming(f"{where}, field split"):
        if tables and not rule.merge and len(rule.role("row")) != 1:
            raise ValueError("an update of a table takes one row input")
        if "stitch" in rule.merge.values() and tables and len(rule.split) > 2:
            raise ValueError("a lookup takes only its table and its ids")


def _partition(where: str, name: str, entry: Any) -> Partition:
    shared = _sharding(where, name, entry, {"scope": str, "local_ops": list})
    partition = Partition(
        *shared, scope=entry.get("scope", ""), local_ops=entry.get("local_ops", [])
    )  # type: ignore[misc]
    with _blaming(f"{where}, field scope"):
        re.compile(partition.scope)
    for key, table in (("split", partition.split), ("merge", partition.merge)):
        for item, kind in table.items():
            with _blaming(f"{where}, field {key}.{item}"):
                if not re.fullmatch(r"\w+:\d+", str(item)):
                    raise ValueError("a key is an op and a port, as in MatMul:0")
                if kind in ("table", "id"):
                    raise ValueError("tables need a rule; a partition can split by mod or range")
    return partition
