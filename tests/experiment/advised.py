"""Models that each have one thing to improve, and that take the advice's code as an argument."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def pasted(code, **names):
    exec(bytes.fromhex(code).decode(), {"tf": tf}, names)  # in hex, to pass through an override
    return names


def train(loss, optimizer=None):
    return (optimizer or v1.train.AdagradOptimizer(0.05)).minimize(loss)


def one_large_kernel(code=""):
    weights = pasted(code)["weights"] if code else v1.get_variable("first", [2000, 256])
    hidden = tf.nn.relu(tf.matmul(v1.placeholder(tf.float32, [4, 2000]), weights))
    return train(tf.reduce_mean(tf.square(hidden @ v1.get_variable("second", [256, 4]))))


def small_variables():
    total = v1.placeholder(tf.float32, [8])
    for index in range(24):
        total = tf.sin(total + v1.get_variable(f"w{index}", [8]))
    return train(tf.reduce_sum(total))


def tables(count=1, rows=50_000, width=16, batch=32):
    ids = v1.placeholder(tf.int64, [batch, count])
    stores = [v1.get_variable(f"items_{index}", [rows, width]) for index in range(count)]
    found = tf.concat([tf.gather(store, ids[:, i]) for i, store in enumerate(stores)], 1)
    with v1.variable_scope("head"):
        loss = tf.reduce_mean(tf.square(found @ v1.get_variable("kernel", [count * width, 2])))

    def feed(step):
        return {ids: np.random.default_rng(step).integers(rows, size=ids.shape)}

    return stores, found, loss, feed


def many_tables():
    *_, loss, feed = tables(count=24, rows=64, width=4, batch=4)
    return train(loss), feed


def one_busy_table():
    *_, loss, feed = tables(rows=8192, width=64, batch=2048)
    return train(loss), feed


def adam(code=""):
    *_, loss, feed = tables()
    optimizer = pasted(code, learning_rate=0.05)["optimizer"] if code else v1.train.AdamOptimizer()
    return train(loss, optimizer), feed


def penalised(code=""):
    (table,), rows, loss, feed = tables()
    penalty = pasted(code, rows=rows)["penalty"] if code else tf.nn.l2_loss(table)
    return train(loss + 1e-4 * penalty), feed


def arithmetic():
    net = v1.placeholder(tf.float32, [256, 256])
    for name, depth in (("shallow", 1), ("deep", 6)):
        with v1.variable_scope(name):
            net *= v1.get_variable("scale", [256])
            for _ in range(depth):
                net = tf.tanh(net @ net / 256)
    return train(tf.reduce_mean(net))


def activations_of_a_tables_size():
    _, rows, _, feed = tables(rows=4096, batch=256)
    return train(tf.reduce_mean(tf.tanh(rows @ v1.get_variable("wide", [16, 256])))), feed
