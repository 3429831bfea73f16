"""Spreads each GPU's work over its streams, which TensorFlow sees as logical devices."""

from dataclasses import dataclass

from graphopt.config.checks import one_of, within

MAX_STREAMS = 64


@dataclass
class Settings:
    num_streams: int
    policy: str
    trace: str | None

    def __post_init__(self) -> None:
        within("passes.assign_streams.num_streams", self.num_streams, 1, MAX_STREAMS)
        one_of("passes.assign_streams.policy", self.policy, ["marked", "embedding", "auto"])
