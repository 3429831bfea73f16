"""Where steps run, and how they are verified and timed."""

from dataclasses import dataclass, field
from typing import Any

from graphopt.config.checks import at_least, one_of, within
from graphopt.errors import ConfigError

MAX_TASKS = 1024  # of one job
MAX_GPUS = 64
MIN_BLOCKS = 6  # fewer cannot give a 95% interval without assuming a distribution


@dataclass
class ClusterConfig:
    """The keys are explained in `conf/cluster/`."""

    kind: str = "local"
    ps: int = 2
    workers: int = 1
    gpus: int | None = None
    timeout_s: float = 120.0
    spec: Any = None
    port: int = 2222
    labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        one_of("cluster.kind", self.kind, ["local", "remote"])
        within("cluster.ps", self.ps, 1, MAX_TASKS)
        within("cluster.workers", self.workers, 1, MAX_TASKS)
        if self.gpus is not None:
            within("cluster.gpus", self.gpus, 0, MAX_GPUS)
        within("cluster.timeout_s", self.timeout_s, 1, 86400)
        within("cluster.port", self.port, 1, 65535)
        if self.spec is not None and self.kind == "local":
            raise ConfigError("cluster.spec needs cluster=remote")


@dataclass
class VerifyConfig:
    enabled: bool = True
    steps: int = 3  # steps that each graph takes from the same state

    def __post_init__(self) -> None:
        at_least("verify.steps", self.steps, 1)


@dataclass
class TimingConfig:
    enabled: bool = True
    seconds: float = 5.0  # for both graphs together; sets the length of a block
    blocks: int = 20  # for each graph
    block_steps: int | None = None  # a fixed length for a block, in place of `seconds`
    warmup_steps: int = 10
    dependency_optimizer: bool = True  # Grappler's, for both graphs
    trace: bool = False  # keep a trace of one step of each graph, for Perfetto

    def __post_init__(self) -> None:
        within("timing.seconds", self.seconds, 0, 86400)
        at_least("timing.blocks", self.blocks, MIN_BLOCKS)
        if self.block_steps is not None:
            at_least("timing.block_steps", self.block_steps, 1)
        at_least("timing.warmup_steps", self.warmup_steps, 1)
