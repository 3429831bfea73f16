"""Small reductions share an all-reduce, and buckets of dense gradients stay."""

import keras
import pytest
import tensorflow as tf
import tf_keras

from tests.replicas import (
    Both,
    all_reduce,
    assert_identical,
    replica_id,
    settings,
    states,
    write_each,
)


def towers(strategy, name):
    flavour = {"keras": keras, "tf_keras": tf_keras}[name]
    layers = flavour.layers
    with strategy.scope():
        ids = flavour.Input([2], dtype="int32")
        rows = [layers.Flatten()(layers.Embedding(9, width)(ids)) for width in (2, 3)]
        rows = [layers.BatchNormalization(synchronized=True)(each) for each in rows]
        model = flavour.Model(ids, layers.Dense(1, "sigmoid")(layers.Concatenate()(rows)))
        optimizer = flavour.optimizers.Adagrad(0.1, clipnorm=0.3)
        optimizer.build(weights := model.trainable_variables)
        metrics = [flavour.metrics.AUC(5), flavour.metrics.BinaryAccuracy()]

    def replica(seed):
        ids = tf.random.stateless_uniform(
            [6 - replica_id(), 2], [seed, replica_id()], 0, 9, "int32"
        )
        labels = tf.cast(ids[:, :1] % 2, tf.float32)
        with tf.GradientTape() as tape:
            scores = model(ids, training=True)
            loss = tf.reduce_sum(tf.square(scores - labels))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        for metric in metrics:
            metric.update_state(labels, scores)
        return loss

    @tf.function
    def step(seed):
        loss = strategy.reduce("MEAN", strategy.run(replica, (seed,)), None)
        return loss, [metric.result() for metric in metrics]

    both = Both(strategy, step)
    for seed in range(3):
        both.compare(tf.constant(seed), tolerance=1e-4)
    return both.collectives, states(strategy, weights)[0]


@pytest.mark.parametrize("flavour", ["keras", "tf_keras"])
def test_keras_layers_with_synchronised_batch_norm_clipping_and_metrics(two_workers, flavour):
    counts, weights = zip(*two_workers.call(towers, flavour), strict=True)
    assert counts == (4, 4)  # batch norm forward and backward, and the exchange
    assert_identical(weights)


def in_buckets(strategy):
    with strategy.scope():
        kernels = [tf.Variable(tf.eye(8) * 0.9) for _ in range(3)]

    def replica():
        with tf.GradientTape() as tape:
            top = tf.random.stateless_normal([4, 8], [0, replica_id()])
            for kernel in kernels:
                top = tf.tanh(top @ kernel)
            loss = tf.reduce_sum(top)
        options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=4)
        gradients = all_reduce("MEAN", tape.gradient(loss, kernels), options)
        write_each(lambda variable, gradient: variable.assign_sub(gradient), kernels, gradients)
        return loss, tf.reduce_max(top)

    @tf.function
    def step():
        return [strategy.reduce("SUM", each, None) for each in strategy.run(replica)]

    counts = []
    for overrides in ([], settings("max_bucket_bytes=255")):
        (both := Both(strategy, step, overrides)).compare()
        counts.append(both.collectives)
    return counts


def test_buckets_stay_apart_and_only_a_small_one_takes_in_the_losses(two_workers):
    assert two_workers.call(in_buckets) == [[3, 4]] * 2
