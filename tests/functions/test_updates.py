"""Keras's optimizers under ParameterServerStrategy."""

import pytest
import tensorflow as tf

from tests.functions.support import on_coordinator
from tests.passes.fuse_updates.support import (
    Training,
    assert_trains_alike,
    batch,
    kinds,
    optimized,
    reasons,
)

OPTIMIZERS = {
    "adagrad": lambda optimizers: optimizers.Adagrad(0.05),
    "adam": lambda optimizers: optimizers.Adam(0.01),
    "momentum": lambda optimizers: optimizers.SGD(0.02, 0.9),
}


@pytest.mark.every(3)
@pytest.mark.parametrize(
    ("flavour", "name", "kind", "count"),
    [
        ("keras", "adagrad", "division by row", 2),
        ("keras", "adam", "fused Adam", 4),
        ("keras", "momentum", "fused momentum", 4),
        ("tf_keras", "adam", "fused Adam", 4),
    ],
)
@on_coordinator
def test_updates_are_fused_beside_their_variables(job, flavour, name, kind, count):
    job.shards = False
    with job.strategy.scope():
        training = Training(flavour, OPTIMIZERS[name])
    stock = tf.function(lambda *inputs: job.strategy.run(training.step, inputs), autograph=False)
    step, variables = optimized(stock), stock.get_concrete_function(*batch(0)).variables

    def scheduled(function):
        return lambda *inputs: job.run(function, *map(tf.constant, inputs))

    inputs = [batch(number) for number in range(12)]
    assert_trains_alike(scheduled(stock), scheduled(step), variables, inputs, every=4)
    assert kinds(step.report)[kind] == count, step.report
    assert "away from its ids" not in reasons(step.report)


@pytest.mark.parametrize("clipping", [{}, {"global_clipnorm": 0.1}])
@on_coordinator
def test_keras_3_keeps_a_penalty_beside_its_table(job, clipping):
    job.shards = False
    with job.strategy.scope():
        training = Training("keras", lambda o: o.Adam(0.01, **clipping), l2=0.01, rows=50_000)
    stock = tf.function(lambda *inputs: job.strategy.run(training.step, inputs), autograph=False)
    step, variables = optimized(stock), stock.get_concrete_function(*batch(0)).variables
    assert_trains_alike(stock, step, variables, [batch(number) for number in range(4)])
    before, after = (
        sum(each.bytes for each in side.transfers)
        for side in (step.report.before, step.report.after)
    )
    assert after < before / 10, step.report
