"""What `mode=optimize` says of a step, beside what a run of it counts."""

import pytest
import tensorflow as tf

from graphopt.config.loading import load_run_config
from graphopt.experiment import summary
from tests.experiment.support import assert_cut_was_estimated

v1 = tf.compat.v1


def repeated_work():
    """Grappler sends equal tensors once, and a constant whole, not its parts."""
    x = v1.placeholder(tf.float32, [8])
    total = v1.get_variable("total", [8])
    with tf.device("/job:worker/task:0"):
        copies = [tf.identity(tf.tanh(x)) for _ in range(12)]
        scales = [tf.sqrt(tf.constant(n + 1.0)) for n in range(12)]
        others = [tf.sin(x + n) for n in range(4)]
    with tf.device(total.device):
        parts = [copy * scale for copy, scale in zip(copies, scales, strict=True)]
        return total.assign_add(tf.add_n([*parts, *others]), read_value=False)


def long_set_up():
    """Its initialisers send far more than its step."""
    with tf.device("/job:worker/task:0"):
        starts = [tf.random.normal([4]) for _ in range(30)]
    weights = [v1.Variable(start) for start in starts]
    return tf.add_n([tf.tanh(weight) for weight in weights[:6]])


def words(factory):
    return ["workload=python", f"workload.factory='{__file__}:{factory}'"]


@pytest.mark.parametrize("factory", ["repeated_work", "long_set_up"])
def test_the_estimated_cut_is_near_the_counted_one(runner, factory):
    result = runner.run(load_run_config([*words(factory), "timing.enabled=false"]))
    assert result.report.changed
    assert_cut_was_estimated(result)
    assert len(result.report.before.transfers) <= 1.5 * len(result.baseline.transfers)
    assert "optimized/bytes" in result.metrics()


def test_bytes_that_were_not_counted_are_left_out(runner):
    result = runner.run(load_run_config([*words("long_set_up"), "mode=optimize"]))
    labels = [*result.metrics(), *(row[0] for row in summary.comparison(result))]
    assert "Transfers a step (estimated)" in labels
    assert not [label for label in labels if "bytes" in label.lower()]
