"""The step that `fit` would take on a compiled model of Keras 3 or tf_keras."""

from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.errors import WorkloadError
from graphopt.workloads.workload import Step


def is_keras_model(value: Any) -> bool:
    return all(hasattr(type(value), method) for method in ("compile", "fit", "layers"))


def keras_step(name: str, model: Any, rest: list[Any], strategy: Any) -> Step:
    """`rest` is what else the factory `name` returned. Call it in the strategy's scope.

    Keras 3's own train function fails on several workers, so this wraps its `train_step`.
    """
    if getattr(model, "optimizer", None) is None:
        raise WorkloadError(f"{name} must compile its Keras model, with an optimizer")
    if model.run_eagerly:
        raise WorkloadError(f"{name} compiles with run_eagerly, which leaves no graph to optimize")
    source = rest[0] if len(rest) == 1 else None
    batches = source() if callable(source) else source
    if not isinstance(batches, tf.data.Dataset):
        raise WorkloadError(
            f"{name} must return its Keras model and a tf.data.Dataset of batches, "
            "or a function that makes one"
        )
    if (first := next(iter(batches), None)) is None:
        raise WorkloadError(f"the dataset of {name} is empty")
    tf_private.build_for_fit(model, first)
    train = model.train_step
    if model.jit_compile:
        train = tf.function(train, jit_compile=True)
    count = int(tf.convert_to_tensor(model.steps_per_execution))

    def step(iterator: Any) -> Any:
        return strategy.experimental_local_results(strategy.run(train, [next(iterator)]))[0]

    def steps(iterator: Any) -> Any:
        for _ in tf.range(count - 1):
            step(iterator)
        return step(iterator)

    function = tf.function(step if count == 1 else steps)
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        # As in `fit`, a batch is split among the replicas.
        return Step(function, lambda: strategy.experimental_distribute_dataset(batches.repeat()))
    return Step(function, (lambda: source().repeat()) if callable(source) else batches.repeat())
