"""Embeddings in mutable hash tables."""

import numpy as np
import tensorflow as tf

from tests import harness
from tests.harness import model, ps, v1


def test_keys_and_rows_are_packed_although_gradients_are_tied_to_both_hosts(compare, monkeypatch):
    config = harness.session_config()
    config.allow_soft_placement = True  # stock needs it for those ties
    monkeypatch.setattr(harness, "session_config", lambda grappler: config)
    with model(2) as graph:
        ids, rows, uses = v1.placeholder(tf.int64, [None, 6]), [], []
        for index in range(6):
            with ps(index % 2):
                table = tf.lookup.experimental.MutableHashTable(
                    tf.int64, tf.float32, [0.5] * 4, checkpoint=False
                )
            keys, positions = tf.unique(ids[:, index])
            rows.append(table.lookup(keys))
            uses.append((table, keys, tf.gather(rows[-1], positions)))
        loss = tf.reduce_sum(tf.sin(tf.concat([used for *_, used in uses], 1)))
        steps = zip(uses, rows, tf.gradients(loss, rows), strict=True)
        train = tf.group([t.insert(k, r - tf.convert_to_tensor(g)) for (t, k, _), r, g in steps])
    feed = {ids: np.arange(48).reshape(8, 6) % 5}
    with compare(graph, [loss, train]) as both:
        losses = [both.run(feed)[0] for _ in range(2)]
        stock, ours = map(len, both.transfers(feed))
    assert losses[0] != losses[1] and ours <= stock / 2
