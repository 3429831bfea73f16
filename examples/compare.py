"""Asks, inside a training job, whether graphopt would make its step faster.

python examples/compare.py
"""

import keras
import numpy as np
import tensorflow as tf

import graphopt

FEATURES, ROWS = 6, 40_000

inputs = keras.Input([FEATURES], dtype="int64")
rows = [keras.layers.Embedding(ROWS, 16)(inputs[:, column]) for column in range(FEATURES)]
model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(keras.layers.concatenate(rows)))
optimizer = keras.optimizers.Adagrad(0.1)


@tf.function
def step(ids, clicks):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.binary_crossentropy(clicks, model(ids)))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


ids = tf.constant(np.random.default_rng(0).zipf(1.2, (256, FEATURES)) % ROWS)
result = graphopt.compare(step, (ids, ids[:, :1] % 2), seconds=1)  # the one line
print(f"Steps that the optimizer has counted: {int(optimizer.iterations)}")
# result.log_to_mlflow() would record it.
