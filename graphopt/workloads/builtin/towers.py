"""`towers`: independent embedding towers, dealt out to a worker's GPUs and their streams."""

from typing import Any

import tensorflow as tf

from graphopt.config.workloads import TowersConfig
from graphopt.graph.streams import stream
from graphopt.workloads.building import distributed_graph, finish
from graphopt.workloads.builtin import clicks
from graphopt.workloads.workload import Target, Workload

v1 = tf.compat.v1


def _on_gpu(index: int) -> Any:
    """Computes on a GPU, and leaves variables and their reads to the ps tasks."""
    gpu = f"/device:GPU:{index}"
    return v1.device(lambda op: op.device if op.device or op.type == "VarHandleOp" else gpu)


def load(config: TowersConfig, target: Target) -> Workload:
    gpus = max(target.gpus, 1)
    with distributed_graph(config, target):
        inputs = clicks.Inputs(config, target)
        embedded = [
            clicks.embed(f"table_{index}", ids, inputs.rows[index], config, target)
            for index, ids in enumerate(tf.unstack(inputs.ids, axis=1))
        ]
        tops = []
        for tower in range(config.towers):
            turn, gpu = divmod(tower, gpus)
            with v1.variable_scope(f"tower_{tower}"), _on_gpu(gpu), stream(turn % target.streams):
                features = tf.concat(embedded[tower :: config.towers], axis=1)
                tops.append(clicks.mlp(features, config.hidden))
        with _on_gpu(0):
            logits = clicks.dense("logits", tf.concat([*tops, inputs.dense], axis=1), 1)
            loss = clicks.click_loss(inputs.labels, logits)
        optimizer = v1.train.AdagradOptimizer(clicks.LEARNING_RATE)
        train = optimizer.minimize(loss, name="train", colocate_gradients_with_ops=True)
        return finish(config, target, [train, loss], inputs.batch)
