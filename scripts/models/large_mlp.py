"""A compute-bound MLP, 1024-512-256 on a batch of 2048. `scale` multiplies the batch."""

import numpy as np
import tensorflow as tf
from common import click_loss, clicks, mlp, seeded, v1

FEATURES = 128


def build(scale=1):
    size = 2048 * scale
    features = v1.placeholder(tf.float32, [None, FEATURES], "features")
    labels = v1.placeholder(tf.float32, [None, 1], "labels")
    loss = click_loss(labels, mlp(features, [1024, 512, 256]))
    train = v1.train.AdagradOptimizer(0.01).minimize(loss)

    def batch(rng):
        return {features: rng.random((size, FEATURES), np.float32), labels: clicks(rng, size)}

    return [train, loss], seeded(batch)
