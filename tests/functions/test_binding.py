import numpy as np
import tensorflow as tf

import graphopt
from graphopt import tf_private
from tests.functions.support import on_coordinator


def decay(weights):
    def step(rate):
        total = tf.add_n(weights)
        for weight in weights:
            weight.assign_sub(rate * total)
        return {"total": total}

    return tf.function(step)


def handles_sent(step):
    trace = step.get_concrete_function(tf.TensorSpec([]))
    ran = tf_private.partition_graphs_of(lambda: trace(tf.constant(0.0))).function_graphs
    # Another function of this long-lived process may run meanwhile.
    nodes = max((graphs.pre_optimization_graph.node for graphs in ran), key=len)
    return sum(n.op == "_Arg" and n.attr["T"].type == tf.resource for n in nodes)


@on_coordinator
def test_a_scheduled_step_is_sent_no_handles_and_trains_the_same_variables(job):
    step = job.compare(lambda: (decay(weights := job.variables(12)), weights), tf.constant(0.01))
    assert handles_sent(step) == 0
    assert handles_sent(graphopt.optimize(step.original, ["bind_variables=false"])) == 12


@on_coordinator
def test_a_bound_trace_keeps_its_gradient_and_its_place_in_another_function(job):
    weights = job.variables(12)
    trace = graphopt.optimize(lambda: tf.add_n(weights) * 2).get_concrete_function()
    with tf.GradientTape() as tape:
        total = trace()
    np.testing.assert_allclose(tape.gradient(total, weights), np.full((12, 4), 2))

    @tf.function
    def clear_and_add():
        for weight in weights:
            weight.assign(tf.ones(4))
        return trace()

    np.testing.assert_array_equal(job.run(clear_and_add), [24] * 4)
