"""What the library calls do around a rewrite: the switch, the log line and faults."""

import dataclasses
import logging
import subprocess
import sys
from importlib import metadata

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.api.settings import load_settings
from graphopt.config.loading import load_run_config
from graphopt.config.registry import registered
from graphopt.errors import ConfigError, PassError
from graphopt.graph.devices import Device
from tests.harness import model

PLUGIN = [
    f"plugins=[{__file__.rpartition('tests')[0]}examples/plugin.py]",
    "pipeline=[reciprocals]",
]


def instead_of_a_pass(function):
    last = registered()["coalesce_control"]
    registered()["coalesce_control"] = dataclasses.replace(last, function=function)


def small_graph():
    with model(1) as graph:
        tf.add_n([tf.compat.v1.get_variable(name, [3]) for name in "ab"], name="total")
    return graph.as_graph_def()


def test_disabled_calls_return_what_they_were_given(monkeypatch):
    monkeypatch.setenv("GRAPHOPT_DISABLE", "1")
    step, graph, network = tf.function(lambda: 1.0), small_graph(), keras.Sequential()
    assert graphopt.optimize(step) is graphopt.optimize(overrides=["typo=1"])(step) is step
    assert step.report is None
    assert graphopt.optimize_graph(graph, ["total"]).graph_def is graph
    assert graphopt.optimize_fit(network) is network
    assert "make_train_function" not in vars(network)
    assert graphopt.optimize_graph(graph, ["total"], config=load_run_config()).report.changed
    monkeypatch.setenv("GRAPHOPT_DISABLE", "0")
    assert graphopt.optimize(step) is not step


def test_each_trace_logs_one_line(caplog):
    @graphopt.optimize(overrides=PLUGIN)
    def step(x, divisor):
        return x / divisor

    with caplog.at_level(logging.INFO, "graphopt"):
        for divisor in (2.0, 2.0, 3.0):
            step(tf.constant(1.0), divisor)
    assert [record.getMessage() for record in caplog.records if record.name == "graphopt"] == [
        "step: rewritten by reciprocals (1 x product)",
        "step: unchanged, because its reciprocal would be rounded",
    ]


def test_a_fault_leaves_the_original_running(monkeypatch, caplog):
    def half_done(graph, settings, report):
        for node in graph:
            graph.rewire(node, controls=[])
        raise KeyError("planted")

    instead_of_a_pass(half_done)
    count, graph = tf.Variable(0), small_graph()
    with pytest.raises(PassError, match="planted"):  # as in every other test
        graphopt.optimize_graph(graph, ["total"])
    monkeypatch.delenv("GRAPHOPT_STRICT")
    step = graphopt.optimize(lambda: (count.assign_add(1), None)[1])
    step(), step()
    assert count == 2
    assert graphopt.optimize_graph(graph, ["total"]).graph_def == graph
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert sum("coalesce_control failed" in w and "KeyError: 'planted'" in w for w in warnings) == 2
    with pytest.raises(PassError, match="planted"):
        graphopt.optimize_graph(graph, ["total"], config=load_run_config())
    with pytest.raises(ConfigError, match="absent"):
        graphopt.optimize(lambda: tf.sin(1.0), ["passes.fuse_and_shard.rules=[absent.yaml]"])()


def test_the_original_is_kept_where_the_default_passes_would_send_more():
    def scatter(graph, settings, report):
        for tensor in graph.node("total").inputs:
            for task in (1, 2):
                tensor = graphopt.Builder(graph, "far", Device("ps", None, task))("Neg", tensor)
            graph.rewire(graph.node("total"), [*graph.node("total").inputs[1:], tensor])
        report.rewrote("planted", "total")

    instead_of_a_pass(scatter)
    graph = small_graph()
    result = graphopt.optimize_graph(graph, ["total"])
    assert result.graph_def == graph
    assert "would raise its traffic" in result.report.in_one_line()
    asked = ["passes.fuse_transfers.min_tensors=3"]
    assert graphopt.optimize_graph(graph, ["total"], overrides=asked).graph_def != graph


def test_config_may_be_a_dict_or_a_path_with_a_scheme():
    with tf.io.gfile.GFile("ram://bucket/best.yaml", "wb") as file:
        file.write("passes: {fuse_transfers: {max_bytes: 7}}\r\n".encode("utf-8-sig"))
    for config in ("ram://bucket/best.yaml", {"passes": {"fuse_transfers": {"max_bytes": 7}}}):
        assert load_settings([], config).passes.fuse_transfers.max_bytes == 7
    for config, cause in (
        ("none://bucket/best.yaml", "cannot read none://bucket/best.yaml: .*scheme"),
        ({"pases": {}}, "did you mean 'passes'"),
        ({"passes": {"fuse_transfers": {"max_bytes": np.ones(2)}}}, "max_bytes"),
        (3, "a YAML file's path or a dict"),
    ):
        with pytest.raises(ConfigError, match=cause):
            load_settings([], config)


def test_a_path_with_a_comma(tmp_path):
    (file := tmp_path / "a,b.meta").touch()
    assert load_run_config(["workload=file", f"workload.path={file}"]).workload.path == str(file)
    with pytest.raises(ConfigError, match="\"output='a,b'\""):
        load_run_config(["output=a,b"])
    assert load_run_config(["output='a,b'"]).output == "a,b"


def test_the_version_and_what_the_library_imports():
    assert graphopt.__version__ == metadata.version("graphopt")
    program = """
import sys, tensorflow as tf
heavy = {"mlflow", "matplotlib", "scipy", "jinja2"}
sys.modules.update(dict.fromkeys(heavy))  # so that importing one fails
import graphopt
for name in graphopt.__all__:
    getattr(graphopt, name)
with tf.Graph().as_default() as graph:
    with tf.device("/job:ps"):
        tables = [tf.compat.v1.get_variable(name, [9999, 8]) for name in "ab"]
    loss = tf.add_n([tf.nn.l2_loss(t) + tf.reduce_sum(tf.gather(t, [1, 2])) for t in tables])
    train = tf.compat.v1.train.AdagradOptimizer(0.1).minimize(loss)
assert graphopt.optimize_graph(graph, [train], overrides=["cluster.gpus=1"]).report.changed
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("stage", ["pipeline", "prepare"])
def test_a_pass_that_asks_for_a_missing_node_has_the_fault_itself(monkeypatch, caplog, stage):
    monkeypatch.delenv("GRAPHOPT_STRICT")
    settings = dataclasses.make_dataclass("Settings", [])
    graphopt.register_pass("trips", settings)(lambda graph, *_: graph.node("missing"))
    graph = small_graph()
    result = graphopt.optimize_graph(graph, ["total"], overrides=[f"{stage}=[trips]"])
    assert result.graph_def is graph and "the pass trips failed" in caplog.text
