import gc
import os
import shutil
import signal
import sys
from collections import Counter

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["GRAPHOPT_STRICT"] = "1"  # a fault must fail the test, not fall back to the original

import absl.logging
import pytest
from hypothesis.internal.conjecture import providers

from graphopt.cluster.local import LocalCluster, start_launcher

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

start_launcher()  # it imports TensorFlow while this process does

# absl closes its stream when a library reconfigures logging, so it must not hold pytest's.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__

# Hypothesis also draws the literals of whichever modules are loaded, so a seed alone would give
# other examples for each selection of tests.
providers._get_local_constants = lambda: providers._local_constants


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="also those that `every` leaves out")


def pytest_collection_modifyitems(config, items):
    seen, left_out = Counter(), []
    for item in [] if config.getoption("--all-cases") else items:
        if every := item.get_closest_marker("every"):
            test = item.path, item.originalname
            left_out += [item] if seen[test] % every.args[0] else []
            seen[test] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects, which each collection would otherwise walk


@pytest.fixture(scope="session")
def four_ps():
    """Four ps tasks and a worker with two devices that stand in for GPUs."""
    with LocalCluster({"ps": 4, "worker": 1}, gpus=2) as cluster:
        yield cluster


@pytest.fixture
def compare(four_ps):
    """`with compare(graph, fetches, overrides) as both:` gives a `harness.Both`."""
    from tests.harness import Both

    return lambda *args, **kwargs: Both(four_ps.target, *args, **kwargs)


@pytest.fixture
def v1_control_flow():
    """tf.cond and tf.while_loop make Switch and Merge nodes, as in graphs from TensorFlow 1."""
    import tensorflow as tf

    tf.compat.v1.disable_control_flow_v2()
    yield
    tf.compat.v1.enable_control_flow_v2()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
