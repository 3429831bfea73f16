"""`criteo_tf2`: the click model as a `tf.function` under ParameterServerStrategy."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt.config.workloads import StrategyModelConfig
from graphopt.tf_private import create_slots
from graphopt.workloads.builtin import clicks
from graphopt.workloads.workload import Step, StrategyWorkload, Target

_BATCHES = 64  # made once, and cycled through


def load(config: StrategyModelConfig, target: Target) -> StrategyWorkload:
    return StrategyWorkload(
        config.name, partial(_build, config, target), table_partitioner(config, target), True
    )


def table_partitioner(config: StrategyModelConfig, target: Target) -> Any:
    """Splits the tables over the ps tasks. It knows them by their width."""

    def split(shape: Any, dtype: Any) -> list[int]:
        return [target.ps, 1] if shape.as_list()[1:] == [config.width] else [1] * shape.rank

    return split if config.partitioned else None


def dataset(config: StrategyModelConfig, target: Target) -> Any:
    rows = clicks.row_counts(config, target)
    batches = (clicks.batch(config, rows, step) for step in range(_BATCHES))
    columns = tuple(map(np.stack, zip(*batches, strict=True)))
    return tf.data.Dataset.from_tensor_slices(columns).repeat()


def scheduled(strategy: Any, train: Any, steps_per_call: int) -> Any:
    """The function to schedule, where `train(ids, dense, labels)` gives a batch's loss."""

    def step(iterator: Any) -> Any:
        return strategy.reduce("SUM", strategy.run(train, next(iterator)), axis=None)

    def steps(iterator: Any) -> Any:
        loss = 0.0
        for _ in tf.range(steps_per_call):
            loss = step(iterator)
        return loss

    return tf.function(step if steps_per_call == 1 else steps)


def _build(config: StrategyModelConfig, target: Target, strategy: Any) -> Step:
    sizes = [config.tables * config.width + clicks.DENSE_FEATURES, *config.hidden, 1]
    glorot = tf.compat.v1.glorot_uniform_initializer()
    with strategy.scope():
        tables = [
            tf.Variable(tf.random.uniform([rows, config.width], -0.05, 0.05), name=f"table_{index}")
            for index, rows in enumerate(clicks.row_counts(config, target))
        ]
        layers = [
            (
                tf.Variable(glorot(shape), name="kernel"),
                tf.Variable(tf.zeros(shape[1]), name="bias"),
            )
            for shape in pairwise(sizes)
        ]
        weights = [
            part for v in tf.nest.flatten([tables, layers]) for part in getattr(v, "variables", [v])
        ]
        optimizer = tf.compat.v1.train.AdagradOptimizer(clicks.LEARNING_RATE)
        create_slots(optimizer, weights)

    def train(ids: Any, dense: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            columns = zip(tables, tf.unstack(ids, axis=1), strict=True)
            top = tf.concat([*(tf.nn.embedding_lookup(*column) for column in columns), dense], 1)
            for depth, (kernel, bias) in enumerate(layers):
                top = tf.nn.bias_add(tf.matmul(tf.nn.relu(top) if depth else top, kernel), bias)
            loss = clicks.click_loss(labels, top)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    return Step(scheduled(strategy, train, config.steps_per_call), partial(dataset, config, target))
