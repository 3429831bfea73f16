"""Everything that the command can be told. The defaults are in `conf/config.yaml`."""

from dataclasses import dataclass

from omegaconf import DictConfig, OmegaConf

from graphopt.config.checks import local_path, one_of
from graphopt.config.cluster import ClusterConfig
from graphopt.config.measuring import TimingConfig, VerifyConfig
from graphopt.config.optimizer import OptimizerConfig, validate_with_passes
from graphopt.config.schema import short_errors, unknown
from graphopt.config.workloads import WORKLOAD_SCHEMAS, WorkloadConfig
from graphopt.errors import ConfigError


@dataclass
class TrackingConfig:
    enabled: bool
    uri: str | None
    experiment: str

    def __post_init__(self) -> None:
        if not self.experiment.strip():
            raise ConfigError("tracking.experiment needs a name")


@dataclass
class RunConfig(OptimizerConfig):
    mode: str
    output: str | None
    workload: WorkloadConfig
    cluster: ClusterConfig
    verify: VerifyConfig
    timing: TimingConfig
    tracking: TrackingConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("mode", self.mode, ["benchmark", "optimize"])
        local_path("output", self.output)


def to_run_config(composed: DictConfig) -> RunConfig:
    """Checks what Hydra composed, against the schema of the workload that it names."""
    settings = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    with short_errors():
        name = str(OmegaConf.select(settings, "workload.name", throw_on_missing=True))
    if name not in WORKLOAD_SCHEMAS:
        raise unknown("workload", name, WORKLOAD_SCHEMAS)
    return validate_with_passes(RunConfig, settings, workload=WORKLOAD_SCHEMAS[name])
