"""Trains a Keras 3 click model with `fit` on two mirrored devices, with and without graphopt.

python examples/keras_fit.py
"""

import logging
import time

import keras
import numpy as np
import tensorflow as tf

import graphopt

FEATURES, ROWS, STEPS = 6, 40_000, 20


def compiled_model():
    keras.utils.set_random_seed(0)
    ids = keras.Input([FEATURES], dtype="int64")
    rows = [keras.layers.Embedding(ROWS, 16)(ids[:, column]) for column in range(FEATURES)]
    hidden = keras.layers.Dense(32, "relu")(keras.layers.concatenate(rows))
    model = keras.Model(ids, keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile(keras.optimizers.Adagrad(0.1), "binary_crossentropy", jit_compile=False)
    return model


if __name__ == "__main__":
    logging.getLogger("graphopt").setLevel(logging.INFO)  # one line for each rewritten trace
    logging.basicConfig()
    (cpu,) = tf.config.list_physical_devices("CPU")  # two halves of it stand in for GPUs
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    ids = np.random.default_rng(0).zipf(1.2, (256 * STEPS, FEATURES)) % ROWS
    data = tf.data.Dataset.from_tensor_slices((ids, ids[:, :1] % 2)).batch(256)
    for name in ("stock", "optimized"):
        with strategy.scope():
            model = compiled_model()
        if name == "optimized":
            graphopt.optimize_fit(model)  # the one line
        model.fit(data, verbose=0)  # traces the step
        start = time.perf_counter()
        loss = model.fit(data, verbose=0).history["loss"][0]
        print(
            f"{name}: {(time.perf_counter() - start) / STEPS * 1000:.1f} ms a step, loss {loss:.3f}"
        )
