import dataclasses
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import yaml

import graphopt
from graphopt.cli import run_command
from graphopt.config import plugins
from graphopt.config.loading import load_optimizer_config, load_run_config
from graphopt.errors import ConfigError, PassError
from tests.harness import model

ROOT = Path(__file__).parents[2]
EXAMPLE = f"plugins=[{ROOT}/examples/plugin.py]"
ALONE = [EXAMPLE, "pipeline=[reciprocals]"]
MINE = """\
import dataclasses, enum, graphopt

class Side(enum.Enum):
    left = 1
    right = 2

@dataclasses.dataclass(frozen=True)
class Settings:
    side: Side = Side.left

@graphopt.register_pass({name!r}, Settings)
def run(graph, settings, report):
    report.skip("all", settings.side.name)
"""


def quotients():
    with model(1) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [4], name="x")
        weight = tf.compat.v1.get_variable("w", [4])
        looped = tf.while_loop(lambda y: y[0] > 1, lambda y: [y / 2.0], [x])[0]
        result = tf.identity(x * weight / 4.0 + x / 3.0 + looped, "result")
    return graph, x, result


def test_the_example_rewrites_and_keeps_the_results(compare):
    graph, x, result = quotients()
    for words, count in (([], 2), (["passes.reciprocals.exact=false"], 3)):
        with compare(graph, [result], [*ALONE, *words]) as both:
            both.run({x: np.float32([9, 2, 3, 4])})
            assert len(both.rewrites("reciprocals")) == count
            assert [n.op for n in both.nodes.values()].count("RealDiv") == 3 - count


def test_a_plugin_serves_functions():
    step = graphopt.optimize(tf.function(lambda x: x / 8.0), ALONE)
    assert step(tf.constant(2.0)) == 0.25
    assert "reciprocals (1 x product)" in step.report.in_one_line()


@pytest.mark.parametrize("load", [load_optimizer_config, load_run_config])
def test_its_keys_are_checked(load):
    assert not load(["passes.reciprocals.exact=false", EXAMPLE]).passes.reciprocals.exact
    for word, cause in {
        "passes.reciprocals.exakt=1": "did you mean 'passes.reciprocals.exact'",
        "passes.reciprocals.min_elements=many": "passes.reciprocals.min_elements: Value 'many'",
        "passes.reciprocals.min_elements=0": "passes.reciprocals: min_elements must be at least 1",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            load([EXAMPLE, word])


@pytest.mark.parametrize("load", [load_optimizer_config, load_run_config])
def test_an_experiment_file_names_a_plugin_whose_settings_can_be_stored(load, tmp_path):
    (tmp_path / "my pass.py").write_text(MINE.format(name="mine"))
    file = tmp_path / "try.yaml"
    file.write_text(f"plugins: [{tmp_path}/my pass.py]\npasses: {{mine: {{side: right}}}}")
    config = load([f"experiment={file}"])
    assert config.settings("mine").side.name == "right"
    assert yaml.safe_load(yaml.safe_dump(config.to_dict()))["passes"]["mine"]["side"] == "right"


def test_another_process_loads_the_plugins_of_a_config_without_tensorflow():
    program = (
        "import pickle, sys; config = pickle.load(sys.stdin.buffer);"
        "sys.exit(config.settings('reciprocals').exact or 'tensorflow' in sys.modules)"
    )
    config = pickle.dumps(load_run_config([EXAMPLE, "passes.reciprocals.exact=false"]))
    subprocess.run([sys.executable, "-c", program], input=config, check=True)


def test_an_installed_package_registers_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "their_passes.py").write_text(MINE.format(name="theirs"))
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1")
    (info / "entry_points.txt").write_text("[graphopt.passes]\ntheirs = their_passes")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "_installed", plugins._installed.__wrapped__)
    assert load_optimizer_config(["pipeline=[theirs]"]).runs("theirs")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("\nimport nowhere", r"failed at .*bad.py:2: ModuleNotFoundError"),
        ("def (", "SyntaxError"),
        (MINE.format(name="push_down"), "the pass name 'push_down' is in use"),
        (MINE.format(name="a.b"), "a word such as my_pass"),
        (MINE.format(name="a").replace(" = Side.left", ""), "passes.a.side needs a default"),
        ("import graphopt; graphopt.register_pass('a', dict)", "must be a dataclass"),
        (None, "there is no file"),
    ],
)
def test_a_bad_plugin_gets_a_short_error(tmp_path, code, cause):
    if code:
        (tmp_path / "bad.py").write_text(code)
    with pytest.raises(ConfigError, match=f"^plugin .*bad.py.*{cause}") as raised:
        load_run_config([f"plugins=[{tmp_path}/bad.py]"])
    assert "\n" not in str(raised.value)


def test_the_graph_is_checked_after_an_outside_pass():
    @graphopt.register_pass("cycle", dataclasses.make_dataclass("Settings", []))
    def cycle(graph, settings, report):
        if not graph.closed:
            graph.rewire(graph.node("x"), controls=[graph.node("result")])

    with pytest.raises(PassError, match="the pass cycle left an invalid graph"):
        graphopt.optimize_graph(quotients()[0], ["result"], overrides=["pipeline=[cycle]"])


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launcher_sweeps_its_keys(tmp_path, monkeypatch, launcher):
    from joblib.externals.loky import get_reusable_executor

    monkeypatch.chdir(tmp_path)
    Path("graph.pb").write_bytes(quotients()[0].as_graph_def().SerializeToString())
    words = ["workload=file", "workload.path=graph.pb", "workload.fetches=[result]", *ALONE]
    words += ["mode=optimize", "tracking.enabled=false", f"hydra/launcher={launcher}"]
    try:
        assert run_command(["-m", *words, "passes.reciprocals.exact=true,false"]) == 0
    finally:
        get_reusable_executor().shutdown()
    results = [
        json.loads(p.read_text()) for p in sorted(tmp_path.glob("multirun/*/*/?/result.json"))
    ]
    assert [each["metrics"]["passes/reciprocals/rewrites"] for each in results] == [2, 3]


def test_the_graph_is_dumped_after_each_pass(tmp_path):
    words = [*ALONE, f"dump={tmp_path}/my dump"]
    graphopt.optimize_graph(quotients()[0], ["result"], overrides=words)

    def divisions(stage):
        (file,) = tmp_path.glob(f"my dump/000_graph/*_{stage}/events.out.tfevents*")
        (event,) = tf.compat.v1.train.summary_iterator(str(file))
        return [n.op for n in tf.compat.v1.GraphDef.FromString(event.graph_def).node].count(
            "RealDiv"
        )

    assert [divisions("input"), divisions("hoist_reads"), divisions("reciprocals")] == [2, 2, 1]
    assert len(list(tmp_path.glob("my dump/*"))) == 3  # with the loop's condition and body
