"""Small factories for `workload=python`, each with one feature that the runner must handle."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
ROWS = 50


def lookup(rate=0.1, dropout=False, optimizer="Adagrad", resource=True):
    """Row 49 of the table is looked up once a step, and the first rows many times."""
    ids = v1.placeholder(tf.int64, [64], name="ids")
    table = v1.get_variable("table", [ROWS, 4], use_resource=resource)
    weights = v1.get_variable("weights", [4, 1], use_resource=resource)
    rows = tf.nn.embedding_lookup(table, ids)
    if dropout:
        v1.set_random_seed(None)
        rows *= tf.random.uniform([64, 4])
    loss = tf.reduce_mean((rows @ weights - 1) ** 2, name="loss")
    train = getattr(v1.train, f"{optimizer}Optimizer")(rate).minimize(loss, name="train")

    def batch(step):
        return {ids: np.append(np.random.default_rng(step).integers(0, 8, 63), ROWS - 1)}

    return train, loss, batch


def empty_metric(optimizer):
    precision = v1.get_variable("precision", [], trainable=False)
    return lookup(optimizer=optimizer), precision.assign(tf.zeros([]) / 0, read_value=False)


def idle():
    return tf.group(v1.get_variable("value", []).read_value())


def counter():
    """State of each kind, under names that a live job might use too."""
    count = v1.get_variable("count", initializer=0, use_resource=False)
    total = v1.get_variable("total", initializer=0.0)
    with tf.device("/job:ps/task:0"):
        table = tf.raw_ops.MutableHashTableV2(
            key_dtype=tf.int64, value_dtype=tf.int64, shared_name="table", name="table"
        )
        queue = tf.queue.FIFOQueue(-1, tf.int32, shared_name="queue", name="queue")
        queue.size(name="size")
        tf.raw_ops.LookupTableSizeV2(table_handle=table, name="entries")
        key = tf.cast(v1.assign_add(count, 1), tf.int64)[None]
        insert = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=key, values=key)
    v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, queue.enqueue(0))
    return tf.group(insert, total.assign_add(tf.constant(1.0, name="one")), name="train")


def ballast():
    """A variable large enough to show in a task's memory."""
    with tf.device("/job:ps/task:0"):
        big = v1.get_variable("big", [1 << 24], initializer=v1.ones_initializer())
    return tf.gather(big, 0)


def counts_on_the_worker():
    with tf.device("/job:worker/task:0"):
        own = v1.get_variable("own", initializer=0)
    return tf.group(own.assign_add(1), v1.get_variable("shared", initializer=0).assign_add(1))


def caches(path):
    rows = v1.data.make_one_shot_iterator(tf.data.Dataset.range(9).cache(path).repeat())
    return rows.get_next()


def calls_a_function():
    @tf.function(autograph=False)
    def double(x):
        with tf.device("/job:worker/task:0"):
            return 2 * x

    total = v1.get_variable("total", initializer=1.0)
    return total.assign_add(tf.sin(double(total.read_value()))).op


def draws_in_a_loop():
    """Nothing orders the draws of different iterations."""

    def body(turn, total):
        size = tf.size(tf.sort(tf.zeros(1 + 20000 * (turn % 2))))  # every other draw is late
        return turn + 1, total * 0.9 + tf.random.uniform([size])[0]

    total = tf.while_loop(lambda turn, _: turn < 40, body, [0, 0.0])[1]
    return v1.get_variable("total", []).assign(total).op


def clock():
    return v1.get_variable("now", [], tf.float64).assign(tf.timestamp() * 1e6 % 1e6).op


def diverges():
    value = v1.get_variable("value", initializer=-1.0)
    return value.assign(tf.sqrt(value)).op


def bad_id():
    return tf.gather(v1.get_variable("table", [3, 2]), v1.placeholder_with_default(7, []))


def saves(path):
    v1.get_variable("value", [])

    @tf.function(autograph=False)
    def save():
        tf.io.write_file(path, "lost")
        return 0

    with tf.control_dependencies([save()]):
        return tf.no_op("train")


def spins():
    return tf.while_loop(lambda x: x < 2, tf.sin, [tf.random.uniform([])])


def two_gpus():
    weights, parts = v1.get_variable("weights", [4, 4]), []
    for gpu in range(2):
        with tf.device(f"/device:GPU:{gpu}"):
            parts.append(tf.reduce_sum(tf.tanh(weights * (gpu + 2.0), name=f"tower_{gpu}")))
    return v1.train.GradientDescentOptimizer(0.1).minimize(tf.add_n(parts))


def on_an_edge():
    """The smallest change to `left` flips a unit, as it can a ReLU."""
    left, right, fired = (v1.get_variable(name, initializer=[1.0]) for name in ("l", "r", "fired"))
    gap = tf.subtract(left.read_value(), right.read_value(), name="gap")
    return fired.assign_add(1 + tf.cast(gap > 0, tf.float32)).op


def waits_on_many():
    with tf.device("/job:ps/task:0"):
        updates = [v1.get_variable(f"v{k}", []).assign_add(1.0, read_value=False) for k in range(8)]
    with tf.control_dependencies(updates):
        return tf.no_op("train")


def third_ps():
    with tf.device("/job:ps/task:2"):
        return v1.get_variable("value", []).read_value()
