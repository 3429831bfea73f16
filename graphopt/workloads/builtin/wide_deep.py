"""`wide_deep`: feature columns into a linear model under Ftrl and a network under Adagrad."""

from itertools import pairwise
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt.config.workloads import ModelConfig
from graphopt.workloads.building import distributed_graph, finish
from graphopt.workloads.builtin import clicks
from graphopt.workloads.synthetic import zipf_ids
from graphopt.workloads.workload import Target, Workload

v1 = tf.compat.v1
columns = v1.feature_column

# Features take these kinds in turn. The first two hold one string, the others a bag of ids.
KINDS = ("hashed", "hashed", "multi_hot", "weighted")
LONGEST_BAG = 8
CROSS_BUCKETS = 10_000


def load(config: ModelConfig, target: Target) -> Workload:
    counts = clicks.row_counts(config, target)
    kinds = [KINDS[index % len(KINDS)] for index in range(config.tables)]
    names = [f"{kind}_{index}" for index, kind in enumerate(kinds)]
    with distributed_graph(config, target):
        labels = v1.placeholder(tf.float32, [None, 1], name="labels")
        features = {"dense": v1.placeholder(tf.float32, [None, clicks.DENSE_FEATURES], "dense")}
        categorical = [
            _column(name, kind, max(rows, 2), features)
            for name, kind, rows in zip(names, kinds, counts, strict=True)
        ]
        hashed = [name for name, kind in zip(names, kinds, strict=True) if kind == "hashed"]
        crossed = [columns.crossed_column(list(pair), CROSS_BUCKETS) for pair in pairwise(hashed)]
        embedded = [columns.embedding_column(column, config.width) for column in categorical]
        numeric = columns.numeric_column("dense", clicks.DENSE_FEATURES)

        partitioner = clicks.partitioner(config, target)
        with v1.variable_scope("wide", partitioner=partitioner):
            logits = columns.linear_model(features, categorical + crossed)
        with v1.variable_scope("deep"):
            with v1.variable_scope("input", partitioner=partitioner):
                bottom = columns.input_layer(features, [*embedded, numeric])
            logits += clicks.dense("logits", clicks.mlp(bottom, config.hidden), 1)
        loss = clicks.click_loss(labels, logits)
        wide = v1.train.FtrlOptimizer(clicks.LEARNING_RATE)
        deep = v1.train.AdagradOptimizer(clicks.LEARNING_RATE)
        train = tf.group(
            wide.minimize(loss, var_list=v1.trainable_variables("wide")),
            deep.minimize(loss, var_list=v1.trainable_variables("deep")),
            name="train",
        )

        def batch(step: int) -> dict[Any, Any]:
            rng, size = np.random.default_rng([config.seed, step]), config.batch
            feed: dict[Any, Any] = {
                labels: rng.integers(0, 2, (size, 1)).astype(np.float32),
                features["dense"]: rng.random((size, clicks.DENSE_FEATURES), np.float32),
            }
            for name, kind, rows in zip(names, kinds, counts, strict=True):
                if kind == "hashed":
                    feed[features[name]] = zipf_ids(rng, rows, (size, 1)).astype("S").astype(object)
                    continue
                lengths = rng.integers(0, LONGEST_BAG + 1, (size, 1))
                where = np.argwhere(np.arange(LONGEST_BAG) < lengths)
                shape = np.array([size, LONGEST_BAG])
                feed[features[name]] = (where, zipf_ids(rng, rows, len(where)), shape)
                if kind == "weighted":
                    weights = 1 - rng.random(len(where), np.float32)
                    feed[features[f"{name}_weights"]] = (where, weights, shape)
            return feed

        return finish(config, target, [train, loss], batch)


def _column(name: str, kind: str, rows: int, features: dict[str, Any]) -> Any:
    """A categorical column, whose placeholders are added to `features`."""
    if kind == "hashed":
        features[name] = v1.placeholder(tf.string, [None, 1], name)
        return columns.categorical_column_with_hash_bucket(name, rows)
    features[name] = v1.sparse_placeholder(tf.int64, [None, None], name)
    column = columns.categorical_column_with_identity(name, rows)
    if kind == "multi_hot":
        return column
    weights = f"{name}_weights"
    features[weights] = v1.sparse_placeholder(tf.float32, [None, None], weights)
    return columns.weighted_categorical_column(column, weights)
