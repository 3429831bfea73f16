"""On its own device, a ref variable's users see its updates. A copy would leave before them."""

import numpy as np
import tensorflow as tf

from scripts.benchmarks.placer import Machines
from tests.gpus.support import rewrite_and_place
from tests.harness import model, ps, v1


def variables(names):
    ones = np.ones(4, np.float32)
    return [v1.get_variable(name, initializer=ones, use_resource=False) for name in names]


def late_updates(updated):
    x = v1.placeholder(tf.float32, [512, 512], "x")
    return [v1.assign_add(each, tf.fill([4], tf.reduce_mean(x @ x @ x))) for each in updated]


def remote_total():
    with ps():
        others = [v1.get_variable(f"other_{n}", [4]) for n in range(4)]
    return tf.add_n(others)


def test_a_ps_task_that_turns_out_to_have_no_gpu(compare):
    with model() as graph:
        with ps():
            both = variables("ab")
        with tf.control_dependencies(late_updates(both)), ps(), v1.device("/device:CPU:0"):
            seen = [tf.square(each) for each in both]
        total = remote_total()
    with compare(graph, [*seen, total], ["cluster.gpus=1"]) as sessions:
        assert sessions.report.changed
        np.testing.assert_allclose(sessions.run({"x:0": np.eye(512) * 8})[0], 4)


def test_its_users_stay_on_its_gpu():
    with model() as graph:
        (variable,) = variables("a")
        with tf.control_dependencies(late_updates([variable])):
            seen = [each(variable) for each in (tf.sin, tf.cos, tf.exp, tf.tanh)]
        total = remote_total()
    *_, ours = rewrite_and_place(graph, [*seen, total], Machines(), "cluster.gpus=1")
    assert {ours.devices[each.op.name] for each in seen} == {ours.devices["a"]}
