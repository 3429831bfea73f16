"""Lookups behind a seeded sampler."""

import pytest
import tensorflow as tf

from tests.harness import model, v1
from tests.passes.test_embeddings import count, table


@pytest.mark.parametrize("query_is", ["inside the step", "declared", "used outside"])
def test_sampled_ids_share_a_round_unless_that_could_be_noticed(compare, query_is):
    with model(2) as graph:
        users, clicked = v1.placeholder(tf.int64, [None]), v1.placeholder(tf.int64, [None, 1])
        query = tf.tanh(v1.nn.embedding_lookup(table("users", parts=2), users), name="query")
        items, biases = table("items", 50, parts=2), v1.get_variable("biases", [50])
        loss = tf.reduce_mean(v1.nn.sampled_softmax_loss(items, biases, clicked, query, 5, 50))
        step = [loss, v1.train.AdagradOptimizer(0.1).minimize(loss)]
        step += [query] * (query_is == "declared")
        if query_is == "used outside":
            tf.nn.l2_normalize(query)
    feed = {users: [1, 2], clicked: [[3], [4]]}
    with compare(graph, step) as both:
        both.run(feed)
        if query_is == "inside the step":
            assert count(both, "Unique") == 1
            assert "query" not in both.nodes
        else:
            both.run(feed, [query])  # a draw here would change the next loss
        both.run(feed)
