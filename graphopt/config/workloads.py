"""The settings of the workloads. Their defaults and meanings are in `conf/workload/`."""

from dataclasses import dataclass
from typing import Any

from graphopt.config.checks import at_least, within
from graphopt.errors import ConfigError

MAX_TABLES = 10_000
MAX_WIDTH = 65_536
MAX_BATCH = 1 << 20
MAX_STEPS_PER_CALL = 10_000
MAX_ROW_SCALE = 10_000


@dataclass
class WorkloadConfig:
    name: str
    seed: int
    batch: int
    batches: str | None

    def __post_init__(self) -> None:
        within("workload.seed", self.seed, 0, 2**31 - 1)
        within("workload.batch", self.batch, 1, MAX_BATCH)


@dataclass
class ModelConfig(WorkloadConfig):
    """A built-in model: embedding tables under dense layers."""

    tables: int
    width: int
    row_scale: float
    partitioned: bool
    hidden: list[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        within("workload.tables", self.tables, 1, MAX_TABLES)
        within("workload.width", self.width, 1, MAX_WIDTH)
        within("workload.row_scale", self.row_scale, 1 / MAX_ROW_SCALE, MAX_ROW_SCALE)
        for units in self.hidden:
            within("workload.hidden", units, 1, MAX_WIDTH)


@dataclass
class KerasTablesConfig(ModelConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.partitioned:
            raise ConfigError("workload.partitioned: a Keras Embedding keeps its table whole")


@dataclass
class StrategyModelConfig(ModelConfig):
    steps_per_call: int

    def __post_init__(self) -> None:
        super().__post_init__()
        within("workload.steps_per_call", self.steps_per_call, 1, MAX_STEPS_PER_CALL)


@dataclass
class TowersConfig(ModelConfig):
    towers: int

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least("workload.towers", self.towers, 1)
        at_least("workload.tables", self.tables, self.towers)


@dataclass
class FileConfig(WorkloadConfig):
    path: str | None
    fetches: list[str]
    signatures: list[str]
    init: list[str] | None
    checkpoint: str | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.path:
            raise ConfigError(
                "workload=file needs workload.path=<a .pb, .pbtxt, .meta or event file, a model "
                "folder, a checkpoint or a SavedModel>"
            )


@dataclass
class PythonConfig(WorkloadConfig):
    factory: str | None
    args: dict[str, Any]
    shard_bytes: int | None
    checkpoint: str | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard_bytes is not None:
            at_least("workload.shard_bytes", self.shard_bytes, 1)
        module, _, function = (self.factory or "").rpartition(":")
        if not module or not function:
            raise ConfigError(
                "workload=python needs workload.factory=<module or file.py>:<function>"
                + (f", not {self.factory!r}" if self.factory else "")
            )


# The schema of each file in conf/workload, by its `name`.
WORKLOAD_SCHEMAS: dict[str, type[WorkloadConfig]] = {
    "criteo": ModelConfig,
    "criteo_tf2": StrategyModelConfig,
    "many_features": ModelConfig,
    "wide_deep": ModelConfig,
    "keras_tables": KerasTablesConfig,
    "towers": TowersConfig,
    "file": FileConfig,
    "python": PythonConfig,
}
