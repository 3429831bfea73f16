"""Embeddings in mutable hash tables, for ids with no vocabulary. `scale` multiplies the tables."""

import tensorflow as tf
from common import click_loss, clicks, mlp, seeded, v1

BATCH, WIDTH, RATE = 256, 8, 0.05


def build(ps, scale=1):
    count = 14 * scale
    ids = v1.placeholder(tf.int64, [None, count], "ids")
    labels = v1.placeholder(tf.float32, [None, 1], "labels")
    looked_up, embedded = [], []
    for index in range(count):
        with tf.device(f"/job:ps/task:{index % ps}"):
            table = tf.lookup.experimental.MutableHashTable(
                tf.int64, tf.float32, [0.01] * WIDTH, checkpoint=False
            )
        keys, positions = tf.unique(ids[:, index])
        rows = table.lookup(keys)
        looked_up.append((table, keys, rows))
        embedded.append(tf.gather(rows, positions))
    loss = click_loss(labels, mlp(tf.concat(embedded, axis=1), [64]))
    gradients = tf.gradients(loss, [rows for _, _, rows in looked_up])
    writes = [
        table.insert(keys, rows - RATE * tf.convert_to_tensor(gradient))
        for (table, keys, rows), gradient in zip(looked_up, gradients, strict=True)
    ]
    train = tf.group(v1.train.GradientDescentOptimizer(RATE).minimize(loss), writes)

    def batch(rng):
        return {ids: rng.zipf(1.2, (BATCH, count)), labels: clicks(rng, BATCH)}

    return [train, loss], seeded(batch)
