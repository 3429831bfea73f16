"""DeepFM: a weight and a vector for each id, under Adagrad. `scale` multiplies the fields."""

import tensorflow as tf
from common import click_loss, clicks, mlp, seeded, table, v1, zipf

BATCH, ROWS, WIDTH = 256, 10_000, 10


def build(ps, scale=1):
    fields = 15 * scale
    ids = v1.placeholder(tf.int64, [None, fields], "ids")
    labels = v1.placeholder(tf.float32, [None, 1], "labels")
    weights, vectors = [], []
    for field in range(fields):
        column = ids[:, field]
        weights.append(v1.nn.embedding_lookup(table(f"weight_{field}", ROWS, 1, ps), column))
        vectors.append(v1.nn.embedding_lookup(table(f"vector_{field}", ROWS, WIDTH, ps), column))
    stacked = tf.stack(vectors, axis=1)
    pairs = tf.square(tf.reduce_sum(stacked, 1)) - tf.reduce_sum(tf.square(stacked), 1)
    logits = tf.add_n(weights) + 0.5 * tf.reduce_sum(pairs, 1, keepdims=True)
    loss = click_loss(labels, logits + mlp(tf.concat(vectors, axis=1), [128, 64]))
    train = v1.train.AdagradOptimizer(0.01).minimize(loss)

    def batch(rng):
        return {ids: zipf(rng, ROWS, (BATCH, fields)), labels: clicks(rng, BATCH)}

    return [train, loss], seeded(batch)
