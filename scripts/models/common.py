"""Pieces that several of the benchmark's models use."""

import keras
import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def table(name, rows, width, ps, **options):
    """An embedding table, split over the ps tasks."""
    partitioner = v1.fixed_size_partitioner(ps)
    return v1.get_variable(name, [rows, width], partitioner=partitioner, **options)


def mlp(inputs, hidden, outputs=1):
    for units in hidden:
        inputs = keras.layers.Dense(units, "relu")(inputs)
    return keras.layers.Dense(outputs)(inputs)


def click_loss(labels, logits):
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))


def clicks(rng, size):
    return rng.integers(0, 2, (size, 1))


def zipf(rng, rows, shape):
    return (rng.zipf(1.2, shape) - 1) % rows


def bags(rng, rows, size, longest):
    """A sparse batch with up to `longest` ids an example."""
    where = np.argwhere(np.arange(longest) < rng.integers(0, longest + 1, (size, 1)))
    return where, zipf(rng, rows, len(where)), [size, longest]


def seeded(make_batch):
    """A batch function of the step's number, from one of a random generator."""
    return lambda step: make_batch(np.random.default_rng(step))
