"""How steps are verified and timed."""

from dataclasses import dataclass

from graphopt.config.checks import at_least, within

MIN_BLOCKS = 6  # fewer cannot give a 95% interval without assuming a distribution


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
    one_host: bool = True  # also time the stock step with nothing remote
    trace: bool = False  # keep a trace of one step of each graph, for Perfetto

    def __post_init__(self) -> None:
        within("timing.seconds", self.seconds, 0, 86400)
        at_least("timing.blocks", self.blocks, MIN_BLOCKS)
        if self.block_steps is not None:
            at_least("timing.block_steps", self.block_steps, 1)
        at_least("timing.warmup_steps", self.warmup_steps, 1)
