"""What the passes did to a graph, as plain data that needs no TensorFlow to read."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

FUNCTIONS = "functions"  # in a report, beside the passes: what the driver itself did


@dataclass(frozen=True)
class Rewrite:
    kind: str
    subject: str  # a node or a tensor
    detail: str = ""


@dataclass(frozen=True)
class Skip:
    """A rewrite that was not made. `setting` is the config key that would change that."""

    subject: str  # a node, a tensor ("name:0") or a control edge's source ("^name")
    reason: str
    setting: str | None = None


@dataclass
class PassReport:
    name: str
    seconds: float = 0.0
    rewrites: list[Rewrite] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # the pass's own figures, as JSON data
    only_prepares: bool = False  # its rewrites gain nothing, and are dropped if no others are made

    def rewrote(self, kind: str, subject: str, detail: str = "") -> None:
        self.rewrites.append(Rewrite(kind, subject, detail))

    def skip(self, subject: str, reason: str, setting: str | None = None) -> None:
        self.skipped.append(Skip(subject, reason, setting))


@dataclass(frozen=True)
class Transfer:
    """One message of a step: a tensor ("name:0") or a control signal ("^name")."""

    tensor: str
    source: str
    destination: str
    bytes: int


@dataclass(frozen=True)
class GraphStats:
    """Estimates from the graph alone. Only a run gives the real traffic.

    The transfers' bytes serve to order choices. They depend on the batch, and are never shown.
    """

    nodes: int
    control_edges: int  # those between hosts
    transfers: tuple[Transfer, ...]
    gpu_copies: int | None = None  # to or from a GPU, where the workers are known to have one


@dataclass(frozen=True)
class Piece:
    """Rows `start:stop` of an original variable, now in `variable` from row `offset` on."""

    start: int
    stop: int
    variable: str
    offset: int


@dataclass
class Report:
    before: GraphStats
    after: GraphStats
    passes: list[PassReport]
    # Original variables that `num_shards` or `merge_tables` replaced, by node name.
    layouts: dict[str, list[Piece]] = field(default_factory=dict)

    @property
    def changed(self) -> bool:
        return any(done.rewrites and not done.only_prepares for done in self.passes)

    def why_left(self) -> dict[str, Skip]:
        """The last reason that a pass gave for each subject."""
        return {skip.subject: skip for done in self.passes for skip in done.skipped}

    def in_one_line(self) -> str:
        """What changed, or why nothing did."""
        made = [d for d in self.passes if d.rewrites and not d.only_prepares]
        if made:
            return "rewritten by " + "; ".join(f"{done.name} ({_kinds(done)})" for done in made)
        reasons = Counter(skip.reason for done in self.passes for skip in done.skipped)
        default = "nothing in it is sent, exchanged or updated in a way that a pass improves"
        return f"unchanged, because {max(reasons, key=reasons.__getitem__, default=default)}"

    def __str__(self) -> str:
        lines = [
            f"nodes: {self.before.nodes} -> {self.after.nodes}; estimated transfers: "
            f"{len(self.before.transfers)} -> {len(self.after.transfers)}"
        ]
        if self.after.gpu_copies is not None:
            lines[0] += (
                f"; estimated GPU copies: {self.before.gpu_copies} -> {self.after.gpu_copies}"
            )
        if not self.before.transfers and not self.changed:
            lines.append("nothing to improve: no tensor moves between hosts or devices")
        for done in self.passes:
            lines.append(f"{done.name}: {_kinds(done) or 'no rewrites'}")
            reasons = Counter(skip.reason for skip in done.skipped)
            lines += [f"  left {count}: {reason}" for reason, count in reasons.most_common()]
        return "\n".join(lines)


def _kinds(done: PassReport) -> str:
    kinds = Counter(rewrite.kind for rewrite in done.rewrites)
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items())


def left_whole(name: str, reason: str) -> Report:
    report = empty_report()
    report.passes.append(PassReport(FUNCTIONS, skipped=[Skip(name, reason)]))
    return report


def empty_report() -> Report:
    return Report(GraphStats(0, 0, ()), GraphStats(0, 0, ()), [])


def combined(outer: Report, first: list[PassReport], inner: list[tuple[str, Report]]) -> Report:
    """Adds functions' reports to their caller's. Each counts once, however often it runs.

    `first` came before the pipeline, and are left out where they have nothing to say.
    """
    passes = [*first, *outer.passes]
    for scope, report in inner:
        outer.before = _sum(outer.before, report.before, scope)
        outer.after = _sum(outer.after, report.after, scope)
        for done in report.passes:
            total = next((each for each in passes if each.name == done.name), None)
            if total is None:
                passes.append(total := PassReport(done.name, only_prepares=done.only_prepares))
            total.seconds += done.seconds
            total.rewrites += [replace(r, subject=_in(scope, r.subject)) for r in done.rewrites]
            total.skipped += [replace(s, subject=_in(scope, s.subject)) for s in done.skipped]
            total.details |= {f"{scope}: {key}": value for key, value in done.details.items()}
    outer.passes = passes
    changed = outer.changed
    told = [done for done in passes[: len(first)] if done.skipped or (done.rewrites and changed)]
    outer.passes = told + passes[len(first) :]
    return outer


def _sum(outer: GraphStats, inner: GraphStats, scope: str) -> GraphStats:
    moved = (replace(each, tensor=_in(scope, each.tensor)) for each in inner.transfers)
    edges = outer.control_edges + inner.control_edges
    known = [stats.gpu_copies for stats in (outer, inner) if stats.gpu_copies is not None]
    copies = sum(known) if known else None
    return GraphStats(outer.nodes + inner.nodes, edges, (*outer.transfers, *moved), copies)


def _in(scope: str, subject: str) -> str:
    return f"^{scope}/{subject[1:]}" if subject.startswith("^") else f"{scope}/{subject}"
