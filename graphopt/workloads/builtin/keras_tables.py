"""`keras_tables`: the click model from Keras 3 layers, whose `Embedding` reads its whole table."""

import keras
import tensorflow as tf

from graphopt.config.workloads import ModelConfig
from graphopt.workloads.building import distributed_graph, finish
from graphopt.workloads.builtin import clicks
from graphopt.workloads.workload import Target, Workload


def load(config: ModelConfig, target: Target) -> Workload:
    with distributed_graph(config, target):
        keras.utils.set_random_seed(config.seed)
        inputs = clicks.Inputs(config, target)
        embedded = [
            keras.layers.Embedding(inputs.rows[index], config.width, name=f"table_{index}")(ids)
            for index, ids in enumerate(tf.unstack(inputs.ids, axis=1))
        ]
        top = tf.concat([*embedded, inputs.dense], axis=1)
        for index, units in enumerate(config.hidden):
            top = keras.layers.Dense(units, "relu", name=f"dense_{index}")(top)
        loss = clicks.click_loss(inputs.labels, keras.layers.Dense(1, name="logits")(top))
        optimizer = tf.compat.v1.train.GradientDescentOptimizer(clicks.LEARNING_RATE)
        return finish(config, target, [optimizer.minimize(loss, name="train"), loss], inputs.batch)
