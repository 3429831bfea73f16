"""Trains a small click model on parameter servers, with and without graphopt.

python examples/parameter_server.py
"""

import time

import keras
import numpy as np
import tensorflow as tf

import graphopt

FEATURES, ROWS, STEPS = 12, 10_000, 50


def dataset():
    ids = np.random.default_rng(0).zipf(1.2, (4096, FEATURES)) % ROWS
    return tf.data.Dataset.from_tensor_slices((ids, ids[:, :1] % 2)).repeat().batch(256)


def train(strategy):
    with strategy.scope():
        ids = keras.Input([FEATURES], dtype="int64")
        rows = [keras.layers.Embedding(ROWS, 16)(ids[:, column]) for column in range(FEATURES)]
        hidden = keras.layers.Dense(32, "relu")(keras.layers.concatenate(rows))
        model = keras.Model(ids, keras.layers.Dense(1, "sigmoid")(hidden))
        optimizer = keras.optimizers.SGD(0.5)
        optimizer.build(model.trainable_variables)

    def learn(ids, clicks):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(keras.losses.binary_crossentropy(clicks, model(ids)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    @tf.function
    def step(iterator):
        return strategy.reduce("SUM", strategy.run(learn, next(iterator)), axis=None)

    fast_step = graphopt.optimize(step)  # the one line

    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    iterator = iter(coordinator.create_per_worker_dataset(dataset))
    for name, function in {"stock": step, "optimized": fast_step}.items():
        coordinator.schedule(function, [iterator]).fetch()  # traces it
        start = time.perf_counter()
        losses = [coordinator.schedule(function, [iterator]) for _ in range(STEPS)]
        coordinator.join()
        step_ms = (time.perf_counter() - start) / STEPS * 1000
        print(f"{name}: {step_ms:.1f} ms a step, loss {losses[-1].fetch():.3f}")
    print(fast_step.report)


if __name__ == "__main__":
    # On a real cluster, make the strategy from your own cluster resolver.
    with graphopt.LocalCluster({"ps": 2, "worker": 1}) as cluster:
        train(graphopt.local_strategy(cluster))
