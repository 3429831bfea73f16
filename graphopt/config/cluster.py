"""Where steps run."""

from dataclasses import dataclass, field
from typing import Any

from graphopt.config.checks import one_of, within
from graphopt.errors import ConfigError

MAX_TASKS = 1024  # of one job
MAX_GPUS = 64


@dataclass
class WorkerConfig:
    """What the passes need to know of the cluster."""

    gpus: int | None = None

    def __post_init__(self) -> None:
        if self.gpus is not None:
            within("cluster.gpus", self.gpus, 0, MAX_GPUS)


@dataclass
class ClusterConfig(WorkerConfig):
    """The keys are explained in `conf/cluster/`."""

    kind: str = "local"
    strategy: str = "parameter_server"
    ps: int | None = None
    workers: int = 1
    timeout_s: float = 120.0
    spec: Any = None
    port: int = 2222
    labels: dict[str, str] = field(default_factory=dict)
    op_libraries: list[str] = field(default_factory=list)

    @property
    def ps_tasks(self) -> int:
        """For a model that is built for the run. A file stays on one host unless `ps` is given."""
        return 2 if self.ps is None else self.ps

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("cluster.kind", self.kind, ["local", "remote"])
        one_of("cluster.strategy", self.strategy, ["parameter_server", "mirrored"])
        within("cluster.ps", self.ps_tasks, 1, MAX_TASKS)
        within("cluster.workers", self.workers, 1, MAX_TASKS)
        within("cluster.timeout_s", self.timeout_s, 1, 86400)
        within("cluster.port", self.port, 1, 65535)
        if self.spec is not None and self.kind == "local":
            raise ConfigError("cluster.spec needs cluster=remote")

    @property
    def is_mirrored(self) -> bool:
        return self.strategy == "mirrored"
