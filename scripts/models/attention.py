"""A candidate attends over a user's history. `scale` multiplies the catalogue and the batch."""

import keras
import numpy as np
import tensorflow as tf
from common import click_loss, clicks, mlp, seeded, table, v1, zipf

HISTORY, WIDTH = 30, 16


def build(ps, scale=1):
    size, rows = 64 * scale, {"item": 50_000 * scale, "shop": 5000 * scale, "category": 500}
    labels = v1.placeholder(tf.float32, [None, 1], "labels")
    lengths = v1.placeholder(tf.int32, [None], "lengths")
    targets = {name: v1.placeholder(tf.int64, [None, 1], name) for name in rows}
    histories = {name: v1.placeholder(tf.int64, [None, HISTORY], f"{name}s") for name in rows}
    tables = {name: table(f"{name}_table", count, WIDTH, ps) for name, count in rows.items()}

    def embed(ids):
        return tf.concat([v1.nn.embedding_lookup(tables[name], ids[name]) for name in rows], -1)

    target, history = embed(targets), embed(histories)
    mask = tf.sequence_mask(lengths, HISTORY)[:, None, :]
    interest = keras.layers.MultiHeadAttention(2, WIDTH)(target, history, attention_mask=mask)
    both = tf.concat([target, interest, target * interest], -1)[:, 0]
    loss = click_loss(labels, mlp(both, [200, 80]))
    train = v1.train.AdagradOptimizer(0.01).minimize(loss)

    def batch(rng):
        feed = {labels: clicks(rng, size), lengths: rng.integers(1, HISTORY + 1, size, np.int32)}
        for name, count in rows.items():
            feed[targets[name]] = zipf(rng, count, (size, 1))
            feed[histories[name]] = zipf(rng, count, (size, HISTORY))
        return feed

    return [train, loss], seeded(batch)
