"""Two recurrent layers, each a while loop. `scale` multiplies the vocabulary and the batch."""

import keras
import tensorflow as tf
from common import click_loss, clicks, seeded, table, v1, zipf

LENGTH, WIDTH = 20, 32


def build(ps, scale=1):
    size, vocabulary = 32 * scale, 10_000 * scale
    words = v1.placeholder(tf.int32, [None, LENGTH], "words")
    labels = v1.placeholder(tf.float32, [None, 1], "labels")
    hidden = v1.nn.embedding_lookup(table("embeddings", vocabulary, WIDTH, ps), words)
    hidden = keras.layers.LSTM(64, return_sequences=True, use_cudnn=False)(hidden)
    hidden = keras.layers.GRU(64, use_cudnn=False)(hidden)
    loss = click_loss(labels, keras.layers.Dense(1)(hidden))
    train = v1.train.MomentumOptimizer(0.01, 0.9).minimize(loss)

    def batch(rng):
        return {words: zipf(rng, vocabulary, (size, LENGTH)), labels: clicks(rng, size)}

    return [train, loss], seeded(batch)
