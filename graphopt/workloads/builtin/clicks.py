"""What the built-in click models share: Criteo's features, their batches, tables and layers."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt.config.workloads import ModelConfig
from graphopt.workloads.synthetic import zipf_ids
from graphopt.workloads.workload import Target

v1 = tf.compat.v1

# Distinct values of Criteo's 26 categorical features, capped at 100,000.
CRITEO_ROWS = (
    *(1460, 583, 100000, 100000, 305, 24, 12517, 633, 3, 93145, 5683, 100000, 3194),
    *(27, 14992, 100000, 10, 5652, 2173, 4, 100000, 18, 15, 100000, 105, 100000),
)
DENSE_FEATURES = 13
LEARNING_RATE = 0.01


def row_counts(config: ModelConfig, target: Target) -> list[int]:
    """Criteo's counts, repeated as needed, with at least a row for each part of a table."""
    least = max(target.ps, 1) if config.partitioned else 1
    counts = islice(cycle(CRITEO_ROWS), config.tables)
    return [max(round(count * config.row_scale), least) for count in counts]


def partitioner(config: ModelConfig, target: Target) -> Any:
    return v1.fixed_size_partitioner(target.ps) if config.partitioned and target.ps > 1 else None


def batch(config: ModelConfig, rows: Sequence[int], step: int) -> tuple[Any, Any, Any]:
    """Ids, dense features and labels."""
    rng, size = np.random.default_rng([config.seed, step]), config.batch
    return (
        zipf_ids(rng, np.array(rows), (size, len(rows))),
        rng.random((size, DENSE_FEATURES), np.float32),
        rng.integers(0, 2, (size, 1)).astype(np.float32),
    )


class Inputs:
    """The placeholders of a model with one id a table, and their batches."""

    def __init__(self, config: ModelConfig, target: Target) -> None:
        self.config = config
        self.rows = row_counts(config, target)
        self.ids = v1.placeholder(tf.int64, [None, config.tables], name="ids")
        self.dense = v1.placeholder(tf.float32, [None, DENSE_FEATURES], name="dense")
        self.labels = v1.placeholder(tf.float32, [None, 1], name="labels")

    def batch(self, step: int) -> dict[Any, Any]:
        placeholders = self.ids, self.dense, self.labels
        return dict(zip(placeholders, batch(self.config, self.rows, step), strict=True))


def embed(name: str, ids: Any, rows: int, config: ModelConfig, target: Target) -> Any:
    table = v1.get_variable(
        name,
        [rows, config.width],
        initializer=v1.random_uniform_initializer(-0.05, 0.05),
        partitioner=partitioner(config, target),
    )
    return v1.nn.embedding_lookup(table, ids)


def dense(name: str, inputs: Any, units: int) -> Any:
    with v1.variable_scope(name):
        kernel = v1.get_variable("kernel", [inputs.shape[-1], units])
        bias = v1.get_variable("bias", [units], initializer=v1.zeros_initializer())
        return tf.nn.bias_add(tf.matmul(inputs, kernel), bias)


def mlp(inputs: Any, hidden: Sequence[int]) -> Any:
    for index, units in enumerate(hidden):
        inputs = tf.nn.relu(dense(f"dense_{index}", inputs, units))
    return inputs


def click_loss(labels: Any, logits: Any) -> Any:
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits), name="loss")
