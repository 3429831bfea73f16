"""A stock step and its optimized version, as the runner sees them."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple, Protocol

from graphopt.cluster.devices import Needs
from graphopt.cluster.stepper import Opener
from graphopt.cluster.watchdog import Watchdog
from graphopt.errors import WorkloadError
from graphopt.experiment.result import RunResult


class Contestants(NamedTuple):
    stock: Opener
    optimized: Opener
    emulated_gpus: bool
    # The same two steps made repeatable, for verification, where that would change their speed.
    repeatable: tuple[Opener, Opener] | None = None
    # The stock step, with nothing on any other task. It raises WorkloadError if it cannot run.
    one_host: Opener | None = None


class Trial(Protocol):
    def outline(self) -> RunResult:
        """What is known without a cluster. The runner fills in what it measures."""

    def needs(self) -> Needs:
        """Raises any mistake that would keep the steps from running. No cluster is up yet."""

    def stage(self, needs: Needs, watchdog: Watchdog) -> Contestants:
        """Fits both steps to the watchdog's cluster, whose tasks are up."""

    def write(self, output: Path) -> Path:
        """Writes the optimized step, all or nothing."""


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_room_for_one_host(state_bytes: int, models: int) -> None:
    """Beside the two that are compared. A remote worker is taken to be like this machine."""
    if 2 * (models + 2) * state_bytes > memory_bytes():
        raise WorkloadError(f"its {state_bytes / 1e9:.1f} GB of variables might not fit in memory")


def digest(serialized: bytes) -> str:
    return hashlib.sha256(serialized).hexdigest()[:16]
