"""Checks that the optimized step does what the stock step does."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass

import numpy as np

from graphopt.cluster.health import in_background
from graphopt.cluster.peers import ALONE, Peers
from graphopt.cluster.stepper import Array, Stepper, Tensors
from graphopt.config.optimizer import OptimizerConfig
from graphopt.errors import VerificationError, WorkloadError
from graphopt.experiment import tolerance
from graphopt.experiment.coverage import Coverage, Unverifiable
from graphopt.experiment.result import Progress, Verification
from graphopt.experiment.tolerance import EPSILON, Change

Changes = dict[str, Change]  # by a label such as "variable w" or "fetch loss:0"
Reopen = Callable[[], AbstractContextManager[Stepper]]

_NUDGE_PAIRS = 4


def verify(
    stock: Stepper,
    optimized: Stepper,
    open_stock: Reopen,
    steps: int,
    cast: str | None,
    progress: Progress,
    peers: Peers = ALONE,
) -> Verification:
    """Takes `steps` steps on two newly opened steppers. Raises VerificationError if they differ.

    Every step starts from the stock graph's state, so that rounding cannot build up. Each
    mirrored worker checks its own replicas, and acts on what any of its `peers` finds.
    """
    wire_epsilon = EPSILON[cast] if cast else 0
    reading = in_background(optimized.get_state)  # reading takes most of the time, so they overlap
    state, worst, coverage = stock.get_state(), 0.0, Coverage()
    in_step = _start_alike(state, reading.result())
    for number in range(steps):
        progress("verify", number, steps)
        fetched = stock.step(number)
        try:
            if not in_step:
                optimized.set_state(state)
            ours = optimized.step(number)
        except WorkloadError as error:
            raise VerificationError(f"{error}. The stock graph ran that step") from None
        reading = in_background(optimized.get_state)
        after = stock.get_state()
        expected, actual = _changes(state, fetched, after), _changes(state, ours, reading.result())
        _cover(coverage, expected, number, peers)
        if suspects := peers.merge(_differences(expected, actual, wire_epsilon)):
            _Inquiry(open_stock, number, state, expected, wire_epsilon, peers).settle(
                suspects, actual
            )
        unequal = [
            k for k in expected if not tolerance.identical(expected[k].after, actual[k].after)
        ]
        for label in unequal:
            worst = max(worst, tolerance.max_abs_diff(expected[label].after, actual[label].after))
        state, in_step, compared = after, not unequal, len(expected)
        del expected, actual, reading  # each holds a copy of the model
    progress("verify", steps, steps)
    if not all(peers.share(coverage.changed)):
        raise Unverifiable(
            f"in {steps} steps the stock graph returns no value and changes no variable, which "
            "leaves nothing to compare; have the step return a tensor, such as its loss"
        )
    return Verification(
        steps, compared, worst, coverage.changed, coverage.compared, tuple(coverage.not_finite)
    )


def wire_type(config: OptimizerConfig) -> str | None:
    """The lossy type that the user asked for, if the pass that applies it is on."""
    return config.passes.fuse_transfers.cast if config.runs("fuse_transfers") else None


def _cover(coverage: Coverage, expected: Changes, number: int, peers: Peers) -> None:
    refusal = None
    try:
        coverage.add(expected, number)
    except Unverifiable as error:
        refusal = str(error)
    if refusal := next(filter(None, peers.share(refusal)), None):
        raise Unverifiable(refusal)


@dataclass
class _Inquiry:
    """Asks the stock graph whether it could have made a difference by itself.

    A step can magnify rounding: a ReLU on the edge flips, or Adam scales up a gradient that is
    all noise. Nudging the starting state by a rounding error shows where, and by how much.
    """

    open_stock: Reopen
    number: int
    state: Tensors
    expected: Changes
    wire_epsilon: float
    peers: Peers

    def settle(self, suspects: dict[str, str], actual: Changes) -> None:
        noise: dict[str, Array] = {}
        with closing(self._nudged_steps()) as nudged_steps:
            for nudged in nudged_steps:
                for label in suspects.keys() & nudged.keys():
                    moved = tolerance.sensitivity(self.expected[label], nudged[label])
                    noise[label] = np.maximum(noise.get(label, 0), moved)
                left = {label: self.expected[label] for label in suspects if label in self.expected}
                suspects = self.peers.merge(_differences(left, actual, self.wire_epsilon, noise))
                if not suspects:
                    return
        raise VerificationError(
            f"the optimized graph differs from stock in step {self.number + 1}, {_first(suspects)}"
            + (". passes.fuse_transfers.cast may be too coarse for it" if self.wire_epsilon else "")
        )

    def _nudged_steps(self) -> Generator[Changes]:
        with self.open_stock() as twin:
            if own := self.peers.merge(_differences(self.expected, self._replay(twin, self.state))):
                raise Unverifiable(
                    f"the stock graph differs from itself in step {self.number + 1}, {_first(own)}"
                    ". It has a race or an unseeded input, so nothing can be checked against it; "
                    "verify.enabled=false skips the check"
                )
            if not self.peers.merge(_differences(self.expected, self._step(twin, self.state))):
                yield from (self._step(twin, state) for state in self._nudged_states())
                return
        # Random ops or an iterator have moved on, and only a new session winds them back.
        for state in self._nudged_states():
            with self.open_stock() as twin:
                yield self._replay(twin, state)

    def _nudged_states(self) -> Iterator[Tensors]:
        """In opposite pairs: whichever side of an edge a value is on, one of them tips it over."""
        for seed, sign in itertools.product(range(_NUDGE_PAIRS), (1, -1)):
            random, nudged = np.random.default_rng(seed), dict(self.state)
            for name, value in self.state.items():
                if tolerance.is_float(value) and value.ndim:  # scalars are rates and counters
                    size = max(8 * EPSILON["float32"], EPSILON[value.dtype.name], self.wire_epsilon)
                    by = sign * size * (2 * random.random(value.shape, np.float32) - 1)
                    nudged[name] = (value * (1 + by)).astype(value.dtype)
            yield nudged

    def _replay(self, twin: Stepper, state: Tensors) -> Changes:
        for earlier in range(self.number):
            twin.step(earlier)
        return self._step(twin, state)

    def _step(self, twin: Stepper, state: Tensors) -> Changes:
        twin.set_state(state)
        return _changes(state, twin.step(self.number), twin.get_state())


def _start_alike(stock: Tensors, optimized: Tensors) -> bool:
    for name in stock:
        if name not in optimized:
            raise VerificationError(f"the optimized graph does not initialise variable {name}")
    return all(tolerance.identical(value, optimized[name]) for name, value in stock.items())


def _changes(before: Tensors, fetched: Tensors, after: Tensors) -> Changes:
    return {f"fetch {name}": Change(None, value) for name, value in fetched.items()} | {
        f"variable {name}": Change(before.get(name), value) for name, value in after.items()
    }


def _differences(
    expected: Changes,
    actual: Changes,
    wire_epsilon: float = 0,
    noise: Tensors | None = None,
) -> dict[str, str]:
    found = {
        label: tolerance.difference(
            change, actual[label].after, wire_epsilon, (noise or {}).get(label)
        )
        if label in actual
        else "it is missing"
        for label, change in expected.items()
    }
    return {label: how for label, how in found.items() if how}


def _first(differences: dict[str, str]) -> str:
    (label, how), *others = differences.items()
    return f"first in {label}: {how}" + (f"; {len(others)} more tensors differ" if others else "")
