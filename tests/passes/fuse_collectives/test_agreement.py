"""Workers that agree never drift, and those that do not get an error instead of a hang."""

import dataclasses
import os
import re
import signal
import threading
import time

import pytest
import tensorflow as tf

import graphopt
from graphopt.cluster.mirrored import MirroredWorkers
from graphopt.config.registry import registered
from graphopt.passes.fuse_collectives import signature
from tests.replicas import assert_identical, replica_id, rewrites, settings, states, worker_of


def training(strategy):
    with strategy.scope():
        tables = [tf.Variable(tf.random.normal([50, width])) for width in (2, 3)]
        weights = [*tables, scale := tf.Variable(0.5)]
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.01)

    def replica(ids):
        ids = (ids + replica_id()) % 50
        with tf.GradientTape() as tape:
            rows = tf.concat([tf.gather(table, ids) for table in tables], 1)
            loss = tf.reduce_mean(tf.sin(scale * rows), 1)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    # With an axis, the count is a constant in one trace and worked out in another.
    return lambda ids: strategy.reduce("MEAN", strategy.run(replica, (ids,)), 0), weights


def random_ids(size):
    return tf.random.uniform([size], 0, 50, tf.int32)


def a_thousand_steps(strategy):
    step, weights = training(strategy)
    is_static = not worker_of(strategy)
    plain = tf.function(step, None if is_static else [tf.TensorSpec([None], tf.int32)])
    optimized = graphopt.optimize(plain)
    outer = tf.function(lambda ids: optimized(ids), plain.input_signature)
    before = states(strategy, weights)[0]
    for number in range(1000):
        ids = random_ids((8, 40)[number > 500] if is_static else number % 30)
        {50: plain, 51: outer}.get(number % 100, optimized)(ids)
    assert len(optimized.reports) == (2 if is_static else 1)
    assert all(map(rewrites, optimized.reports))
    after = states(strategy, weights)[0]
    assert all((old != new).any() for old, new in zip(before, after, strict=True))
    return after


def test_replicas_stay_identical_with_other_shapes_retraces_and_plain_steps_between(two_workers):
    assert_identical(two_workers.call(a_thousand_steps))


def break_pass(name):
    del os.environ["GRAPHOPT_STRICT"]
    registered()[name] = dataclasses.replace(registered()[name], function=lambda *_: 1 / 0)


def in_a_state(strategy, odd_worker, state, common=()):
    """The error if there is one, and the weights before and after a step."""
    step, weights = training(strategy)
    state = state if worker_of(strategy) == odd_worker else None
    if state == "another version":
        signature._version = lambda: "0"
    elif state in registered():
        break_pass(state)
    overrides = settings(*common, *[state] * ("=" in str(state)))
    step = tf.function(step) if state == "no graphopt" else graphopt.optimize(step, overrides)
    before, error = states(strategy, weights)[0], None
    try:
        step(random_ids(6))
    except tf.errors.OpError as failure:
        error = failure.message
    return error, before, states(strategy, weights)[0]


PLANS = "the workers planned different collectives"
SHAPES = f"{PLANS}|[Cc]ollective instance"
REDUCE_FIRST = ["max_gathered_bytes=0"]


@pytest.mark.parametrize(
    ("odd_worker", "state", "common", "cause"),
    [
        (1, "sum_repeats=false", [], PLANS),
        (0, "another version", [], PLANS),
        (1, "another version", REDUCE_FIRST, PLANS),
        (0, "no graphopt", [], SHAPES),
        (1, "no graphopt", [], SHAPES),
        (0, "fuse_collectives", REDUCE_FIRST, SHAPES),
    ],
)
def test_workers_that_disagree_all_fail_before_any_update(odd_worker, state, common, cause):
    with MirroredWorkers(2) as workers:
        found = workers.call(in_a_state, odd_worker, state, common, timeout_s=30)
    assert "graphopt" in found[1 - odd_worker][0]
    for error, before, after in found:
        assert re.search(cause, error)
        assert_identical([before, after])


def test_a_worker_with_a_fault_in_another_pass_stays_with_its_peers():
    with MirroredWorkers(2) as workers:
        errors, before, after = zip(*workers.call(in_a_state, 1, "push_down"), strict=True)
    assert errors == (None, None)
    assert_identical(after)
    assert (before[0][0] != after[0][0]).any()


def keep_stepping(strategy, is_optimized, note):
    step = (graphopt.optimize if is_optimized else tf.function)(training(strategy)[0])
    step(random_ids(6))

    def until_it_fails():
        try:
            while True:
                step(random_ids(6))
        except tf.errors.OpError as error:
            note.symlink_to(type(error).__name__)  # appears whole or not at all

    threading.Thread(target=until_it_fails, daemon=True).start()


@pytest.mark.parametrize("is_optimized", [False, True])
def test_a_killed_worker_surfaces_as_in_stock(is_optimized, tmp_path):
    with MirroredWorkers(2) as workers:
        workers.call(keep_stepping, is_optimized, note := tmp_path / "error")
        os.kill(workers.pid(workers.tasks[0]), signal.SIGKILL)
        deadline = time.monotonic() + 60
        while not note.is_symlink() and time.monotonic() < deadline:
            time.sleep(0.05)
    assert note.readlink().name == "UnavailableError"
