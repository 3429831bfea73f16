"""A tiny model under any Keras optimizer, trained by the stock step and by the rewritten one."""

from collections import Counter

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import graphopt

ROWS, WIDTH, BATCH = 600, 3, 8
USED_ROWS = 40  # the others are never looked up
ANY_SIZE = ["passes.fuse_updates.min_bytes=0"]
LIBRARIES = {"keras": keras, "tf_keras": tf_keras}


class Training:
    """`make(library.optimizers)` gives the optimizer."""

    def __init__(self, flavour, make, l2=0.0, dtype="float32", rows=ROWS):
        library = LIBRARIES[flavour]
        layers, penalty = library.layers, library.regularizers.L2(l2) if l2 else None
        library.utils.set_random_seed(0)
        self.tables = [
            layers.Embedding(rows, WIDTH, embeddings_regularizer=penalty, dtype=dtype)
            for _ in range(2)
        ]
        self.top, self.optimizer = layers.Dense(1, dtype=dtype), make(library.optimizers)
        self.loss(*batch(0))
        self.weights = [w for layer in (*self.tables, self.top) for w in layer.trainable_weights]
        getattr(self.optimizer, "inner_optimizer", self.optimizer).build(self.weights)
        if flavour == "keras":
            self.optimizer.build(self.weights)
        self.stock = tf.function(self.step, autograph=False)

    def loss(self, ids, labels, boost):
        """`boost` scales the gradient of the first table's rows, and nothing else."""
        rows = [table(ids[:, n]) for n, table in enumerate(self.tables)]
        error = self.top(tf.concat(rows, 1)) - tf.cast(labels, rows[0].dtype)
        extra = tf.reduce_sum(rows[0] * tf.cast(boost, error.dtype))
        return tf.reduce_mean(error**2) + extra + sum(x for t in self.tables for x in t.losses)

    def step(self, *inputs):
        optimizer = self.optimizer
        with tf.GradientTape() as tape:
            loss = self.loss(*inputs)
            scale = getattr(optimizer, "scale_loss", getattr(optimizer, "get_scaled_loss", None))
            target = scale(loss) if scale else loss
        gradients = tape.gradient(target, self.weights)
        gradients = getattr(optimizer, "get_unscaled_gradients", list)(gradients)
        optimizer.apply_gradients(zip(gradients, self.weights, strict=True))
        return loss

    @property
    def variables(self):
        """Weights, slots and counters."""
        return self.stock.get_concrete_function(*batch(0)).variables


def batch(number, boost=0.0, repeats=True):
    random = np.random.default_rng(number)
    ids = np.stack([random.permutation(USED_ROWS)[:BATCH] for _ in range(2)], axis=1)
    if repeats:
        ids[2:5] = ids[2]
    boosts = np.zeros((BATCH, WIDTH), np.float32)
    boosts[2, 0] = boost
    return ids, random.normal(size=(BATCH, 1)).astype(np.float32), boosts


def history(step, variables, start, batches, every):
    """The variables after every so many steps from `start`, and the error that ends the run."""
    for variable, value in zip(variables, start, strict=True):
        variable.assign(value)
    states = []
    for number, inputs in enumerate(batches, 1):
        try:
            step(*inputs)
        except tf.errors.OpError as error:
            return states, type(error)
        if number % every == 0:
            states.append([variable.numpy() for variable in variables])
    return states, None


def assert_trains_alike(stock, optimized, variables, batches, every=1, rtol=1e-4):
    """Returns the stock step's last state, and leaves the variables as it found them."""
    start = [variable.numpy() for variable in variables]
    expected, error = history(stock, variables, start, batches, every)
    actual, own_error = history(optimized, variables, start, batches, every)
    history(stock, variables, start, [], every)
    assert (own_error, len(actual)) == (error, len(expected)), (own_error, error)
    for index, variable in enumerate(variables if expected else ()):
        old, new = (np.array([state[index] for state in run]) for run in (expected, actual))
        # Slots are of any scale, so what counts as nothing goes by each variable's own.
        floor = rtol * np.abs(old[np.abs(old) < 6e4]).max(initial=0) / 10
        np.testing.assert_allclose(new, old, rtol, floor, err_msg=variable.name)
    return expected[-1] if expected else None


def optimized(step, overrides=()):
    return graphopt.optimize(step, [*ANY_SIZE, *overrides])


def kinds(report):
    done = [each for each in report.passes if each.name == "fuse_updates"]
    return Counter(rewrite.kind for each in done for rewrite in each.rewrites)


def reasons(report):
    return " | ".join(skip.reason for done in report.passes for skip in done.skipped)
