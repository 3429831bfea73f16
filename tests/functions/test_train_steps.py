"""Keras `train_step`s with penalties and metrics, under ParameterServerStrategy."""

import random

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from tests.functions.support import directly, on_coordinator, transfers

ROWS = (3000, 5, 40, 700)
IDS = np.random.default_rng(0).zipf(1.3, (32, len(ROWS))) % ROWS
LABELS = (IDS[:, :1] % 2).astype(np.float32)


def rewrites(step, kind):
    return [done for each in step.report.passes for done in each.rewrites if done.kind == kind]


@pytest.mark.parametrize(("optimizer", "penalty"), [("adam", "l2"), ("adagrad", None)])
@on_coordinator
def test_a_train_step_has_one_route_and_no_hop_for_its_metrics(job, optimizer, penalty):
    import tf_keras as keras

    job.shards, layers = False, keras.layers

    def build():
        keras.utils.set_random_seed(1)
        with job.strategy.scope():
            ids = keras.Input([len(ROWS)], dtype="int64")
            tables = [layers.Embedding(n, 4, embeddings_regularizer=penalty) for n in ROWS]
            rows = layers.concatenate([table(ids[:, n]) for n, table in enumerate(tables)])
            model = keras.Model(ids, layers.Dense(1, "sigmoid")(rows))
            model.compile(optimizer, "binary_crossentropy", metrics=["AUC", "accuracy"])
        step = tf.function(lambda batches: job.strategy.run(model.train_step, [next(batches)]))
        with job.strategy.scope():
            step.get_concrete_function(local)  # makes the slots and the metrics
        tallies = [variable for metric in model.metrics for variable in metric.variables]
        return step, [*model.variables, *model.optimizer.variables, *tallies]

    local = iter(tf.data.Dataset.from_tensors((IDS, LABELS)).repeat())
    step = job.compare(build, local, steps=3, run=directly)
    assert len(rewrites(step, "metric added at once")) == 2
    made = transfers(step, local)
    between_servers = [t for t in made if "ps" in t.source and "ps" in t.destination]
    assert len(made) - len(between_servers) == 8
    assert not any(each.tensor.startswith("^") for each in between_servers)
    assert max(each.bytes for each in step.report.after.transfers) < ROWS[0] * 16
    library = step.get_concrete_function(local).graph.as_graph_def().library
    rewritten = (f for f in library.function if "graphopt_done" in f.control_ret)
    assert sum(node.op == "Unique" for f in rewritten for node in f.node_def) == 1


def random_tallies(variables, seed):
    """Adds in a chain of control edges, with some totals shown and some used again."""
    draw, last, shown = random.Random(seed), [], []
    for variable in draw.sample(variables, 4) + draw.sample(variables, draw.randrange(2)):
        reused = shown and draw.random() < 0.3
        amount = shown[-1] if reused else tf.fill([4], draw.random())
        with tf.control_dependencies(last):
            last = [variable.assign_add(amount, read_value=False)]
        if draw.random() < 0.6:
            with tf.control_dependencies(last if draw.random() < 0.5 else []):
                shown.append(draw.choice([variable, variable, *variables[:2]]) + 1)
    return shown


@on_coordinator
def test_random_chains_of_adds_give_the_same_totals(job):
    loosened, others = 0, job.variables(4)  # whose reads are packed, so that every step changes
    for seed in range(12):

        def build(seed=seed):
            variables = job.variables(5)
            step = lambda: [tf.add_n(others), *random_tallies(variables, seed)]  # noqa: E731
            return tf.function(step, autograph=False), variables

        loosened += bool(rewrites(job.compare(build, run=directly), "metric added at once"))
    assert 3 <= loosened < 12


@on_coordinator
def test_a_step_that_fails_before_its_total_is_not_counted(job):
    total, count, *others = job.variables(6, ())
    start = count.numpy()

    @graphopt.optimize
    def step(loss):
        added = total.assign_add(tf.debugging.check_numerics(loss, "loss"), read_value=False)
        one = tf.constant(1.0)
        with tf.control_dependencies([added]):
            count.assign_add(one, read_value=False)
        return total / count + tf.add_n(others)

    step(tf.constant(1.0))
    assert rewrites(step, "metric added at once")
    with pytest.raises(tf.errors.OpError):
        step(tf.constant(np.nan))
    assert count.numpy() == start + 1
