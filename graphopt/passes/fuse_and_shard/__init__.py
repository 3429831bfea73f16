"""Fuses and shards the subgraphs that rule files describe; by default, embedding lookups."""

from dataclasses import dataclass

from graphopt.config.checks import MAX_SHARDS, at_least, within


@dataclass
class Settings:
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
