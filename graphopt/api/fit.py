"""The library call for Keras models."""

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import tensorflow as tf

from graphopt import tf_private
from graphopt.api.fallback import logger
from graphopt.api.functions import OptimizedFunction
from graphopt.api.settings import is_disabled, load_settings
from graphopt.compiler.driver import refuse_new_layouts
from graphopt.config.loading import Source
from graphopt.config.optimizer import OptimizerConfig
from graphopt.errors import GraphError
from graphopt.pass_report import Report

_KINDS = ("train", "test", "predict")


def optimize_fit[Model](
    model: Model, overrides: Sequence[str] = (), config: Source = None
) -> Model:
    """Has a Keras 3 or tf_keras model optimize the steps of `fit`, `evaluate` and `predict`.

    Returns the same model. Once it has run, `model.train_function.reports` has a report for each
    trace, and so have `test_function` and `predict_function`.
    """
    if is_disabled(config):
        return model
    settings = load_settings(overrides, config)
    refuse_new_layouts(settings, "your program")
    if not all(hasattr(type(model), f"make_{kind}_function") for kind in _KINDS):
        raise GraphError(
            f"optimize_fit takes a Keras model, not a {type(model).__name__}; "
            "for a tf.function, use optimize"
        )
    if not hasattr(model, "distribute_strategy"):
        raise GraphError("optimize_fit needs Keras's TensorFlow backend")
    if _is_keras_3_on_workers(model):
        tf_private.build_from_own_batch(model)
    for kind in _KINDS:
        setattr(model, f"make_{kind}_function", _optimizing_maker(model, kind, settings))
        setattr(model, f"{kind}_function", None)  # it is stock, or has other settings
    return model


def _optimizing_maker(model: Any, kind: str, settings: OptimizerConfig) -> Callable[..., Any]:
    """Keras calls this before each run, and makes the function anew after each `compile`."""
    name = f"{kind}_function"

    def make(*args: Any, **kwargs: Any) -> Any:
        with _logging_vectors(model, kind):
            getattr(type(model), f"make_{name}")(model, *args, **kwargs)
        made = getattr(model, name)
        if not hasattr(made, "reports"):
            steps = _Steps(settings, _Inlined if _loops_over_replicas(model) else OptimizedFunction)
            made = steps.swapped(made)
            made.reports = steps.reports
            setattr(model, name, made)
            if kind == "train" and steps.found and hasattr(model, "train_tf_function"):
                model.train_tf_function = steps.found[0]  # tf_keras's name for the step itself
            if not steps.found:
                logger.info("%s: unchanged, because it runs eagerly", name)
        return made

    return make


def _is_keras_3(model: Any) -> bool:
    return hasattr(model, "stateless_call")


def _is_keras_3_on_workers(model: Any) -> bool:
    """There its own `fit` and `evaluate` fail, in building the model and in averaging the logs."""
    strategy = model.distribute_strategy
    return _is_keras_3(model) and isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def _loops_over_replicas(model: Any) -> bool:
    is_mirrored = model.distribute_strategy.num_replicas_in_sync > 1
    return (
        _is_keras_3(model)
        and is_mirrored
        and not model.jit_compile
        and model.steps_per_execution > 1
    )


class _Inlined(OptimizedFunction):
    """Keras 3's loop of steps calls a tf.function from a branch, where TensorFlow cannot give its
    collectives their instance keys. So the step is traced into the branch itself."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.python_function if tf.inside_function() else super().__call__
        return call(*args, **kwargs)


def _logging_vectors(model: Any, kind: str) -> contextlib.AbstractContextManager[Any]:
    """Keras 3 averages the workers' logs along their first axis, which a scalar lacks."""
    if kind == "predict" or not _is_keras_3_on_workers(model):
        return contextlib.nullcontext()
    step = getattr(model, f"{kind}_step")

    def with_an_axis(data: Any) -> Any:
        logs = tf.nest.map_structure(tf.convert_to_tensor, step(data))
        return tf.nest.map_structure(lambda log: log if log.shape.rank else log[None], logs)

    return mock.patch.object(model, f"{kind}_step", with_an_axis)


class _Steps:
    """Keras keeps its tf.functions in plain functions' closures. There is no other way in."""

    def __init__(self, settings: OptimizerConfig, wrapper: type[OptimizedFunction]) -> None:
        self._settings, self._wrapper, self._seen = settings, wrapper, set[int]()
        self.found: list[OptimizedFunction] = []
        self.reports: list[Report] = []

    def swapped(self, value: Any) -> Any:
        if isinstance(value, tf_private.Function) and not isinstance(value, OptimizedFunction):
            self.found.append(value := self._wrapper(value, self._settings))
            value.reports = self.reports
        elif isinstance(value, types.FunctionType) and id(value) not in self._seen:
            self._seen.add(id(value))
            for cell in value.__closure__ or ():
                if cell != types.CellType():  # an empty one has no contents to ask for
                    cell.cell_contents = self.swapped(cell.cell_contents)
        return value
