"""Factories for `workload=python` on mirrored workers, and for Keras models anywhere."""

import importlib
import os
import signal
from dataclasses import replace

import numpy as np
import tensorflow as tf

from graphopt.config.registry import registered

TABLES, ROWS, WIDTH, BATCH = 3, 64, 4, 8


def step_and_tables(strategy, dropout=0.0):
    """The step takes each replica's ids."""
    with strategy.scope():
        tables = [tf.Variable(tf.random.normal([ROWS, WIDTH])) for _ in range(TABLES)]

    def update(strategy, gradients):
        pairs = list(zip(gradients, tables, strict=True))
        summed = strategy.extended.batch_reduce_to("sum", pairs)
        for table, gradient in zip(tables, summed, strict=True):
            strategy.extended.update(table, lambda own, rows: own.scatter_sub(rows), [gradient])

    def train(ids):
        with tf.GradientTape() as tape:
            rows = tf.add_n([tf.gather(table, ids) for table in tables])
            loss = tf.reduce_mean(tf.nn.dropout(rows, dropout) ** 2)
        tf.distribute.get_replica_context().merge_call(update, [tape.gradient(loss, tables)])
        return loss

    return tf.function(lambda ids: strategy.run(train, [ids])), tables


def bits(tables):
    return [copy.numpy().tobytes() for each in tables for copy in getattr(each, "values", [each])]


def batches():
    ids = np.random.default_rng(0).integers(0, ROWS, (50, BATCH))
    return tf.data.Dataset.from_tensor_slices(ids).repeat()


def build(strategy, fault=None, dropout=0.0):
    """`fault` strikes on one worker only."""
    is_last = getattr(strategy.cluster_resolver, "task_id", 0) == strategy.num_replicas_in_sync - 1
    if is_last and fault == "lost update":
        lose_an_update()
    if is_last and fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    step, _ = step_and_tables(strategy, dropout)
    return tf.function(lambda iterator: step.python_function(next(iterator))), batches


def without_strategy():
    return build(tf.distribute.get_strategy())


def lose_an_update():
    """Makes the last pass of this process drop one."""

    def planted(graph, settings, report):
        for update in [node for node in graph if node.op.startswith("ResourceScatter")][:1]:
            graph.redirect({}, {update: list(update.sources())})
            graph.remove(update)
            report.rewrote("planted", update.name)

    registered()["coalesce_control"] = replace(registered()["coalesce_control"], function=planted)


def compiled(library="keras", as_function=False, **options):
    keras = importlib.import_module(library)
    ids = keras.Input([2], dtype="int64")
    rows = [keras.layers.Embedding(ROWS, WIDTH)(ids[:, column]) for column in range(2)]
    model = keras.Model(ids, keras.layers.Dense(1, "sigmoid")(keras.layers.concatenate(rows)))
    model.compile(keras.optimizers.Adagrad(0.1), "binary_crossentropy", **options)

    def dataset():
        values = np.random.default_rng(0).integers(0, ROWS, (5 * BATCH, 2))
        return tf.data.Dataset.from_tensor_slices((values, values[:, :1] % 2)).batch(BATCH)

    return model, dataset if as_function else dataset()
