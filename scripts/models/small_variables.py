"""A deep, narrow residual network: about 400 small variables, times `scale`."""

import keras
import tensorflow as tf
from common import click_loss, clicks, seeded, v1

WIDTH, BATCH = 16, 64


def build(scale=1):
    features = v1.placeholder(tf.float32, [None, WIDTH], "features")
    labels = v1.placeholder(tf.float32, [None, 1], "labels")
    hidden, depth = features, 199 * scale
    for _ in range(depth):
        hidden += keras.layers.Dense(WIDTH, "tanh")(hidden) * (1 / depth)
    loss = click_loss(labels, keras.layers.Dense(1)(hidden))
    train = v1.train.AdagradOptimizer(0.01).minimize(loss)

    def batch(rng):
        return {features: rng.random((BATCH, WIDTH)), labels: clicks(rng, BATCH)}

    return [train, loss], seeded(batch)
