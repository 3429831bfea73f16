"""The example plugin stands in for the passes, so that any small model shows a rewrite."""

import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphopt
from tests.harness import assert_same

PLUGIN = [f"plugins=[{Path(__file__).parents[2]}/examples/plugin.py]", "pipeline=[reciprocals]"]
IDS = np.random.default_rng(0).integers(0, 50, (44, 2))  # the last batch is smaller
LABELS = np.float32(IDS[:, :1] % 2)


def compiled(flavour, **options):
    flavour.utils.set_random_seed(0)
    ids = flavour.Input([2], dtype="int64")
    rows = flavour.layers.Flatten()(flavour.layers.Embedding(50, 4)(ids))
    model = flavour.Model(ids, flavour.layers.Dense(1)(rows / 4.0))
    model.compile(flavour.optimizers.Adagrad(0.1), "mse", **options)
    return model


def everything(model, flavour):
    batches = []
    note = flavour.callbacks.LambdaCallback(on_batch_end=lambda n, logs: batches.append(n))
    quiet = {"batch_size": 8, "verbose": 0}
    history = model.fit(IDS, LABELS, shuffle=False, callbacks=[note], **quiet).history
    scores = model.evaluate(IDS, LABELS, **quiet), model.predict(IDS, **quiet)
    return batches, history["loss"], scores, model.get_weights()


@pytest.mark.parametrize(("flavour", "steps"), [(keras, 1), (keras, 4), (tf_keras, 4)])
def test_fit_evaluate_and_predict_are_rewritten_and_give_the_same(flavour, steps):
    expected = everything(compiled(flavour, steps_per_execution=steps), flavour)
    model = graphopt.optimize_fit(compiled(flavour, steps_per_execution=steps), PLUGIN)
    assert_same(expected, everything(model, flavour))
    for function in (model.train_function, model.test_function, model.predict_function):
        assert function.reports
        assert all(report.changed for report in function.reports)


@pytest.mark.parametrize("flavour", [keras, tf_keras])
def test_compiling_again_other_settings_and_saving(flavour, tmp_path):
    model = graphopt.optimize_fit(compiled(flavour), ["pipeline=[]"])
    model.train_on_batch(IDS, LABELS)
    assert not model.train_function.reports[-1].changed
    graphopt.optimize_fit(model, PLUGIN)
    model.train_on_batch(IDS, LABELS)
    assert model.train_function.reports[-1].changed
    model.compile(flavour.optimizers.SGD(0.1), "mae")
    model.train_on_batch(IDS, LABELS)
    assert model.train_function.reports[-1].changed

    expected = model.predict_on_batch(IDS)
    model.save(tmp_path / "model.keras")
    model.export(str(tmp_path / "served"))
    served = tf.saved_model.load(tmp_path / "served")
    for loaded in (
        flavour.models.load_model(tmp_path / "model.keras"),
        pickle.loads(pickle.dumps(model)),
        served.serve,
    ):
        assert_same(expected, loaded(IDS))


def test_an_eager_model_runs_and_anything_else_is_refused():
    model = graphopt.optimize_fit(compiled(keras, run_eagerly=True))
    assert_same(compiled(keras).train_on_batch(IDS, LABELS), model.train_on_batch(IDS, LABELS))
    with pytest.raises(graphopt.GraphOptError, match="takes a Keras model"):
        graphopt.optimize_fit(tf.Module())
