"""Small models that each put one kind of load on the wire, for `scripts/embedding_bytes.py`."""

import keras
import tensorflow as tf
from common import click_loss, clicks, mlp, seeded, v1, zipf


def _training(embedded, size, feeds):
    labels = v1.placeholder(tf.float32, [None, 1], "labels")
    loss = click_loss(labels, mlp(embedded, []))
    train = v1.train.GradientDescentOptimizer(0.01).minimize(loss)
    return [train, loss], seeded(lambda rng: {labels: clicks(rng, size), **feeds(rng)})


def keras_table(rows):
    """One Keras `Embedding`, with uniform ids."""
    ids = v1.placeholder(tf.int64, [None], "ids")
    embedded = keras.layers.Embedding(rows, 16)(ids)
    return _training(embedded, 512, lambda rng: {ids: rng.integers(0, rows, 512)})


def bags(ps, distinct, parts=1):
    """The mean of 100 rows of width 256 for each example, drawn from `distinct` ids."""
    ids = v1.placeholder(tf.int64, [None, 100], "ids")
    partitioner = v1.fixed_size_partitioner(min(parts, ps))
    table = v1.get_variable("table", [100_000, 256], partitioner=partitioner)
    pooled = tf.reduce_mean(v1.nn.embedding_lookup(table, ids), axis=1)
    return _training(pooled, 64, lambda rng: {ids: rng.integers(0, distinct, (64, 100))})


def lopsided(skewed):
    """One huge table and ten small ones, all whole, with one id an example in each."""
    counts = [1_000_000, *[1000] * 10]
    ids = [v1.placeholder(tf.int64, [None], f"ids_{index}") for index in range(len(counts))]
    embedded = [
        tf.nn.embedding_lookup(v1.get_variable(f"table_{index}", [rows, 16]), ids[index])
        for index, rows in enumerate(counts)
    ]

    def feeds(rng):
        return {
            column: zipf(rng, rows, 1024) if skewed else rng.integers(0, rows, 1024)
            for column, rows in zip(ids, counts, strict=True)
        }

    return _training(tf.concat(embedded, axis=1), 1024, feeds)
