from unittest import mock

import tensorflow as tf

from graphopt.rewrite import oversize
from tests.functions.support import on_coordinator


@on_coordinator
def test_a_scheduled_step_may_pass_the_limit_of_a_message(job):
    def build():
        tables = job.variables(4, (300, 4))

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
        def step(ids):
            rows = [tf.gather(table, ids) for table in tables]
            for table, own in zip(tables, rows, strict=True):
                table.scatter_add(tf.IndexedSlices(own / 8, ids))
            return tf.add_n(rows)

        return step, tables

    with mock.patch.object(oversize, "LIMIT_BYTES", 8192):
        step = job.compare(build, tf.range(300), steps=1)
    assert "RemoteCall" in str(step.get_concrete_function().graph.as_graph_def().library)
