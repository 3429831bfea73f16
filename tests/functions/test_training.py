"""Real training jobs under ParameterServerStrategy."""

import socket

import numpy as np
import psutil
import pytest
import tensorflow as tf

import graphopt
from graphopt import tf_private
from graphopt.cluster.tasks import Task
from tests.functions.support import SHARDED_ROWS, on_coordinator, transfers, values
from tests.harness import assert_same

TABLES = 4
IDS = np.random.default_rng(0).zipf(1.3, (32, TABLES)) % SHARDED_ROWS
LABELS = (IDS[:, :1] % 2).astype(np.float32)


def click_model(keras):
    keras.utils.set_random_seed(1)
    ids = keras.Input([TABLES], dtype="int64")
    rows = [keras.layers.Embedding(SHARDED_ROWS, 4)(ids[:, n]) for n in range(TABLES)]
    return keras.Model(ids, keras.layers.Dense(1)(keras.layers.concatenate(rows)))


@pytest.mark.every(2)
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "Adam"])
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@on_coordinator
def test_keras_layers_and_optimizers_in_a_custom_loop(job, package, optimizer):
    keras, job.shards = __import__(package), package == "tf_keras"

    def build():
        with job.strategy.scope():
            model, rule = click_model(keras), getattr(keras.optimizers, optimizer)(0.05)
            rule.build(model.trainable_variables)

        def train(ids, labels):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(ids) - labels) ** 2)
            weights = model.trainable_variables
            rule.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return loss

        step = tf.function(lambda iterator: job.strategy.run(train, next(iterator)))
        return step, [*model.variables, *rule.variables]

    step = job.compare(build, job.iterator((IDS, LABELS)), steps=3)
    local = iter(tf.data.Dataset.from_tensors((IDS, LABELS)).repeat())
    before, after = transfers(step.original, local), transfers(step, local)
    assert len(after) <= min(16, len(before) - 4), (len(before), after)


@on_coordinator
def test_a_loop_of_keras_steps_reads_no_table_whole(job):
    import keras

    job.shards = False

    def build():
        with job.strategy.scope():
            model, rule = click_model(keras), keras.optimizers.SGD(0.05)
            rule.build(weights := model.trainable_variables)

        def train():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(IDS) - LABELS) ** 2)
            rule.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

        def steps():
            for _ in tf.range(3):
                job.strategy.run(train)

        return tf.function(steps), model.variables

    step = job.compare(build)
    graphs = tf_private.partition_graphs_of(step).function_graphs
    nodes = [node for each in graphs for part in each.partition_graphs for node in part.node]
    reads = [node.name for node in nodes if node.op == "ReadVariableOp"]
    assert reads and not [name for name in reads if "embedding" in name]
    assert len(step.report.after.transfers) <= 12  # the handles that the loop takes are none


@pytest.mark.every(2)
@pytest.mark.parametrize("steps_per_execution", [1, 2])
@on_coordinator
def test_tf_keras_fit(job, steps_per_execution):
    import tf_keras

    class InTurn(tf_keras.callbacks.Callback):
        """Two workers at once would race."""

        def on_train_begin(self, logs=None):
            schedule = self.model.train_function
            self.model.train_function = lambda it: (schedule(it), job.coordinator.join())[0]

    def fit(prepare):
        with job.strategy.scope():
            model = click_model(tf_keras)
            rule = tf_keras.optimizers.SGD(0.05)
            model.compile(rule, "mse", steps_per_execution=steps_per_execution)
        prepare(model)
        data = tf.data.Dataset.from_tensors((IDS, LABELS)).repeat()
        history = model.fit(data, epochs=2, steps_per_epoch=3, verbose=0, callbacks=[InTurn()])
        return model, history.history["loss"]

    (stock, expected), (model, losses) = fit(lambda _: None), fit(graphopt.optimize_fit)
    assert model.train_tf_function.report.changed
    assert_same(expected, losses)
    assert_same(values(stock.variables), values(model.variables))


@on_coordinator
def test_it_can_be_given_to_strategy_run(job):
    def build():
        weights, rule = job.variables(), tf.compat.v1.train.GradientDescentOptimizer(0.1)

        @tf.function
        def train():
            rule.apply_gradients([(tf.add_n(weights), weight) for weight in weights])  # merge_call
            return tf.add_n(weights)

        return train, weights

    job.compare(build, run=lambda train: job.run(tf.function(lambda: job.strategy.run(train))))


@on_coordinator
def test_hash_tables(job):
    def build():
        weights = job.variables(shape=(3, 4))
        with job.strategy.scope():
            pairs = tf.lookup.KeyValueTensorInitializer(["a", "b"], tf.constant([1, 2], tf.int64))
            words = tf.lookup.StaticHashTable(pairs, 0)  # a copy on each worker
        with tf.device("/job:ps/task:1"):
            counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)

        @tf.function
        def step(iterator):
            keys = next(iterator)
            counts.insert(keys, counts.lookup(keys) + 1)
            rows = tf.add_n([tf.gather(weight, words.lookup(keys)) for weight in weights])
            return rows * counts.lookup(keys)[:, None]

        return step, weights

    job.compare(build, job.iterator(tf.constant(["b", "?", "a"]).numpy()), steps=4)


@on_coordinator
def test_every_worker_takes_steps_and_a_killed_one_comes_back(job):
    weights = job.variables()
    start = values(weights)

    @graphopt.optimize
    def step(iterator):
        worker = next(iterator)
        for n, weight in enumerate(weights):  # no two alike, or Grappler would send just one
            weight.assign_add(tf.ones(4) + 0 * tf.cast(worker + n, tf.float32))
        return worker

    def numbered():
        return tf.data.Dataset.from_tensors(
            tf.distribute.coordinator.experimental_get_current_worker_index()
        ).repeat()

    iterator = iter(job.coordinator.create_per_worker_dataset(numbered))

    def steps_until_both_have_run():
        seen = []
        while set(seen) != {0, 1}:
            assert len(seen) < 5000, "a worker takes no steps"
            seen += [
                int(v.fetch())
                for v in [job.coordinator.schedule(step, [iterator]) for _ in range(10)]
            ]
        return len(seen)

    steps = steps_until_both_have_run()
    job.cluster.kill(Task("worker", 0))
    job.cluster.start(Task("worker", 0))
    steps += steps_until_both_have_run()
    assert step.report.changed
    for before, after in zip(start, values(weights), strict=True):
        np.testing.assert_allclose(after, before + steps, atol=0.01)


@on_coordinator
def test_the_coordinator_listens_on_loopback_alone(job):
    listening = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening
    for connection in listening:
        with socket.fromfd(connection.fd, connection.family, connection.type) as server:
            assert server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) == b"lo\0"
