"""Factories for `workload=python` that take a strategy."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from graphopt.config.registry import registered

_KEPT = []


def build(strategy, lose_an_update=False, reuse=False):
    if not (reuse and _KEPT):
        _KEPT[:] = [tf.Variable(tf.random.normal([64, 4]), name=f"table_{n}") for n in range(4)]
    tables = list(_KEPT)
    parts = [part for table in tables for part in getattr(table, "variables", [table])]
    if lose_an_update:
        last = registered()["coalesce_control"]
        registered()["coalesce_control"] = replace(last, function=_lose_an_update)

    def train(ids):
        with tf.GradientTape() as tape:
            rows = tf.add_n([tf.nn.embedding_lookup(table, ids) for table in tables])
            loss = tf.reduce_mean(tf.nn.dropout(rows, 0.25) ** 2)
        for part, gradient in zip(parts, tape.gradient(loss, parts), strict=True):
            part.scatter_sub(gradient)
        return loss

    def dataset():
        ids = np.random.default_rng(0).integers(0, 64, (50, 16))
        return tf.data.Dataset.from_tensor_slices(ids).repeat()

    return tf.function(lambda iterator: strategy.run(train, [next(iterator)])), dataset


def _lose_an_update(graph, config, report):
    update = next(node for node in graph if node.op == "ResourceScatterSub")
    graph.redirect({}, {update: list(update.sources())})
    graph.remove(update)
    report.rewrote("planted", update.name)
