"""`workload=file` with SavedModels, and what it writes."""

import filecmp
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from graphopt import GraphOptError
from graphopt.cluster.traffic import transfers_in
from graphopt.config.loading import load_run_config
from graphopt.experiment.runner import Runner
from graphopt.formats.saved_model import read_saved_model
from graphopt.workloads import Target, load_workload
from tests.experiment.support import assert_cut_was_estimated
from tests.functions.support import on_coordinator, transfers
from tests.harness import assert_same, model, session_config, v1

TABLES = 8
INPUTS = {"ids": np.arange(3 * TABLES).reshape(3, TABLES), "word": np.array([b"b", b"c", b"?"])}


def score(tables, words, ids, word):
    rows = [tf.gather(table, ids[:, n]) * (n + 1) for n, table in enumerate(tables)]
    return tf.reduce_sum(tf.concat(rows, 1), 1) + tf.cast(words.lookup(word), tf.float32)


def vocabulary(path):
    index = tf.lookup.TextFileIndex
    source = tf.lookup.TextFileInitializer(
        path, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    return tf.lookup.StaticHashTable(source, -1)


def save_v2(folder, words):
    module = tf.Module()
    module.unused = tf.Variable(1.0)
    module.tables = [tf.Variable(tf.random.normal([50, 4])) for _ in range(TABLES)]
    module.words = vocabulary(words)
    specs = [
        tf.TensorSpec([None, TABLES], tf.int64, "ids"),
        tf.TensorSpec([None], tf.string, "word"),
    ]
    module.score = tf.function(
        lambda ids, word: {"score": score(module.tables, module.words, ids, word)}, specs
    )
    total = tf.function(lambda: {"total": tf.add_n(module.tables)}, [])
    tf.saved_model.save(module, folder, {"serving_default": module.score, "total": total})


def save_v1(folder, words):
    with tf.Graph().as_default(), v1.Session() as session:
        tables = [v1.get_variable(f"t{n}", [50, 4], use_resource=n > 1) for n in range(TABLES)]
        inputs = {
            "ids": v1.placeholder(tf.int64, [None, TABLES]),
            "word": v1.placeholder(tf.string, [None]),
        }
        signature = v1.saved_model.predict_signature_def
        signatures = {
            "serving_default": signature(
                inputs, {"score": score(tables, vocabulary(words), **inputs)}
            ),
            "total": signature({"ids": inputs["ids"]}, {"total": tf.add_n(tables)}),
        }
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        assets = v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS)
        builder.add_meta_graph_and_variables(
            session, ["serve"], signatures, assets, main_op=v1.tables_initializer()
        )
        builder.save()


def run(path, *words):
    with Runner() as runner:
        settings = ["workload=file", f"workload.path='{path}'", "timing.enabled=false", *words]
        return runner.run(load_run_config(settings))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each version of TensorFlow: the original, the rewritten model, and the run's result."""
    root, made = tmp_path_factory.mktemp("saved models"), {}
    (root / "words.txt").write_text("a\nb\nc\n")
    for version, save in {1: save_v1, 2: save_v2}.items():
        source, output = root / f"v{version}", root / f"fast v{version}"
        save(source, str(root / "words.txt"))
        made[version] = source, output, run(source, "cluster.ps=2", f"output='{output}'")
        assert read_saved_model(output) != read_saved_model(source)
    (root / "words.txt").unlink()
    return made


@pytest.mark.parametrize("version", [1, 2])
def test_the_run_verifies_it_and_keeps_its_files(models, version):
    source, output, result = models[version]
    assert result.verification.tensors > TABLES
    assert len(result.optimized.transfers) <= 0.6 * len(result.baseline.transfers)
    assert_cut_was_estimated(result)
    assert result.baseline.stored_bytes.keys() == {"/job:ps/task:0", "/job:ps/task:1"}
    for file in [*source.glob("assets/*"), *source.glob("variables/*")]:
        assert filecmp.cmp(file, output / file.relative_to(source), shallow=False)
    assert b"/job:" not in (output / "saved_model.pb").read_bytes()
    before, after = (read_saved_model(folder).meta_graphs[0] for folder in (source, output))
    assert before.signature_def == after.signature_def
    assert before.graph_def != after.graph_def


LOAD_AND_COMPARE = """
import sys
import numpy as np, tensorflow as tf
ids, word = tf.reshape(tf.range(24, dtype=tf.int64), [3, 8]), tf.constant(["b", "c", "?"])
for pair in zip(sys.argv[1::2], sys.argv[2::2]):
    models = [tf.saved_model.load(folder) for folder in pair]
    old, new = (m.signatures["serving_default"](ids=ids, word=word)["score"] for m in models)
    np.testing.assert_allclose(new, old, rtol=1e-6)
    given = {"ids": ids} if models[0].signatures["total"].structured_input_signature[1] else {}
    np.testing.assert_equal(*(m.signatures["total"](**given)["total"].numpy() for m in models))
assert "graphopt" not in sys.modules
"""


