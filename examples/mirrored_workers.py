"""Trains a model of many tables on two mirrored workers, with and without graphopt.

python examples/mirrored_workers.py
"""

import time

import numpy as np
import tensorflow as tf

import graphopt

FEATURES, ROWS, STEPS = 12, 10_000, 20


def dataset(context):
    ids = np.random.default_rng(context.input_pipeline_id).zipf(1.2, (4096, FEATURES)) % ROWS
    return tf.data.Dataset.from_tensor_slices((ids, ids[:, 0] % 2)).repeat().batch(256)


def train(strategy):
    with strategy.scope():
        tables = [tf.Variable(tf.random.normal([ROWS, 16], 0, 0.01)) for _ in range(FEATURES)]
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.5)

    def learn(ids, clicks):
        with tf.GradientTape() as tape:
            rows = [tf.gather(table, ids[:, column]) for column, table in enumerate(tables)]
            logits = tf.reduce_mean(tf.add_n(rows), axis=1)
            losses = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(clicks, tf.float32), logits)
            loss = tf.nn.compute_average_loss(losses)
        optimizer.apply_gradients(zip(tape.gradient(loss, tables), tables, strict=True))
        return loss

    @tf.function
    def step(iterator):
        return strategy.reduce("SUM", strategy.run(learn, next(iterator)), axis=None)

    fast_step = graphopt.optimize(step)  # the one line, on every worker

    iterator = iter(strategy.distribute_datasets_from_function(dataset))
    for name, function in {"stock": step, "optimized": fast_step}.items():
        function(iterator)  # traces it
        start = time.perf_counter()
        losses = [function(iterator) for _ in range(STEPS)]
        step_ms = (time.perf_counter() - start) / STEPS * 1000
        print(f"{name}: {step_ms:.1f} ms a step, loss {losses[-1]:.3f}")
    print(fast_step.report)


if __name__ == "__main__":
    # On real hosts, each calls train(tf.distribute.MultiWorkerMirroredStrategy()).
    with graphopt.MirroredWorkers(2) as workers:
        workers.call(train)
