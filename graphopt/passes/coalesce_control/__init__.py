"""Routes many edges between one node and another host through a single hub on that host."""

from dataclasses import dataclass

from graphopt.config.checks import at_least


@dataclass
class Settings:
    threshold: int

    def __post_init__(self) -> None:
        at_least("passes.coalesce_control.threshold", self.threshold, 1)
