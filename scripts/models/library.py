"""Ranking models as recommender libraries write them, with the defaults that people leave on.

The Keras models are trained through their own `train_step`. `scale` multiplies the rows of the
tables and the batch.
"""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from common import click_loss, clicks, seeded, v1, zipf

BATCH, BATCHES, DENSE = 256, 16, 5
VOCABULARIES = [10_000, 300, 5000, 20, 20_000, 1000, 4, 2000, 100, 8000]


def fm(scale=1, fields=20, optimizer="Adagrad"):
    """A session graph of a factorization machine, with an L2 penalty on its tables."""
    counts, size = vocabularies(fields, scale), BATCH * scale
    ids = v1.placeholder(tf.int64, [None, fields], "ids")
    labels = v1.placeholder(tf.float32, [None, 1], "labels")
    with v1.variable_scope("fm", regularizer=lambda table: 1e-5 * tf.nn.l2_loss(table)):
        weights, vectors = (
            [
                tf.nn.embedding_lookup(v1.get_variable(f"{kind}_{n}", [rows, width]), ids[:, n])
                for n, rows in enumerate(counts)
            ]
            for kind, width in (("weight", 1), ("vector", 16))
        )
    logits = v1.get_variable("bias", [1]) + tf.add_n(weights) + pairs(tf.stack(vectors, axis=1))
    loss = click_loss(labels, logits) + v1.losses.get_regularization_loss()
    trainer = getattr(v1.train, f"{optimizer}Optimizer")(0.01)
    train = trainer.minimize(loss, v1.train.get_or_create_global_step())

    def batch(rng):
        return {ids: zipf(rng, np.array(counts), (size, fields)), labels: clicks(rng, size)}

    return [train, loss], seeded(batch)


def deepfm(strategy, scale=1, fields=20, optimizer="adam"):
    """tf_keras: an input and two tables for each feature, L2 on the tables, Adam and AUC."""
    layers, counts, size = tf_keras.layers, vocabularies(fields, scale), BATCH * scale
    ids = {f"c{n}": tf_keras.Input([1], name=f"c{n}", dtype="int32") for n in range(fields)}
    numbers = {f"i{n}": tf_keras.Input([1], name=f"i{n}") for n in range(DENSE)}

    def embedded(width):
        penalty = tf_keras.regularizers.l2(1e-5)
        return [
            layers.Embedding(rows, width, embeddings_regularizer=penalty)(column)
            for rows, column in zip(counts, ids.values(), strict=True)
        ]

    dense, vectors = layers.Concatenate()(list(numbers.values())), embedded(8)
    linear = tf.reduce_sum(layers.Concatenate()(embedded(1)), axis=-1)
    linear += layers.Dense(1, use_bias=False, kernel_regularizer=tf_keras.regularizers.l2(1e-5))(
        dense
    )
    stacked = layers.Concatenate(axis=1)(vectors)
    deep = tower(layers, layers.Concatenate()([layers.Flatten()(stacked), dense]), [256, 128, 64])
    logits = layers.Add()([linear, layers.Lambda(pairs)(stacked), layers.Dense(1)(deep)])
    model = tf_keras.Model(ids | numbers, layers.Activation("sigmoid")(logits))
    model.compile(optimizer, "binary_crossentropy", metrics=[tf_keras.metrics.AUC()])

    def batch(rng):
        features = {
            name: zipf(rng, rows, (size, 1)).astype(np.int32)
            for name, rows in zip(ids, counts, strict=True)
        }
        features |= {name: rng.random((size, 1), np.float32) for name in numbers}
        return features, clicks(rng, size).astype(np.float32)

    return training(strategy, model), batches(batch)


def hashed(strategy, scale=1, fields=12):
    """tf_keras: strings that are hashed or looked up in a vocabulary, a cross layer and Adagrad."""
    layers, counts, size = tf_keras.layers, vocabularies(fields, scale), BATCH * scale
    words = {f"s{n}": tf_keras.Input([], name=f"s{n}", dtype="string") for n in range(fields)}

    def embedded(column, rows):
        if rows <= 100 * scale:
            lookup = layers.StringLookup(vocabulary=[f"id{n}" for n in range(rows - 1)])
        else:
            lookup = layers.Hashing(rows)
        return tf_keras.Sequential([lookup, layers.Embedding(rows, 32)])(column)

    joined = layers.Concatenate()(list(map(embedded, words.values(), counts, strict=True)))
    crossed = joined * layers.Dense(joined.shape[1])(layers.Dense(32, use_bias=False)(joined))
    top = layers.Dense(1)(tower(layers, crossed + joined, [192, 192]))
    model = tf_keras.Model(words, top)
    model.compile(
        tf_keras.optimizers.Adagrad(0.1), "mse", metrics=[tf_keras.metrics.RootMeanSquaredError()]
    )

    def batch(rng):
        features = {
            name: np.char.add("id", zipf(rng, 2 * rows, size).astype(str))
            for name, rows in zip(words, counts, strict=True)
        }
        return features, rng.integers(1, 6, (size, 1)).astype(np.float32)

    return training(strategy, model), batches(batch)


def dlrm(strategy, scale=1, fields=26, optimizer="adagrad", l2=0.0):
    """Keras 3: a table for each feature, a tower below their dot products and one above."""
    layers, counts, size = keras.layers, vocabularies(fields, scale), BATCH * scale
    ids = {f"c{n}": keras.Input([], name=f"c{n}", dtype="int32") for n in range(fields)}
    dense = keras.Input([13], name="numbers")
    bottom = tower(layers, dense, [64, 16])
    penalty = keras.regularizers.L2(l2) if l2 else None
    vectors = [
        layers.Embedding(rows, 16, embeddings_regularizer=penalty)(column)
        for rows, column in zip(counts, ids.values(), strict=True)
    ]
    stacked = keras.ops.stack([bottom, *vectors], axis=1)
    products = layers.Flatten()(layers.Dot(axes=2)([stacked, stacked]))
    top = tower(layers, layers.Concatenate()([bottom, products]), [128, 64])
    model = keras.Model(ids | {"numbers": dense}, layers.Dense(1, "sigmoid")(top))
    model.compile(optimizer, "binary_crossentropy", metrics=[keras.metrics.BinaryAccuracy()])
    model.optimizer.build(model.trainable_variables)

    def batch(rng):
        features = {
            name: zipf(rng, rows, size).astype(np.int32)
            for name, rows in zip(ids, counts, strict=True)
        }
        features["numbers"] = rng.random((size, 13), np.float32)
        return features, clicks(rng, size).astype(np.float32)

    return training(strategy, model), batches(batch)


def vocabularies(fields, scale):
    return [VOCABULARIES[n % len(VOCABULARIES)] * scale for n in range(fields)]


def pairs(vectors):
    """The sum of the dot products of each two of an example's vectors."""
    twice = tf.square(tf.reduce_sum(vectors, 1)) - tf.reduce_sum(tf.square(vectors), 1)
    return 0.5 * tf.reduce_sum(twice, 1, keepdims=True)


def tower(layers, inputs, hidden):
    for units in hidden:
        inputs = layers.Dense(units, "relu")(inputs)
    return inputs


def training(strategy, model):
    return tf.function(lambda iterator: strategy.run(model.train_step, [next(iterator)]))


def batches(make_batch):
    """A function that makes a dataset, which goes through seeded batches for ever."""

    def dataset():
        made = [make_batch(np.random.default_rng(step)) for step in range(BATCHES)]
        stacked = tf.nest.map_structure(lambda *arrays: np.stack(arrays), *made)
        return tf.data.Dataset.from_tensor_slices(stacked).repeat()

    return dataset
