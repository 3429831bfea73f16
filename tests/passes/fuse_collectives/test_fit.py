"""`fit` under both mirrored strategies, against stock `fit` of the same batches on one device."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphopt
from graphopt.cluster.mirrored import MirroredWorkers
from tests.harness import assert_same
from tests.replicas import assert_identical, rewrites

IDS = np.random.default_rng(0).integers(0, 50, (28, 2))  # the last batch is smaller
LABELS = np.float32(IDS[:, :1] % 2)


def trained(strategy, name, steps_per_execution, prepare):
    flavour = {"keras": keras, "tf_keras": tf_keras}[name]
    layers = flavour.layers
    with strategy.scope():
        ids = flavour.Input([2], dtype="int64")
        rows = [layers.Flatten()(layers.Embedding(50, width)(ids)) for width in (2, 3)]
        model = flavour.Model(ids, layers.Dense(1)(layers.Concatenate()(rows)))
        optimizer = flavour.optimizers.Adagrad(0.1)
        model.compile(optimizer, "mse", metrics=["mae"], steps_per_execution=steps_per_execution)
    rng = np.random.default_rng(1)
    model.set_weights([rng.normal(size=weight.shape) for weight in model.weights])
    model, data = prepare(model), tf.data.Dataset.from_tensor_slices((IDS, LABELS)).batch(8)
    history = model.fit(data, epochs=2, shuffle=False, verbose=0).history
    scores = history["mae"], model.evaluate(data, verbose=0), model.predict(data, verbose=0)
    reports = getattr(model.train_function, "reports", [])
    kinds = {each.kind for report in reports for each in rewrites(report)}
    return scores, model.get_weights(), kinds


@pytest.mark.parametrize(
    ("count", "devices", "flavour", "steps"),
    [(1, 2, "keras", 2), (2, 0, "keras", 1), (2, 0, "tf_keras", 2)],
)
def test_fit_evaluate_and_predict(count, devices, flavour, steps, two_workers):
    *expected, _ = trained(tf.distribute.get_strategy(), flavour, 1, lambda model: model)
    started = MirroredWorkers(count, devices) if devices else contextlib.nullcontext(two_workers)
    with started as workers:
        found = workers.call(trained, flavour, steps, graphopt.optimize_fit)
    for *results, kinds in found:
        assert_same(expected, results)
        assert "shared exchange" in kinds
    assert_identical([weights for _, weights, _ in found])
