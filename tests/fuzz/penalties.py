"""Steps for `graphs.Maker` that use a table whole."""

import numpy as np
import tensorflow as tf

from tests.fuzz import lookups
from tests.fuzz.graphs import GPUS, SERVERS, State, Value
from tests.harness import WORKER

v1 = tf.compat.v1
# Each is scaled to about 1, since sums in another order must still be close.
SIZES = [
    lambda value: tf.nn.l2_loss(value) * 1e-5,
    lambda value: tf.reduce_sum(tf.square(value)) * 1e-5,
    lambda value: tf.reduce_mean(tf.abs(value)),
    lambda value: tf.norm(value) * 1e-3,
    lambda value: tf.reduce_sum(tf.reduce_mean(value * value, 0)) * 0.01,
    lambda value: tf.reduce_max(value - 0.5 * tf.tanh(value)),
]


def _table(maker):
    if not maker.tables or maker.choose(True, False):
        maker.tables.append(State(lookups.new_table(maker, maker.choose((3000, 64), (900, 64)))))
    return maker.tables[-1]


def _whole(maker, parts):
    """The values of the parts, apart or joined."""
    values = [part.read_value() for part in parts]
    return [tf.concat(values, 0)] if maker.choose(True, False) else values


def measure(maker):
    """A number from a table, which may be worked out only after the table has been written."""
    table, size = _table(maker), maker.random.choice(SIZES)
    with v1.device(maker.choose(WORKER, WORKER, "", GPUS[0], SERVERS[2])):
        with tf.control_dependencies(table.written):
            values = [value * 1.5 for value in _whole(maker, table.parts)]
        table.read += values
        if maker.choose(True, False):
            decay(maker, table)
        with tf.control_dependencies(table.written):
            result = tf.cast(tf.add_n([size(value) for value in values]), tf.float32)
    maker.pool.append(Value(result, exact=False))


def decay(maker, table=None):
    table = table or _table(maker)
    with v1.device(WORKER), tf.control_dependencies(table.written + table.read):
        rate = tf.cast(0.5 / maker.pick_number(), table.parts[0].dtype.base_dtype)
        change = maker.choose(lambda value: rate * value, lambda value: rate * tf.sign(value))
        done = tf.group([v1.assign_sub(part, change(part.read_value())) for part in table.parts])
    maker.wrote([table], done)


def penalize(maker):
    """A training step whose loss has a lookup and a penalty."""
    table, size = _table(maker), maker.random.choice(SIZES[:2] + SIZES[3:5])
    with v1.device(WORKER):
        with tf.control_dependencies(table.written):
            rows = lookups.look_up(maker, table.parts)
            penalty = tf.add_n([size(value) for value in _whole(maker, table.parts)])
        with v1.name_scope("head"):
            fit = tf.reduce_mean(tf.pad(tf.reshape(tf.sin(rows), [-1]), [[0, 1]]))
            loss = tf.square(fit + 1) + tf.cast(penalty, tf.float32) * np.float32(100)
        optimizer = maker.random.choice(lookups.OPTIMIZERS)()
        gradients = tf.gradients(loss, table.parts)
        if maker.choose(True, False, False):
            with v1.name_scope("gradients"):
                gradients = tf.clip_by_global_norm(gradients, 0.5)[0]
        with tf.control_dependencies([*table.written, *table.read, loss]):
            done = optimizer.apply_gradients(zip(gradients, table.parts, strict=True))
    maker.wrote([table], done)
    maker.pool.append(Value(loss, exact=False))


STEPS = [measure, decay, penalize]
