"""Makes optimizers' updates touch less memory with fewer ops, going by their arithmetic alone."""

from dataclasses import dataclass

from graphopt.config.checks import at_least


@dataclass
class Settings:
    min_bytes: int
    trust_accumulators: bool

    def __post_init__(self) -> None:
        at_least("passes.fuse_updates.min_bytes", self.min_bytes, 0)
