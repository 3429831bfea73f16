"""Trains a TensorFlow 1 click model in a MonitoredTrainingSession, with and without graphopt.

python examples/monitored_session.py
"""

import time

import numpy as np
import tensorflow as tf

import graphopt

v1 = tf.compat.v1
FEATURES, ROWS, STEPS = 12, 10_000, 50


def train(name, cluster, hooks):
    with tf.Graph().as_default(), v1.device(v1.train.replica_device_setter(cluster=cluster.spec)):
        v1.set_random_seed(0)
        ids = v1.placeholder(tf.int64, [None, FEATURES])
        tables = [v1.get_variable(f"table_{column}", [ROWS, 16]) for column in range(FEATURES)]
        rows = [tf.nn.embedding_lookup(table, ids[:, i]) for i, table in enumerate(tables)]
        logits = tf.concat(rows, 1) @ v1.get_variable("weights", [FEATURES * 16, 1])
        loss = v1.losses.sigmoid_cross_entropy(ids[:, :1] % 2, logits)
        step = v1.train.AdagradOptimizer(0.1).minimize(loss, v1.train.get_or_create_global_step())

        batches = np.random.default_rng(0).zipf(1.2, (STEPS + 1, 256, FEATURES)) % ROWS
        with v1.train.MonitoredTrainingSession(cluster.target, hooks=hooks) as session:
            session.run([step, loss], {ids: batches[0]})
            start = time.perf_counter()
            losses = [session.run([step, loss], {ids: batch})[1] for batch in batches[1:]]
            step_ms = (time.perf_counter() - start) / STEPS * 1000
    print(f"{name}: {step_ms:.1f} ms a step, loss {losses[-1]:.3f}")


if __name__ == "__main__":
    with graphopt.LocalCluster({"ps": 2, "worker": 1}) as cluster:
        train("stock", cluster, [])
        hook = graphopt.session_hook()  # the one line
        train("optimized", cluster, [hook])
    print(hook.report)
