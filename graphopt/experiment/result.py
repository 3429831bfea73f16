"""What a run found, as plain data that needs no TensorFlow to read."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from graphopt.cluster.trace import TracedOp
from graphopt.errors import OutputError
from graphopt.pass_report import Report, Transfer

# Called with a stage's name, the units done, and their total where it is known.
Progress = Callable[[str, int, int | None], None]


def no_progress(stage: str, done: int, total: int | None) -> None:
    pass


@dataclass(frozen=True)
class StepTimes:
    by_worker_ms: list[list[float]]  # every timed step of each worker
    steps_per_s: float  # all workers together
    first_step_s: float

    @property
    def all_ms(self) -> list[float]:
        return [ms for worker in self.by_worker_ms for ms in worker]

    @property
    def median_ms(self) -> float:
        return statistics.median(self.all_ms)

    @property
    def p95_ms(self) -> float:
        return statistics.quantiles(self.all_ms, n=20, method="inclusive")[-1]

    @property
    def worker_medians_ms(self) -> list[float]:
        return [statistics.median(worker) for worker in self.by_worker_ms]

    def metrics(self, side: str) -> dict[str, float]:
        found = {
            f"{side}/step_ms": self.median_ms,
            f"{side}/step_ms_p95": self.p95_ms,
            f"{side}/first_step_s": self.first_step_s,
            f"{side}/steps_per_s": self.steps_per_s,
        }
        if len(self.by_worker_ms) > 1:
            for index, ms in enumerate(self.worker_medians_ms):
                found[f"{side}/worker_{index}/step_ms"] = ms
        return found


@dataclass(frozen=True)
class StoredVariable:
    name: str
    host: str
    shape: tuple[int, ...] | None  # if it is known
    bytes: int


@dataclass(frozen=True)
class Measurement:
    """One graph's side of a run. Hosts are named like "/job:ps/task:0"."""

    nodes: int
    control_edges: int  # those between hosts, before Grappler
    transfers: tuple[Transfer, ...]  # of one step, between hosts
    counted: bool = False  # `transfers` come from a step that ran, not from an estimate
    variables: tuple[StoredVariable, ...] = field(default=(), repr=False)
    times: StepTimes | None = None
    trace: str | None = None  # one step in Chrome's trace format
    ops: tuple[TracedOp, ...] = field(default=(), repr=False)  # if TensorFlow gave a trace

    @property
    def bytes(self) -> int:
        return sum(transfer.bytes for transfer in self.transfers)

    @property
    def stored_bytes(self) -> dict[str, int]:
        """Of variables, by host."""
        stored: Counter[str] = Counter()
        for variable in self.variables:
            stored[variable.host] += variable.bytes
        return dict(sorted(stored.items()))

    def bytes_by_route(self) -> dict[tuple[str, str], int]:
        """Bytes a step for each (source, destination)."""
        routes: Counter[tuple[str, str]] = Counter()
        for transfer in self.transfers:
            routes[transfer.source, transfer.destination] += transfer.bytes
        return dict(sorted(routes.items()))


@dataclass(frozen=True)
class Speedup:
    """The median, over pairs of blocks, of stock's step time over ours, and its 95% interval."""

    ratio: float
    low: float
    high: float

    def metrics(self) -> dict[str, float]:
        return {"speedup": self.ratio, "speedup_low": self.low, "speedup_high": self.high}


@dataclass(frozen=True)
class Verification:
    """A check that passed. One that fails raises VerificationError."""

    steps: int
    tensors: int  # fetches and variables compared
    max_abs_diff: float
    changed: int  # values that the stock steps fetched or changed
    compared: int  # those of them that are numbers: NaN would agree with any other NaN
    not_finite: tuple[str, ...] = ()  # the fetches and variables that hold the rest

    @property
    def share(self) -> float:
        return self.compared / self.changed

    def metrics(self) -> dict[str, float]:
        return {"verify/max_abs_diff": self.max_abs_diff, "verify/compared_share": self.share}


@dataclass(frozen=True)
class RunResult:
    workload: str
    tensorflow_version: str
    input_hash: str
    optimized_hash: str
    optimized_graph: bytes = field(repr=False)  # serialised
    optimized_suffix: str  # ".meta" for a MetaGraphDef, ".pb" for a GraphDef
    report: Report = field(repr=False)
    baseline: Measurement
    optimized: Measurement
    cluster: dict[str, int] = field(default_factory=dict)  # tasks a job; empty if nothing ran
    verification: Verification | None = None
    speedup: Speedup | None = None
    one_host: StepTimes | None = None  # the stock step with nothing remote, or with no exchange
    why_no_one_host: str = ""
    is_function: bool = False  # a tf.function, and not a graph
    mirrored: bool = False  # then a transfer is a collective, with what one replica puts into it
    synthetic_feeds: bool = False
    emulated_gpus: bool = False  # CPU devices stood in for GPUs, so times are not GPU times
    estimated_bytes: bool = False  # the transfers were counted, but their sizes come from shapes
    remarks: tuple[str, ...] = ()  # on how the workload was read
    output: str | None = None  # where the optimized graph was written

    @property
    def has_bytes(self) -> bool:
        """Whether they were counted. A guess from shapes can be far off, and is never shown."""
        return self.optimized.counted and not self.estimated_bytes

    def metrics(self) -> dict[str, float]:
        """The run's figures, under the names that they are tracked by."""
        found: dict[str, float] = {}
        for part in (self.speedup, self.verification):
            found |= part.metrics() if part else {}
        if self.one_host:
            found["one_host/step_ms"] = self.one_host.median_ms
        for name, side in (("baseline", self.baseline), ("optimized", self.optimized)):
            found[f"{name}/nodes"] = side.nodes
            found[f"{name}/control_edges"] = side.control_edges
            found[f"{name}/transfers"] = len(side.transfers)
            if self.has_bytes:
                found[f"{name}/bytes"] = side.bytes
            if side.times:
                found |= side.times.metrics(name)
            if self.mirrored:
                found[f"{name}/collectives"] = len(side.transfers)
        for name, stats in (("baseline", self.report.before), ("optimized", self.report.after)):
            if stats.gpu_copies is not None:
                found[f"{name}/estimated_gpu_copies"] = stats.gpu_copies
        for done in self.report.passes:  # a pass may be in the pipeline twice
            figures = {
                "seconds": done.seconds,
                "rewrites": len(done.rewrites),
                "skipped": len(done.skipped),
            }
            for figure, value in figures.items():
                key = f"passes/{done.name}/{figure}"
                found[key] = found.get(key, 0) + value
        return found


class UnwrittenOutput(OutputError):
    """The run went well, but `output=` could not be written. Its result is still worth showing."""

    def __init__(self, message: str, result: RunResult) -> None:
        super().__init__(message)
        self.result = result
