"""Retrieval with sampled softmax on ref variables. `scale` multiplies the catalogue and batch."""

import tensorflow as tf
from common import seeded, table, v1, zipf

HISTORY, WIDTH, NEGATIVES = 20, 32, 100


def tower(inputs):
    for layer, units in enumerate([128, WIDTH]):
        kernel = v1.get_variable(f"kernel_{layer}", [inputs.shape[1], units])
        bias = v1.get_variable(f"bias_{layer}", [units], initializer=v1.zeros_initializer())
        inputs = tf.tanh(v1.nn.xw_plus_b(inputs, kernel, bias))
    return inputs


def build(ps, scale=1):
    size, items, users = 128 * scale, 20_000 * scale, 10_000 * scale
    user = v1.placeholder(tf.int64, [None], "user")
    history = v1.placeholder(tf.int64, [None, HISTORY], "history")
    clicked = v1.placeholder(tf.int64, [None, 1], "clicked")
    with v1.variable_scope("model", use_resource=False):
        who = v1.nn.embedding_lookup(table("users", users, WIDTH, ps), user)
        seen = v1.nn.embedding_lookup(table("seen", items, WIDTH, ps), history)
        query = tower(tf.concat([who, tf.reduce_mean(seen, axis=1)], axis=1))
        candidates = table("items", items, WIDTH, ps)
        biases = v1.get_variable("biases", [items], partitioner=v1.fixed_size_partitioner(ps))
    losses = v1.nn.sampled_softmax_loss(
        candidates, biases, clicked, query, NEGATIVES, items, partition_strategy="div"
    )
    loss = tf.reduce_mean(losses)
    train = v1.train.AdagradOptimizer(0.05).minimize(loss)

    def batch(rng):
        return {
            user: zipf(rng, users, size),
            history: zipf(rng, items, (size, HISTORY)),
            clicked: zipf(rng, items, (size, 1)),
        }

    return [train, loss], seeded(batch)
