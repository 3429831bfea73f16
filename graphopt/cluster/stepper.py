"""What verification and timing need of a step, whether it is a graph's or a tf.function's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from graphopt.cluster.trace import TracedOp
from graphopt.pass_report import Transfer

Array = NDArray[Any]
Tensors = Mapping[str, Array]
Beat = Callable[[], None]


@dataclass(frozen=True)
class Observation:
    transfers: tuple[Transfer, ...]
    trace: str | None
    ops: tuple[TracedOp, ...] = ()  # none where TensorFlow gives no trace


class Supervisor(Protocol):
    """Runs a stepper's work. `what` names it in an error."""

    def call[T](self, what: str, work: Callable[[], T]) -> T: ...

    def call_all[T](self, what: str, works: Sequence[Callable[[Beat], T]]) -> list[T]:
        """Runs `works` at once. Each calls its argument to show that it is getting on."""


class Stepper(Protocol):
    """A step on a cluster, with state of its own. Its methods keep to the watchdog's deadline."""

    # One for each worker: takes the step of the given number, as cheaply as can be. These block
    # without a deadline, and are called from a thread each.
    workers: Sequence[Callable[[int], object]]
    first_step_s: float  # known after the first `step`

    def step(self, number: int) -> Tensors:
        """Takes one step on the first worker. The same number means the same batch."""

    def get_state(self) -> Tensors:
        """Every variable, under the name and in the shape that the original graph gives it."""

    def set_state(self, state: Tensors) -> None: ...


class ObservedStepper(Stepper, Protocol):
    def observe(self, trace: bool) -> Observation:
        """Takes a step, and tells what it sent."""


# Each call gives a newly initialised stepper, whose random ops start from the same seeds.
Opener = Callable[[], AbstractContextManager[ObservedStepper]]
