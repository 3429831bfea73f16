"""This folder's graph models as `tf.function` steps, with the same meaning of `scale`.

Each is a factory for `workload=python` too. Those with tables use tf_keras, whose tables a
partitioner can split; the others use Keras 3.
"""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from graphopt.workloads.builtin.clicks import click_loss
from graphopt.workloads.synthetic import zipf_ids

BATCHES = 16


def deepfm(strategy, scale=1):
    """A weight and a vector for each id. `scale` multiplies the fields."""
    layers, fields, rows, size = tf_keras.layers, 15 * scale, 10_000, 256
    ids = tf_keras.Input([fields], dtype="int64")
    columns = tf.unstack(ids, axis=1)
    weights = [layers.Embedding(rows, 1)(column) for column in columns]
    vectors = [layers.Embedding(rows, 10)(column) for column in columns]
    stacked = tf.stack(vectors, axis=1)
    pairs = tf.square(tf.reduce_sum(stacked, 1)) - tf.reduce_sum(tf.square(stacked), 1)
    logits = tf.add_n(weights) + 0.5 * tf.reduce_sum(pairs, 1, keepdims=True)
    model = tf_keras.Model(ids, logits + mlp(layers, tf.concat(vectors, 1), [128, 64]))
    step = training(strategy, model, tf_keras.optimizers.Adagrad(0.01))
    return step, batches(lambda rng: (zipf_ids(rng, rows, (size, fields)), clicks(rng, size)))


def attention(strategy, scale=1):
    """A candidate attends over a user's history. `scale` multiplies the catalogue and the batch."""
    layers, size, longest = tf_keras.layers, 64 * scale, 30
    rows = np.array([50_000 * scale, 5000 * scale, 500])  # items, shops and categories
    inputs = [tf_keras.Input(shape, dtype="int64") for shape in ([1, 3], [longest, 3], [])]
    tables = [layers.Embedding(count, 16) for count in rows]
    target, history = (
        tf.concat([table(ids[..., index]) for index, table in enumerate(tables)], -1)
        for ids in inputs[:2]
    )
    mask = tf.sequence_mask(inputs[2], longest)[:, None, :]
    interest = layers.MultiHeadAttention(2, 16)(target, history, attention_mask=mask)
    both = tf.concat([target, interest, target * interest], -1)[:, 0]
    model = tf_keras.Model(inputs, mlp(layers, both, [200, 80]))

    def batch(rng):
        ids = (zipf_ids(rng, rows, (size, length, 3)) for length in (1, longest))
        return (*ids, rng.integers(1, longest + 1, size)), clicks(rng, size)

    return training(strategy, model, tf_keras.optimizers.Adagrad(0.01)), batches(batch)


def rnn(strategy, scale=1):
    """Two recurrent layers. `scale` multiplies the vocabulary and the batch."""
    layers, size, vocabulary = tf_keras.layers, 32 * scale, 10_000 * scale
    words = tf_keras.Input([20], dtype="int64")
    hidden = layers.LSTM(64, return_sequences=True)(layers.Embedding(vocabulary, 32)(words))
    model = tf_keras.Model(words, layers.Dense(1)(layers.GRU(64)(hidden)))
    step = training(strategy, model, tf_keras.optimizers.SGD(0.01, 0.9))
    return step, batches(lambda rng: (zipf_ids(rng, vocabulary, (size, 20)), clicks(rng, size)))


def mobilenet(strategy, scale=1):
    """Keras's MobileNet, with its batch normalisation. `scale` multiplies the batch."""
    size, image = 8 * scale, (32, 32, 3)
    model = keras.applications.MobileNet(
        image, alpha=0.25, weights=None, classes=10, classifier_activation=None
    )

    def loss(labels, logits):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    def batch(rng):
        return rng.random((size, *image), np.float32), rng.integers(0, 10, size)

    return training(strategy, model, keras.optimizers.SGD(0.001, 0.9), loss), batches(batch)


def large_mlp(strategy, scale=1):
    """Bound by compute: 1024-512-256 on a batch of 2048. `scale` multiplies the batch."""
    size, features = 2048 * scale, keras.Input([128])
    model = keras.Model(features, mlp(keras.layers, features, [1024, 512, 256]))
    step = training(strategy, model, keras.optimizers.Adagrad(0.01))
    return step, batches(lambda rng: (rng.random((size, 128), np.float32), clicks(rng, size)), 4)


def inference(strategy, scale=1):
    """Scores candidates and trains nothing. `scale` multiplies the features."""
    layers, size, rows = tf_keras.layers, 100, 10_000
    singles = [layers.Embedding(rows, 16) for _ in range(16 * scale)]
    pooled = [tf.Variable(tf.random.normal([rows, 16], stddev=0.05)) for _ in range(4 * scale)]
    for table in singles:
        table.build([None])
    joined = tf_keras.Input([16 * (len(singles) + len(pooled))])
    top = tf_keras.Model(joined, mlp(layers, joined, [256, 128]))

    def score(ids, bags):
        embedded = [table(ids[:, index]) for index, table in enumerate(singles)]
        embedded += [tf.nn.safe_embedding_lookup_sparse(t, bags[n]) for n, t in enumerate(pooled)]
        return tf.sigmoid(top(tf.concat(embedded, 1)))

    def bag(rng):
        """Up to 20 ids a candidate, padded with zeros."""
        used = np.arange(20) < rng.integers(0, 21, (size, 1))
        return used * (1 + zipf_ids(rng, rows - 1, (size, 20)))

    def batch(rng):
        return zipf_ids(rng, rows, (size, len(singles))), tuple(bag(rng) for _ in pooled)

    def sparse(ids, bags):
        return ids, tuple(map(tf.sparse.from_dense, bags))

    step = tf.function(lambda iterator: strategy.run(score, next(iterator)))
    return step, lambda: batches(batch)().take(BATCHES).map(sparse).cache().repeat()


def unimprovable(strategy):
    """One small product on the worker, so that whatever the wrapper costs shows in full."""
    step = tf.function(lambda iterator: tf.reduce_sum(next(iterator) * 2))
    return step, batches(lambda rng: rng.random((512, 13), np.float32))


def mlp(layers, inputs, hidden):
    for units in hidden:
        inputs = layers.Dense(units, "relu")(inputs)
    return layers.Dense(1)(inputs)


def training(strategy, model, optimizer, loss_of=click_loss):
    weights = model.trainable_variables
    optimizer.build(weights)

    def train(inputs, labels):
        with tf.GradientTape() as tape:
            loss = loss_of(labels, model(inputs, training=True))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    @tf.function
    def step(iterator):
        return strategy.reduce("SUM", strategy.run(train, next(iterator)), axis=None)

    return step


def clicks(rng, size):
    return rng.integers(0, 2, (size, 1)).astype(np.float32)


def batches(make_batch, count=BATCHES):
    """A function that makes a dataset, which goes through `count` seeded batches for ever."""

    def dataset():
        made = [make_batch(np.random.default_rng(step)) for step in range(count)]
        stacked = tf.nest.map_structure(lambda *arrays: np.stack(arrays), *made)
        return tf.data.Dataset.from_tensor_slices(stacked).repeat()

    return dataset
