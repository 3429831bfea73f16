"""The library call for Keras models."""

import types
from collections.abc import Callable, Sequence
from typing import Any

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
    for kind in _KINDS:
        setattr(model, f"make_{kind}_function", _optimizing_maker(model, kind, settings))
        setattr(model, f"{kind}_function", None)  # it is stock, or has other settings
    return model


def _optimizing_maker(model: Any, kind: str, settings: OptimizerConfig) -> Callable[..., Any]:
    """Keras calls this before each run, and makes the function anew after each `compile`."""
    name = f"{kind}_function"

    def make(*args: Any, **kwargs: Any) -> Any:
        getattr(type(model), f"make_{name}")(model, *args, **kwargs)
        made = getattr(model, name)
        if not hasattr(made, "reports"):
            steps = _Steps(settings)
            made = steps.swapped(made)
            made.reports = steps.reports
            setattr(model, name, made)
            if kind == "train" and steps.found and hasattr(model, "train_tf_function"):
                model.train_tf_function = steps.found[0]  # tf_keras's name for the step itself
            if not steps.found:
                logger.info("%s: unchanged, because it runs eagerly", name)
        return made

    return make


class _Steps:
    """Keras keeps its tf.functions in plain functions' closures. There is no other way in."""

    def __init__(self, settings: OptimizerConfig) -> None:
        self._settings, self._seen = settings, set[int]()
        self.found: list[OptimizedFunction] = []
        self.reports: list[Report] = []

    def swapped(self, value: Any) -> Any:
        if isinstance(value, tf_private.Function) and not isinstance(value, OptimizedFunction):
            self.found.append(value := OptimizedFunction(value, self._settings))
            value.reports = self.reports
        elif isinstance(value, types.FunctionType) and id(value) not in self._seen:
            self._seen.add(id(value))
            for cell in value.__closure__ or ():
                if cell != types.CellType():  # an empty one has no contents to ask for
                    cell.cell_contents = self.swapped(cell.cell_contents)
        return value