def test_it_loads_without_a_cluster_or_graphopt(models):
    folders = [folder for source, output, _ in models.values() for folder in (source, output)]
    subprocess.run([sys.executable, "-c", LOAD_AND_COMPARE, *folders], check=True)


@on_coordinator
def test_under_a_strategy_it_makes_the_transfers_that_were_measured(job, models):
    source, output, result = models[2]
    with job.strategy.scope():
        loaded = [tf.saved_model.load(str(folder)) for folder in (source, output)]
    inputs = {key: tf.constant(value) for key, value in INPUTS.items()}
    stock, fast = (each.signatures["serving_default"] for each in loaded)
    assert_same(stock(**inputs), fast(**inputs))
    made = transfers(lambda: fast(**inputs))
    assert len(made) <= len(result.optimized.transfers) + 2, (made, result.optimized.transfers)
    assert len(made) <= len(transfers(lambda: stock(**inputs))) / 2


def test_a_version_1_model_is_as_fast_under_a_device_setter(models, four_ps):
    _, output, result = models[1]
    with model(2), v1.Session(four_ps.target, config=session_config()) as session:
        meta = v1.saved_model.load(session, ["serve"], str(output))
        signature, metadata = meta.signature_def["serving_default"], v1.RunMetadata()
        feed = {signature.inputs[key].name: value for key, value in INPUTS.items()}
        options = v1.RunOptions(output_partition_graphs=True)
        session.run(signature.outputs["score"].name, feed, options, metadata)
    made = len(transfers_in(metadata))
    assert 0 < made <= len(result.optimized.transfers) <= 0.6 * len(result.baseline.transfers)


@pytest.mark.parametrize("version", [1, 2])
def test_it_is_one_host_unless_ps_tasks_are_asked_for(models, version, tmp_path):
    source = models[version][0]
    result = run(source, "mode=optimize", f"output={tmp_path}/out")
    assert not result.baseline.transfers and "cluster.ps" in result.remarks[0]
    assert read_saved_model(tmp_path / "out") == read_saved_model(source)


@pytest.mark.parametrize("version", [1, 2])
def test_batches_go_by_the_signatures_input_names(models, version, tmp_path):
    words = ["workload=file", f"workload.path='{models[version][0]}'"]
    config = load_run_config([*words, f"workload.batches='{tmp_path}/b.npz'"]).workload
    np.savez(tmp_path / "b.npz", **INPUTS)
    workload = load_workload(config, Target())
    inputs = workload.graph.signature_def["serving_default"].inputs
    assert {key: workload.batch(0)[inputs[key].name].tolist() for key in inputs} == {
        key: value.tolist() for key, value in INPUTS.items()
    }
    np.savez(tmp_path / "b.npz", ids=INPUTS["ids"])
    with pytest.raises(GraphOptError, match=r"no values for word$"):
        load_workload(config, Target())


def test_only_the_chosen_signatures_are_rewritten(models, tmp_path):
    source = models[2][0]
    run(
        source,
        "mode=optimize",
        "cluster.ps=2",
        "workload.signatures=[total]",
        f"output={tmp_path}/out",
    )
    before, after = (read_saved_model(f).meta_graphs[0] for f in (source, tmp_path / "out"))
    calls = {node.name: node for node in before.graph_def.node}
    total = calls[before.signature_def["total"].outputs["total"].name.partition(":")[0]]
    old, new = (
        {f.signature.name: f for f in m.graph_def.library.function} for m in (before, after)
    )
    assert [name for name in old if old[name] != new[name]] == [total.attr["f"].func.name]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["workload.signatures=[nope]"], "from: serving_default, total"),
        (["workload.fetches=[x]"], "takes workload.signatures"),
        (["passes.fuse_and_shard.num_shards=2"], "variable_partitioner"),
        (["output='{source}/inside'"], "in the input model"),
        (["output='{output}'"], "new or empty folder"),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_mistakes_are_refused(models, version, words, message):
    source, output, _ = models[version]
    with pytest.raises(GraphOptError, match=message):
        run(source, *(word.format(source=source, output=output) for word in words))


def test_a_damaged_folder_is_refused(models, tmp_path):
    with pytest.raises(GraphOptError, match="is not a SavedModel"):
        run(tmp_path)
    broken = shutil.copytree(models[2][0], tmp_path / "broken")
    shutil.rmtree(broken / "variables")
    with pytest.raises(GraphOptError, match="no checkpoint"):
        run(broken)
    (broken / "saved_model.pb").write_bytes((broken / "saved_model.pb").read_bytes()[:999])
    with pytest.raises(GraphOptError, match="truncated"):
        run(broken)
