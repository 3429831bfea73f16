"""`criteo` and `many_features`: a table a feature, an MLP over them all, and Adagrad."""

import tensorflow as tf

from graphopt.config.workloads import ModelConfig
from graphopt.workloads.building import distributed_graph, finish
from graphopt.workloads.builtin import clicks
from graphopt.workloads.workload import Target, Workload


def load(config: ModelConfig, target: Target) -> Workload:
    with distributed_graph(config, target):
        inputs = clicks.Inputs(config, target)
        embedded = [
            clicks.embed(f"table_{index}", ids, inputs.rows[index], config, target)
            for index, ids in enumerate(tf.unstack(inputs.ids, axis=1))
        ]
        top = clicks.mlp(tf.concat([*embedded, inputs.dense], axis=1), config.hidden)
        loss = clicks.click_loss(inputs.labels, clicks.dense("logits", top, 1))
        optimizer = tf.compat.v1.train.AdagradOptimizer(clicks.LEARNING_RATE)
        return finish(config, target, [optimizer.minimize(loss, name="train"), loss], inputs.batch)
