"""The settings of the passes. Their defaults and meanings are in `conf/optimizer.yaml`."""

from dataclasses import dataclass, fields

from graphopt.config.checks import at_least, one_of, within
from graphopt.errors import ConfigError

MAX_SHARDS = 1024
MAX_STREAMS = 64
MAX_PACK_BYTES = 1 << 30  # well below the 2 GiB that one gRPC message can hold


@dataclass
class PassConfig:
    enabled: bool


@dataclass
class PushDownConfig(PassConfig):
    pass


@dataclass
class FuseAndShardConfig(PassConfig):
    num_shards: int | None
    min_bytes: int
    merge_tables: bool
    dedup: bool
    rules: list[str]

    def __post_init__(self) -> None:
        if self.num_shards is not None:
            within("passes.fuse_and_shard.num_shards", self.num_shards, 1, MAX_SHARDS)
        at_least("passes.fuse_and_shard.min_bytes", self.min_bytes, 0)

    @property
    def relays_variables(self) -> bool:
        return self.num_shards is not None or self.merge_tables


@dataclass
class AssignStreamsConfig(PassConfig):
    num_streams: int
    policy: str
    trace: str | None

    def __post_init__(self) -> None:
        within("passes.assign_streams.num_streams", self.num_streams, 1, MAX_STREAMS)
        one_of("passes.assign_streams.policy", self.policy, ["marked", "embedding", "auto"])


@dataclass
class FuseTransfersConfig(PassConfig):
    min_tensors: int
    max_bytes: int
    bucket_bytes: int
    cast: str | None

    def __post_init__(self) -> None:
        at_least("passes.fuse_transfers.min_tensors", self.min_tensors, 1)
        at_least("passes.fuse_transfers.max_bytes", self.max_bytes, 0)
        within("passes.fuse_transfers.bucket_bytes", self.bucket_bytes, 1, MAX_PACK_BYTES)
        if self.cast is not None:
            one_of("passes.fuse_transfers.cast", self.cast, ["bfloat16", "float16"])


@dataclass
class CoalesceControlConfig(PassConfig):
    threshold: int

    def __post_init__(self) -> None:
        at_least("passes.coalesce_control.threshold", self.threshold, 1)


@dataclass
class PassesConfig:
    push_down: PushDownConfig
    fuse_and_shard: FuseAndShardConfig
    assign_streams: AssignStreamsConfig
    fuse_transfers: FuseTransfersConfig
    coalesce_control: CoalesceControlConfig


@dataclass
class OptimizerConfig:
    pipeline: list[str]
    passes: PassesConfig

    def __post_init__(self) -> None:
        known = [field.name for field in fields(self.passes)]
        for name in self.pipeline:
            if name not in known:
                raise ConfigError(
                    f"pipeline: unknown pass {name!r}; choose from {', '.join(known)}"
                )

    def enabled_passes(self) -> list[tuple[str, PassConfig]]:
        chosen = [(name, getattr(self.passes, name)) for name in self.pipeline]
        return [(name, config) for name, config in chosen if config.enabled]
