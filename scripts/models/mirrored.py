"""Steps for mirrored workers, as factories for `workload=python cluster.strategy=mirrored`.

`batch` is that of one replica.
"""

import keras
import numpy as np
import tensorflow as tf
from common import click_loss, zipf

_BATCHES = 16  # made once, and cycled through


def many_tables(strategy, tables=90, batch=256, rows=10_000, width=16):
    """Plain variables with SGD."""
    variables = [tf.Variable(tf.random.uniform([rows, width], -0.05, 0.05)) for _ in range(tables)]

    def embed(ids):
        columns = zip(variables, tf.unstack(ids, axis=1), strict=True)
        return [tf.nn.embedding_lookup(table, column) for table, column in columns]

    step = _training(strategy, embed, variables, [tables * width, 64], _sgd())
    return step, _dataset(batch, lambda rng: zipf(rng, rows, (batch, tables)))


def keras_tables(strategy, tables=30, batch=256, rows=10_000, optimizer="SGD"):
    """Keras 3 `Embedding` layers of three widths, with a Keras 3 optimizer."""
    layers = [keras.layers.Embedding(rows, (8, 16, 32)[index % 3]) for index in range(tables)]
    for layer in layers:
        layer.build()

    def embed(ids):
        return [layer(each) for layer, each in zip(layers, tf.unstack(ids, axis=1), strict=True)]

    sizes = [sum(layer.output_dim for layer in layers), 64]
    variables = [layer.embeddings for layer in layers]
    update = getattr(keras.optimizers, optimizer)(0.01)
    step = _training(strategy, embed, variables, sizes, update)
    return step, _dataset(batch, lambda rng: zipf(rng, rows, (batch, tables)))


def ragged_bags(strategy, tables=24, batch=256, rows=10_000, width=16, longest=8):
    """The mean of up to `longest` rows for each example, so gradients differ in size."""
    variables = [tf.Variable(tf.random.uniform([rows, width], -0.05, 0.05)) for _ in range(tables)]

    def embed(padded):
        bags = (tf.RaggedTensor.from_tensor(ids, padding=-1) for ids in tf.unstack(padded))
        return [
            tf.nn.embedding_lookup_sparse(table, bag, None, combiner="mean")
            for table, bag in zip(variables, bags, strict=True)
        ]

    def padded_ids(rng):
        is_used = np.arange(longest) < rng.integers(1, longest + 1, (tables, batch, 1))
        return np.where(is_used, zipf(rng, rows, is_used.shape), -1)

    step = _training(strategy, embed, variables, [tables * width, 64], _sgd())
    return step, _dataset(batch, padded_ids)


def dense(strategy, batch=256, hidden=(256, 512, 256)):
    """No tables at all."""
    step = _training(strategy, lambda inputs: [inputs], [], hidden, _sgd())
    return step, _dataset(batch, lambda rng: rng.random((batch, hidden[0]), np.float32))


def _sgd():
    return tf.compat.v1.train.GradientDescentOptimizer(0.01)


def _training(strategy, embed, tables, sizes, optimizer):
    layers = [keras.layers.Dense(units, "relu") for units in sizes[1:]]
    top = keras.Sequential([keras.Input([sizes[0]]), *layers, keras.layers.Dense(1)])
    weights = [*tables, *top.trainable_variables]
    if hasattr(optimizer, "build"):
        optimizer.build(weights)
    else:
        weights = [each.value if isinstance(each, keras.Variable) else each for each in weights]

    def train(inputs, labels):
        with tf.GradientTape() as tape:
            loss = click_loss(labels, top(tf.concat(embed(inputs), 1)))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    @tf.function
    def step(iterator):
        return strategy.reduce("MEAN", strategy.run(train, next(iterator)), axis=None)

    return step


def _dataset(batch, make_inputs):
    def dataset():
        rng = np.random.default_rng(0)
        inputs = np.stack([make_inputs(rng) for _ in range(_BATCHES)])
        labels = rng.integers(0, 2, (_BATCHES, batch, 1)).astype(np.float32)
        return tf.data.Dataset.from_tensor_slices((inputs, labels)).repeat()

    return dataset
