"""Joins a mirrored step's collectives: one exchange of sparse gradients, and shared all-reduces."""

from dataclasses import dataclass

from graphopt.config.checks import at_least, within

_MOST_TABLES = 1 << 20  # a table's number shares an int64 with an id


@dataclass
class Settings:
    min_tables: int
    max_tables: int
    sum_repeats: bool
    max_bucket_bytes: int
    max_gathered_bytes: int

    def __post_init__(self) -> None:
        at_least("passes.fuse_collectives.min_tables", self.min_tables, 1)
        within("passes.fuse_collectives.max_tables", self.max_tables, 1, _MOST_TABLES)
        at_least("passes.fuse_collectives.max_bucket_bytes", self.max_bucket_bytes, 0)
        at_least("passes.fuse_collectives.max_gathered_bytes", self.max_gathered_bytes, 0)
