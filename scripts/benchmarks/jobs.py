"""Measures the ways in that a user's own loop drives, with the runner's verification and timing."""

import contextlib
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import graphopt
from graphopt.config.loading import load_run_config
from graphopt.experiment.result import no_progress


def monitored_session(runner, words):
    import tensorflow as tf

    from graphopt.experiment.measuring import target_of
    from graphopt.workloads import load_workload

    config, v1 = load_run_config(words), tf.compat.v1
    workload = load_workload(config.workload, target_of(config, None))

    @contextlib.contextmanager
    def job(*hooks):
        with tf.Graph().as_default():
            v1.train.import_meta_graph(workload.graph)
            apart = v1.ConfigProto(isolate_session_state=True)
            with v1.train.MonitoredTrainingSession(cluster.target, hooks=hooks, config=apart) as it:
                yield SessionJob(it, v1.global_variables(), workload)

    with graphopt.LocalCluster({"ps": config.cluster.ps_tasks, "worker": 1}) as cluster:
        return _measure(job, partial(job, graphopt.session_hook(config=config)), config)


class SessionJob:
    first_step_s = 0.0

    def __init__(self, session, variables, workload):
        self._session, self._variables = session, {each.name: each for each in variables}
        batches = [workload.batch(number) for number in range(16)]
        self.workers = [lambda number: session.run(workload.fetches, batches[number % 16])]

    def step(self, number):
        return {"loss": self.workers[0](number)[-1]}

    def get_state(self):
        return self._session.run_step_fn(
            lambda step_context: step_context.session.run(self._variables)
        )

    def set_state(self, state):
        writes = {each.initializer: state[name] for name, each in self._variables.items()}
        feed = {write.inputs[1]: value for write, value in writes.items()}
        self._session.run_step_fn(lambda step_context: step_context.session.run(list(writes), feed))


def mirrored_fit(runner, words):
    """In a process of its own, since TensorFlow's devices are set once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_fit, words).result()


def _fit(words):
    import tensorflow as tf
    from models.keras_embeddings import ROWS, TABLES, click_model, dataset, keras

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy, config = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), load_run_config(words)

    def job(prepare=lambda model: model):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = click_model(keras, TABLES, ROWS)
            model.compile("adagrad", keras.losses.BinaryCrossentropy(from_logits=True))
            model.optimizer.build(model.trainable_variables)
        return contextlib.nullcontext(FitJob(prepare(model), dataset(TABLES, ROWS, 512)))

    optimized = partial(job, partial(graphopt.optimize_fit, config=config))
    return _measure(job, optimized, config)


class FitJob:
    """Its timed steps are those of one long `fit`, which a callback holds up between them."""

    first_step_s = 0.0

    def __init__(self, model, data):
        self._variables = dict(enumerate([*model.weights, *model.optimizer.variables]))
        self._fit, self._data = partial(model.fit, verbose=0, shuffle=False), data
        self._may_go, self._has_gone = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._fit_for_ever, daemon=True)
        self.workers = [self._next_batch]

    def _fit_for_ever(self):
        import keras

        def wait(batch, logs):
            self._has_gone.release()
            self._may_go.acquire()

        self._fit(self._data, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=wait)])

    def _next_batch(self, number):
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._may_go.release()
        if not self._has_gone.acquire(timeout=120):
            raise TimeoutError("fit took no step")

    def step(self, number):
        import numpy as np

        return {"loss": np.float32(self._fit(self._data.skip(number).take(1)).history["loss"])}

    def get_state(self):
        return {str(number): each.numpy() for number, each in self._variables.items()}

    def set_state(self, state):
        for number, each in self._variables.items():
            each.assign(state[str(number)])


def _measure(open_stock, open_optimized, config):
    from graphopt.comparison.steps import Inline
    from graphopt.experiment.timing import time_in_turn
    from graphopt.experiment.verify import verify

    with open_stock() as stock, open_optimized() as optimized:
        verify(stock, optimized, open_stock, config.verify.steps, None, no_progress)
        *times, speedup = time_in_turn(stock, optimized, config.timing, Inline(), no_progress)
    return speedup.metrics() | times[0].metrics("baseline") | times[1].metrics("optimized")
