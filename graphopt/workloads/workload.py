"""What the runner needs to know of a model, wherever it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

Feed = Mapping[str, Any]  # arrays by tensor name ("ids:0")


@dataclass(frozen=True)
class Target:
    """What a workload is loaded for."""

    ps: int = 2
    gpus: int = 0  # on each worker
    streams: int = 1  # on each GPU
    runs: bool = True  # False when the graph is only rewritten, and so needs no state or feeds
    deal: int | None = None  # ps tasks for the variables of a file that names none
    remote: bool = False  # the tasks may reach files that this process cannot
    op_libraries: tuple[str, ...] = ()
    under_strategy: bool = False  # it is already known to be no graph


@dataclass(frozen=True)
class Call:
    """The arguments of one `Session.run`."""

    fetches: tuple[str, ...]
    feed: Feed = field(default_factory=dict)


class Form(Protocol):
    """The form that a graph came in, and in which its optimized version is written."""

    def destination(self, output: Path) -> Path:
        """Where `write` would put the graph. Raises OutputError if it must not go there."""

    def write(self, graph: Any, output: Path) -> Path:
        """Writes a proto like `Workload.graph`, all or nothing, as or into `output`."""


@dataclass(frozen=True)
class Workload:
    name: str
    graph: Any  # a MetaGraphDef, or a GraphDef where a file held one
    fetches: tuple[str, ...]  # one step
    feeds: tuple[str, ...]  # the keys of every batch
    setup: tuple[Call, ...]  # initialisers, then the checkpoint's restore; run in order
    batch: Callable[[int], Feed]  # the same step number always gives the same feed
    synthetic: bool  # the feeds are made up
    form: Form
    remarks: tuple[str, ...] = ()  # what the user should know of how it was read

    @property
    def graph_def(self) -> Any:
        return getattr(self.graph, "graph_def", self.graph)

    @property
    def setup_ops(self) -> tuple[str, ...]:
        return tuple(name for call in self.setup for name in call.fetches)


class Step(NamedTuple):
    function: Any  # a tf.function, which takes an iterator over the dataset if there is one
    dataset: Any  # None, a tf.data.Dataset, or a function that makes one


@dataclass(frozen=True)
class StrategyWorkload:
    """A model that can be built only under a `tf.distribute` strategy, and so on a cluster."""

    name: str
    build: Callable[[Any], Step]  # makes a new model under the strategy
    partitioner: Any  # for the strategy
    synthetic: bool
