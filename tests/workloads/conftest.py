import functools

import pytest
import tensorflow as tf

from graphopt.config.loading import load_run_config
from graphopt.workloads import Target, load_workload


@functools.cache
def configured(*words):
    return load_run_config(list(words)).workload


@pytest.fixture
def load():
    def load(name, *settings, **target):
        words = [word if word.startswith("+") else f"workload.{word}" for word in settings]
        return load_workload(configured(f"workload={name}", *words), Target(**target))

    return load


@pytest.fixture
def started(four_ps):
    """Opens an initialised session on a workload."""
    sessions = []

    def start(workload):
        with tf.Graph().as_default():
            tf.graph_util.import_graph_def(workload.graph_def, name="")
            config = tf.compat.v1.ConfigProto(isolate_session_state=True, allow_soft_placement=True)
            sessions.append(tf.compat.v1.Session(four_ps.target, config=config))
        for call in workload.setup:
            sessions[-1].run(list(call.fetches), dict(call.feed))
        return sessions[-1]

    yield start
    for session in sessions:
        session.close()
