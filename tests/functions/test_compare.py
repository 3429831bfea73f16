"""`graphopt.compare` on parameter servers, which other workers may be updating."""

import threading

import numpy as np
import pytest
import tensorflow as tf

from graphopt.errors import ConfigError, WorkloadError
from tests.functions.support import on_coordinator, values
from tests.mirrored.support import compare


def counting(job):
    """Each step adds its batch to each variable."""
    variables = job.variables(8)
    for variable in variables:
        variable.assign(tf.zeros(4))

    def add(batch):
        return tf.add_n([each.assign_add(batch) for each in variables])

    return variables, lambda batch: job.strategy.run(add, [batch])


@on_coordinator
def test_a_batch_runs_on_copies_while_another_worker_trains(job):
    variables, step = counting(job)
    done, updates = threading.Event(), []

    def other_worker():
        while not done.wait(0.02):
            updates.append(variables[0].assign_add(tf.ones(4), read_value=False))

    (thread := threading.Thread(target=other_worker)).start()
    try:
        result = compare(step, (tf.ones(4),), job.coordinator)
    finally:
        done.set()
        thread.join()
    assert result.verification.tensors == 1 + 8 and result.report.changed
    assert len(result.optimized.by_worker_ms) == 2 and "on copies" in str(result)
    assert updates and np.array_equal(values(variables), [[len(updates)] * 4] + [[0] * 4] * 7)


@on_coordinator
def test_the_steps_of_an_iterator_stand_as_training(job):
    variables, add = counting(job)
    step, batch = tf.function(lambda iterator: add(next(iterator))), np.ones(4, np.float32)
    with pytest.raises(ConfigError, match="needs coordinator="):
        compare(step, (job.iterator(batch),))
    result = compare(step, (job.iterator(batch),), job.coordinator)
    assert "stand as training" in str(result) and not result.verification
    assert np.array_equal(values(variables), np.full((8, 4), result.steps))

    short = job.coordinator.create_per_worker_dataset(lambda: tf.data.Dataset.from_tensors(batch))
    with pytest.raises(WorkloadError, match="ran out"):
        compare(step, (iter(short),), job.coordinator)
    assert job.run(step, job.iterator(batch)).all()  # the coordinator is still of use
