"""Optimizers written from plain ops, and a step for `graphs.Maker` that trains with them.

Each takes a variable, its gradient, a rate and a maker of slots, and returns its last write.
"""

import numpy as np
import tensorflow as tf

from tests.fuzz import lookups
from tests.fuzz.graphs import State, Value
from tests.harness import WORKER

v1 = tf.compat.v1


def _after(write, slot):
    with tf.control_dependencies([write]):
        return slot.read_value()


def _add(variable, change):
    return variable.assign_add(change, read_value=False)


def _rows(gradient, change):
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(change(gradient.values), gradient.indices, gradient.dense_shape)
    return change(gradient)


def clipped_descent(variable, gradient, rate, slot):
    return _add(variable, -rate * tf.clip_by_value(tf.convert_to_tensor(gradient), -0.5, 0.5))


def normalized_descent(variable, gradient, rate, slot):
    dense = tf.convert_to_tensor(gradient)
    return _add(variable, dense * (-rate / (1 + tf.reduce_sum(tf.square(dense)))))


def decayed_descent(variable, gradient, rate, slot):
    total = variable.read_value() * 0.25 + tf.convert_to_tensor(gradient)
    return variable.assign_sub(total * rate, read_value=False)


def adagrad(variable, gradient, rate, slot):
    squares, dense = slot(0.5), tf.convert_to_tensor(gradient)
    total = _after(_add(squares, dense * dense), squares)
    return variable.assign_sub(rate * dense / (tf.sqrt(total) + 1e-3), read_value=False)


def momentum(variable, gradient, rate, slot):
    velocity, push = slot(0.0), tf.convert_to_tensor(gradient) * rate
    write = velocity.assign(velocity.read_value() * 0.5 - push, read_value=False)
    return _add(variable, _after(write, velocity))


def adam(variable, gradient, rate, slot):
    """It squares each repeat of an id by itself."""

    def average(target, share):
        mean = slot(0.0)
        return _after(_add(mean, (tf.convert_to_tensor(target) - mean.read_value()) * share), mean)

    m, v = average(gradient, 0.25), average(_rows(gradient, tf.square), 0.125)
    return variable.assign_sub(rate * (m / (tf.sqrt(v) + 0.1)), read_value=False)


FORMS = [clipped_descent, normalized_descent, decayed_descent, adagrad, momentum, adam]


def optimize(maker):
    """A training step on a table of its own, on a ps task or on the worker."""
    device, dtype = f"/job:{maker.choose('ps', 'worker')}/task:0", maker.choose("f4", "f4", "f8")
    start = np.random.default_rng(0).uniform(-1, 1, (600, 2)).astype(dtype)
    table = State([variable := maker.variable(start, True, device)])
    maker.tables.append(table)

    def slot(value):
        return maker.variable(np.full_like(start, value), True, device)

    with v1.device(WORKER):
        rows = lookups.look_up(maker, table.parts)
        with v1.name_scope("head"):
            loss = tf.square(tf.reduce_mean(tf.pad(tf.reshape(tf.sin(rows), [-1]), [[0, 1]])) + 1)
        (gradient,) = tf.gradients(loss, variable)
        beside = v1.device(maker.choose(WORKER, device))
        with v1.name_scope("update"), tf.control_dependencies([loss]), beside:
            rate = tf.constant(0.25, variable.dtype)
            done = tf.group(maker.random.choice(FORMS)(variable, gradient, rate, slot))
    maker.wrote([table], done)
    maker.pool.append(Value(loss, exact=False))
