"""`workload=python`: a graph, a `tf.function` or a Keras model from the user's own function."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import tensorflow as tf

from graphopt.config.plugins import failure, import_source
from graphopt.config.workloads import PythonConfig
from graphopt.errors import ConfigError, GraphOptError, WorkloadError
from graphopt.workloads.building import distributed_graph, finish
from graphopt.workloads.keras_step import is_keras_model, keras_step
from graphopt.workloads.workload import Step, StrategyWorkload, Target, Workload

_NEEDS_EAGER = re.compile(r"eager|numpy|graph (mode|execution)", re.IGNORECASE)


def load(config: PythonConfig, target: Target) -> Workload | StrategyWorkload:
    name = config.factory or ""
    factory = _find(name)
    arguments = _arguments(factory, config, target)
    if "strategy" not in arguments and not target.under_strategy:
        try:
            if graph := _graph(name, partial(factory, **arguments), config, target):
                return graph
        except WorkloadError as error:
            if not _works_eagerly(partial(factory, **arguments), error.__cause__):
                raise
    split = tf.distribute.experimental.partitioners.MinSizePartitioner
    partitioner = split(config.shard_bytes, target.ps) if config.shard_bytes else None
    return StrategyWorkload(
        config.name, partial(_step, name, factory, arguments), partitioner, False
    )


def _graph(
    name: str, build: Callable[[], Any], config: PythonConfig, target: Target
) -> Workload | None:
    """None for a Keras model or a tf.function. Only calling the factory tells which it makes."""
    with distributed_graph(config, target):
        with users_code(name):
            built = build()
        if _needs_strategy(built):
            return None
        if config.shard_bytes:
            raise WorkloadError(f"workload.shard_bytes: {name} takes no strategy")
        fetches, batch = _interpret(built, name)
        # A factory may have made a graph of its own.
        graphs = [fetch.graph for fetch in fetches if not isinstance(fetch, str)]
        with (graphs[0] if graphs else tf.compat.v1.get_default_graph()).as_default():
            return finish(config, target, fetches, batch, synthetic=False)


def _works_eagerly(build: Callable[[], Any], cause: BaseException | None) -> bool:
    """Not every model can be made in a graph. Other faults get no try that would fill tables."""
    frames = traceback.extract_tb(cause.__traceback__) if cause else []
    if not _NEEDS_EAGER.search(str(cause)) and all("keras/" not in f.filename for f in frames):
        return False
    with suppress(Exception):
        return _needs_strategy(build())
    return False


def _step(name: str, factory: Any, arguments: dict[str, Any], strategy: Any) -> Step:
    given = {"strategy": strategy} if "strategy" in arguments else {}
    with users_code(name), strategy.scope():
        function, *rest = _parts(factory(**arguments | given))
        if is_keras_model(function):
            return keras_step(name, function, rest, strategy)
    if (
        not hasattr(function, "get_concrete_function")
        or len(rest) > 1
        or not all(map(callable, rest))
    ):
        raise WorkloadError(
            f"{name} must return a tf.function, or one and a function that makes its dataset, "
            "or a compiled Keras model and its dataset"
        )
    return Step(function, rest[0] if rest else None)


def _needs_strategy(built: Any) -> bool:
    first = _parts(built)[0]
    return is_keras_model(first) or hasattr(first, "get_concrete_function")


def _parts(built: Any) -> list[Any]:
    return list(built) if isinstance(built, tuple | list) and built else [built]


def _find(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    try:
        with users_code(name):
            names = vars(import_source(source, "factory"))
    except ConfigError as error:
        raise WorkloadError(f"workload.factory: {error}") from error
    if not callable(names.get(attribute)):
        raise WorkloadError(f"workload.factory: {source} has no function {attribute!r}")
    return names[attribute]


def _arguments(factory: Any, config: PythonConfig, target: Target) -> dict[str, Any]:
    signature = inspect.signature(factory)
    offered = {"ps": target.ps, "gpus": target.gpus, "streams": target.streams, "strategy": None}
    arguments = {key: value for key, value in offered.items() if key in signature.parameters}
    arguments.update(config.args)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise WorkloadError(f"workload.args do not fit {config.factory}: {error}") from error
    return arguments


def _interpret(built: Any, name: str) -> tuple[list[Any], Callable[[int], Any] | None]:
    """Splits what a factory returned into its fetches and its batch function."""
    items = [item for item in tf.nest.flatten(built) if item is not None]
    functions = [item for item in items if callable(item)]
    # A session reads a variable that it is asked for, such as the one that `assign` returns.
    fetches = [
        item.graph.as_graph_element(item) if isinstance(item, tf.Variable) else item
        for item in items
        if not callable(item)
    ]
    fetches = tf.nest.flatten(fetches, expand_composites=True)
    wrong = functions[1:] + [
        item
        for item in fetches
        if not isinstance(item, str | tf.Operation) and not tf.is_symbolic_tensor(item)
    ]
    if wrong:
        raise WorkloadError(
            f"{name} must return a step's ops and tensors, and at most one batch function, "
            f"not a {type(wrong[0]).__name__}"
        )

    def batch(step: int) -> dict[Any, Any]:
        with users_code(f"the batch function of {name}"):
            return dict(functions[0](step))

    return fetches, batch if functions else None


@contextmanager
def users_code(name: str) -> Iterator[None]:
    """Reports a failure in the user's code by its last line there."""
    try:
        yield
    except GraphOptError:
        raise
    except (Exception, SystemExit) as error:
        raise WorkloadError(f"{name} {failure(error)}") from error
