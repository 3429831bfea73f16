"""A click model of Keras layers with one `Embedding` a field, under any Keras optimizer.

    python run.py workload=python workload.factory=scripts/models/keras_embeddings.py:build \
        +workload.args.optimizer=Adam +workload.args.flavour=tf_keras
"""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from graphopt.workloads.builtin.clicks import click_loss
from graphopt.workloads.synthetic import zipf_ids

TABLES, ROWS, WIDTH, DENSE_FEATURES, HIDDEN = 26, 40_000, 16, 13, (256, 128, 64)
BATCHES = 16
FLAVOURS = {
    "keras": (keras, keras.optimizers),
    "tf_keras": (tf_keras, tf_keras.optimizers),
    "legacy": (tf_keras, tf_keras.optimizers.legacy),
}


def build(
    strategy,
    optimizer="Adagrad",
    flavour="keras",
    scale=1,
    tables=TABLES,
    batch=256,
    l2=0.0,
    options=None,
):
    """`scale` multiplies each table's rows, and `options` go to the optimizer."""
    library, optimizers = FLAVOURS[flavour]
    rows = int(ROWS * scale)
    model = click_model(library, tables, rows, l2)
    updater = getattr(optimizers, optimizer)(**(options or {}))
    weights = model.trainable_variables
    if flavour == "legacy":
        updater._create_all_weights(weights)
    else:
        updater.build(weights)

    def train(features, labels):
        with tf.GradientTape() as tape:
            loss = click_loss(labels, model(features, training=True)) + sum(model.losses)
        updater.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    def step(iterator):
        return strategy.reduce("SUM", strategy.run(train, next(iterator)), axis=None)

    return tf.function(step), lambda: dataset(tables, rows, batch)


def click_model(library, tables, rows, l2=0.0):
    layers = library.layers
    ids = [library.Input((), dtype="int64") for _ in range(tables)]
    dense = library.Input((DENSE_FEATURES,))
    penalty = library.regularizers.L2(l2) if l2 else None
    vectors = [layers.Embedding(rows, WIDTH, embeddings_regularizer=penalty)(each) for each in ids]
    top = layers.Concatenate()([*vectors, dense])
    for units in HIDDEN:
        top = layers.Dense(units, "relu")(top)
    return library.Model((*ids, dense), layers.Dense(1)(top))


def dataset(tables, rows, batch):
    rng, shape = np.random.default_rng(0), (BATCHES, batch)
    ids = [zipf_ids(rng, rows, shape) for _ in range(tables)]
    dense = rng.normal(size=(*shape, DENSE_FEATURES)).astype(np.float32)
    labels = rng.integers(0, 2, (*shape, 1)).astype(np.float32)
    return tf.data.Dataset.from_tensor_slices(((*ids, dense), labels)).repeat()
