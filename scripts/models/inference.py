"""Scores candidates and trains nothing. `scale` multiplies the features."""

import tensorflow as tf
from common import bags, mlp, seeded, table, v1, zipf

CANDIDATES, ROWS, WIDTH = 100, 10_000, 16


def build(ps, scale=1):
    ids = v1.placeholder(tf.int64, [None, 16 * scale], "ids")
    lists = [v1.sparse_placeholder(tf.int64, [None, None], f"list_{i}") for i in range(4 * scale)]
    embedded = [
        v1.nn.embedding_lookup(table(f"single_{i}", ROWS, WIDTH, ps), column)
        for i, column in enumerate(tf.unstack(ids, axis=1))
    ] + [
        v1.nn.safe_embedding_lookup_sparse(table(f"pooled_{i}", ROWS, WIDTH, ps), bag)
        for i, bag in enumerate(lists)
    ]
    scores = tf.sigmoid(mlp(tf.concat(embedded, axis=1), [256, 128]), "scores")

    def batch(rng):
        feed = {bag: bags(rng, ROWS, CANDIDATES, 20) for bag in lists}
        return {ids: zipf(rng, ROWS, (CANDIDATES, ids.shape[1])), **feed}

    return scores, seeded(batch)
