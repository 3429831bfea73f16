"""Keras's optimizers on one host: weights and slots against the stock step."""

import keras
import numpy as np
import pytest
import tf_keras

from tests.passes.fuse_updates.support import (
    ROWS,
    USED_ROWS,
    Training,
    assert_trains_alike,
    batch,
    kinds,
    optimized,
)

ADAM, MOMENTUM, DIVISION = {"fused Adam": 4}, {"fused momentum": 4}, {"division by row": 2}
IN_PLACE, SPARED = {"rows added in place": 4}, {"table not copied": 2}
TRUSTING = "passes.fuse_updates.trust_accumulators=true"


def decaying(optimizers):
    return optimizers.schedules.ExponentialDecay(0.01, 50, 0.5)


def loss_scaled(optimizers):
    inner = optimizers.Adam(0.01)
    if optimizers is keras.optimizers:
        return optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=50)
    return tf_keras.mixed_precision.LossScaleOptimizer(inner, dynamic_growth_steps=50)


# The optimizer, and the least that must be rewritten under Keras 3 and under tf_keras.
CASES = {
    "sgd": (lambda o: o.SGD(0.05), {"fused descent": 2, "gather from the variable": 2}, MOMENTUM),
    "clipped_sgd": (
        lambda o: o.SGD(0.05, global_clipnorm=0.5),
        {"sum of rows": 2, "rows carried": 2, "sparse write": 2},
        MOMENTUM,
    ),
    "momentum": (lambda o: o.SGD(decaying(o), 0.9, clipnorm=0.5), MOMENTUM, MOMENTUM),
    "nesterov": (lambda o: o.SGD(0.02, 0.9, nesterov=True), MOMENTUM, MOMENTUM),
    "adagrad": (lambda o: o.Adagrad(0.05, clipvalue=0.2), DIVISION, {"shared scalar": 1}),
    "decayed_adagrad": (lambda o: o.Adagrad(decaying(o), weight_decay=0.1), DIVISION, SPARED),
    "adam": (lambda o: o.Adam(0.01), ADAM | {"shared scalar": 9}, ADAM | {"shared scalar": 9}),
    "adamw": (lambda o: o.AdamW(decaying(o), global_clipnorm=0.5), ADAM, ADAM),
    "amsgrad": (lambda o: o.Adam(0.01, amsgrad=True), {"shared scalar": 9}, {"shared scalar": 9}),
    "loss_scaling": (loss_scaled, ADAM, ADAM),
    "rmsprop": (lambda o: o.RMSprop(0.003), DIVISION, {"rows picked first": 2}),
    "centered_rmsprop": (
        lambda o: o.RMSprop(0.001, momentum=0.5, centered=True),
        DIVISION | IN_PLACE,
        {"rows picked first": 2},
    ),
    "ftrl": (lambda o: o.Ftrl(0.05, l1_regularization_strength=0.01), IN_PLACE, SPARED),
}


def batches(count):
    return [batch(number) for number in range(count)]


def assert_rewritten(step, least):
    made = kinds(step.report)
    assert all(made[kind] >= count for kind, count in least.items()), str(step.report)


@pytest.mark.parametrize("flavour", ["keras", "tf_keras"])
@pytest.mark.parametrize("name", CASES)
def test_weights_and_slots_follow_the_stock_step(name, flavour):
    make, *least = CASES[name]
    training = Training(flavour, make)
    step = optimized(training.stock)
    both = training.stock, step, training.variables
    assert_trains_alike(*both, batches(200), every=25, rtol=1e-3)
    assert_rewritten(step, least[flavour == "tf_keras"])
    for boost in (np.nan, np.inf, 1e30):  # the last one overflows only when it is squared
        for repeats in (True, False):
            assert_trains_alike(
                *both, [batch(n, boost if n == 1 else 0, repeats) for n in range(4)]
            )


@pytest.mark.parametrize(("flavour", "dtype"), [("keras", "float64"), ("tf_keras", "float32")])
def test_a_penalty_makes_the_gradient_dense_without_another_table(flavour, dtype):
    training = Training(flavour, lambda o: o.Adam(0.01), l2=0.01, dtype=dtype)
    step = optimized(training.stock)
    assert_trains_alike(training.stock, step, training.variables, batches(200), every=25, rtol=1e-3)
    assert_rewritten(step, ADAM | {"rows added in place": 2})


@pytest.fixture(scope="module", params=[[], [TRUSTING]])
def adagrad(request):
    """Without an epsilon, even a trusted accumulator is checked whole."""
    training = Training("keras", lambda o: o.Adagrad(0.05, epsilon=0.0))
    return training, optimized(training.stock, request.param)


@pytest.mark.parametrize("stored", [0.0, -1.0, np.nan])
def test_an_untouched_row_with_a_bad_accumulator_still_spoils_its_weight(adagrad, stored):
    training, step = adagrad
    accumulator = training.optimizer._accumulators[0].value
    accumulator[ROWS - 1, 0].assign(stored)
    variables, inputs = training.variables, [batch(n, repeats=False) for n in range(3)]
    last = assert_trains_alike(training.stock, step, variables, inputs)
    table = next(
        new for v, new in zip(variables, last, strict=True) if v is training.weights[0].value
    )
    assert np.isnan(table[USED_ROWS:]).sum() == 1
    assert_rewritten(step, DIVISION)
    accumulator[ROWS - 1, 0].assign(0.1)


def test_trusted_accumulators_are_checked_only_in_the_rows_that_a_step_uses():
    training = Training("keras", lambda o: o.Adagrad(0.05))
    step = optimized(training.stock, [TRUSTING])
    both = training.stock, step, training.variables
    assert_trains_alike(*both, batches(10))
    for repeats in (True, False):
        assert_trains_alike(*both, [batch(n, np.nan if n == 1 else 0, repeats) for n in range(4)])
    training.optimizer._accumulators[0].value[ROWS - 1, 0].assign(-1.0)
    step(*batch(0))
    assert np.isfinite(training.weights[0].numpy()).all()


def test_a_bad_id_still_fails(adagrad):
    training, step = adagrad
    for bad in (-ROWS - 1, ROWS):
        ids, *others = batch(0)
        ids[0, 0] = bad
        assert not assert_trains_alike(training.stock, step, training.variables, [(ids, *others)])


def test_sixteen_bit_updates_give_the_same_bits():
    training = Training("keras", lambda o: o.SGD(0.05, 0.9), dtype="float16")
    step = optimized(training.stock)
    assert_trains_alike(training.stock, step, training.variables, batches(20), rtol=0)
    assert kinds(step.report).keys() == {
        "gather from the variable",
        "table not copied",
        "shared scalar",
    }
