"""Times two steps in turn, so that whatever else the machines do falls on both alike."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

from graphopt.cluster.peers import ALONE, Peers
from graphopt.cluster.stepper import Beat, Stepper, Supervisor
from graphopt.config.measuring import TimingConfig
from graphopt.experiment.result import Progress, Speedup, StepTimes

_FEWEST_BLOCK_STEPS = 3  # so that a block's median is not its first step, on cold caches


class Clock:
    """The timed blocks of one stepper."""

    def __init__(
        self, name: str, stepper: Stepper, watchdog: Supervisor, peers: Peers = ALONE
    ) -> None:
        self._what, self._stepper, self._watchdog = f"timing the {name} graph", stepper, watchdog
        self._by_worker_ms: list[list[float]] = [[] for _ in stepper.workers]
        self._peers, self._seconds, self._last_s = peers, 0.0, 0.0
        self.block_medians_ms: list[float] = []

    def run(self, numbers: range) -> list[list[float]]:
        """Every worker takes these steps at once. Mirrored ones all go by the first's clock."""
        works = [partial(_time_steps, step, numbers) for step in self._stepper.workers]
        start = time.perf_counter()
        own = self._watchdog.call_all(self._what, works), time.perf_counter() - start
        block, self._last_s = self._peers.share(own)[0]
        return block

    def block(self, numbers: range) -> None:
        block = self.run(numbers)
        self._seconds += self._last_s
        self.block_medians_ms.append(_median(block))
        for kept, new in zip(self._by_worker_ms, block, strict=True):
            kept.extend(new)

    def times(self) -> StepTimes:
        steps = sum(map(len, self._by_worker_ms))
        return StepTimes(self._by_worker_ms, steps / self._seconds, self._stepper.first_step_s)


def time_in_turn(
    stock: Stepper,
    optimized: Stepper,
    config: TimingConfig,
    watchdog: Supervisor,
    progress: Progress,
    reference: Clock | None = None,
    peers: Peers = ALONE,
) -> tuple[StepTimes, StepTimes, Speedup]:
    """`reference` gets a block after each pair of blocks, and so follows both equally often."""
    clocks = [
        Clock("stock", stock, watchdog, peers),
        Clock("optimized", optimized, watchdog, peers),
    ]
    progress("warm up", 0, None)
    pair_ms = sum(_median(clock.run(range(config.warmup_steps))) for clock in clocks)
    if reference:
        reference.run(range(config.warmup_steps))
    steps = config.block_steps or max(
        _FEWEST_BLOCK_STEPS, round(config.seconds * 1000 / config.blocks / pair_ms)
    )
    for block in range(config.blocks):
        progress("time", block, config.blocks)
        pair = clocks if block % 2 else clocks[::-1]  # neither always goes first
        for clock in filter(None, (*pair, reference)):
            clock.block(range(block * steps, (block + 1) * steps))
    progress("time", config.blocks, config.blocks)

    before, after = (clock.times() for clock in clocks)
    return before, after, speedup_of(*(clock.block_medians_ms for clock in clocks))


def speedup_of(stock_ms: Sequence[float], optimized_ms: Sequence[float]) -> Speedup:
    """From the step times of blocks that ran in pairs. A slow spell cancels within its pair."""
    ratios = [slow / fast for slow, fast in zip(stock_ms, optimized_ms, strict=True)]
    return Speedup(statistics.median(ratios), *median_interval(ratios))


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """The sign test's 95% interval for the median, which assumes no distribution.

    The samples must be independent. Neighbouring steps are not, so blocks are the samples.
    """
    count = len(samples)
    left_out, outcomes = 0, 1  # of the 2**count, those with at most `left_out` below the median
    while 40 * (outcomes := outcomes + math.comb(count, left_out + 1)) <= 2**count:
        left_out += 1
    ordered = sorted(samples)
    return ordered[left_out], ordered[-1 - left_out]


def _time_steps(step: Callable[[int], object], numbers: range, beat: Beat) -> list[float]:
    times_ms = []
    for number in numbers:
        start = time.perf_counter()
        step(number)
        times_ms.append((time.perf_counter() - start) * 1000)
        beat()
    return times_ms


def _median(block: list[list[float]]) -> float:
    return statistics.median(ms for worker in block for ms in worker)
