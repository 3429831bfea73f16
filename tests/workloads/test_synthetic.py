import pytest
import tensorflow as tf

from graphopt.workloads.synthetic import synthesise

v1 = tf.compat.v1


@pytest.mark.parametrize("parsed", [True, False])
def test_a_column_has_a_weight_for_each_id(parsed):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        kinds = {"ids": tf.int64, "weights": tf.float32}
        if parsed:
            features = {name: tf.io.VarLenFeature(kind) for name, kind in kinds.items()}
            batch = tf.io.parse_example(v1.placeholder(tf.string, [None]), features)
        else:
            batch = {name: v1.sparse_placeholder(kind, name=name) for name, kind in kinds.items()}
        fed = [op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder"]
        made = session.run(batch, synthesise(fed, 16, 0)(0))
    assert 16 < len(made["ids"].indices) < 64
    assert made["ids"].indices.tolist() == made["weights"].indices.tolist()
