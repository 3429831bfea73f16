"""Files as jobs leave them: folders, events, pipelines that are gone, and ops of other makers."""

import shutil
import subprocess

import numpy as np
import pytest
import tensorflow as tf

from graphopt import optimize_graph
from graphopt.config.loading import load_run_config
from graphopt.errors import ConfigError, GraphError, OutputError, WorkloadError
from graphopt.experiment import summary
from graphopt.experiment.runner import Runner
from graphopt.formats.files import read_graph
from graphopt.graph.devices import Device
from graphopt.graph.protos import copy_of

v1 = tf.compat.v1
FEATURES = {
    "bag": tf.io.VarLenFeature(tf.string),
    "id": tf.io.FixedLenFeature([], tf.int64),
    "label": tf.io.FixedLenFeature([1], tf.float32),
}


def build(records, ps=2, cache=None):
    """As an Estimator builds it: parsed records, and Adam on resource variables."""
    with v1.device(v1.train.replica_device_setter(ps)):
        data = tf.data.TFRecordDataset(str(records))
        data = data.cache(str(cache)) if cache else data
        data = data.repeat().batch(8).map(lambda batch: tf.io.parse_example(batch, FEATURES))
        iterator = v1.data.make_initializable_iterator(data)
        v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, iterator.initializer)
        batch = iterator.get_next()
        bag = batch["bag"].with_values(tf.strings.to_hash_bucket_fast(batch["bag"].values, 20))
        tables = [v1.get_variable(name, [20, 4]) for name in ("bags", "ids")]
        net = tf.nn.embedding_lookup_sparse(tables[0], bag, None) + tf.gather(
            tables[1], batch["id"]
        )
        for layer in range(4):
            net = tf.tanh(net @ v1.get_variable(f"kernel_{layer}", [4, 4]))
        loss = tf.reduce_mean(tf.square(net - batch["label"]))
        step = v1.train.get_or_create_global_step()
        return v1.train.AdamOptimizer().minimize(loss, step, name="train")


@pytest.fixture(scope="module")
def job(tmp_path_factory, four_ps):
    """The folder of a job that took three steps, moved since, and its records."""
    root = tmp_path_factory.mktemp("job")
    with tf.io.TFRecordWriter(str(root / "records")) as file:
        example = tf.train.Example()
        example.features.feature["bag"].bytes_list.value.extend([b"a", b"b"])
        example.features.feature["id"].int64_list.value.append(7)
        example.features.feature["label"].float_list.value.append(1)
        file.write(example.SerializeToString())
    with tf.Graph().as_default():
        train = build(root / "records")
        config = v1.ConfigProto(isolate_session_state=True)
        with v1.train.MonitoredTrainingSession(
            four_ps.target, checkpoint_dir=str(root / "first"), config=config
        ) as session:
            for _ in range(3):
                session.run(train)
        v1.summary.FileWriterCache.get(str(root / "first")).flush()
    return (root / "first").rename(root / "my model"), root / "records"


@pytest.fixture(scope="module")
def run():
    with Runner() as runner:

        def run(path, *words):
            settings = ["workload=file", f"workload.path='{path}'", "timing.enabled=false"]
            return runner.run(load_run_config([*settings, *words]))

        yield run


def written(path, graph):
    path.write_bytes(getattr(graph, "as_graph_def", lambda: graph)().SerializeToString())
    return path


@pytest.mark.parametrize(
    ("name", "without", "step"),
    [
        ("", [], 3),
        ("model.ckpt-0", [], 0),
        ("model.ckpt-3.index", [], 3),
        ("", ["checkpoint", "*.meta"], 3),
        ("", ["*.meta", "graph.pbtxt"], 3),
    ],
)
def test_a_folder_or_a_checkpoint_brings_its_graph(
    load, started, job, tmp_path, name, without, step
):
    folder = shutil.copytree(job[0], tmp_path / "a copy", ignore=shutil.ignore_patterns(*without))
    workload = load("file", f"path='{folder / name}'")
    assert workload.fetches == ("train",) and not workload.synthetic
    session = started(workload)
    session.run(workload.fetches)
    assert session.run("global_step/Read/ReadVariableOp:0") == step + 1


def test_an_event_file_is_read_up_to_where_it_breaks_off(load, job, tmp_path):
    (events,) = job[0].glob("events.*")
    (copy := tmp_path / events.name).write_bytes(events.read_bytes()[:-5])
    workload = load("file", f"path='{copy}'", runs=False)
    assert workload.fetches == ("train",)
    assert read_graph(workload.form.write(workload.graph, tmp_path))[0] == workload.graph
    copy.write_bytes(events.read_bytes()[:100])
    with pytest.raises(GraphError, match="holds no graph"):
        load("file", f"path='{copy}'")


def test_no_file_of_the_job_is_written_over(load, job):
    form = load("file", f"path='{job[0]}'", runs=False).form
    for output in (job[0], job[0] / "graph.pbtxt", job[0] / "model.ckpt-0.meta"):
        with pytest.raises(OutputError, match="is an input"):
            form.destination(output)


def test_a_pipeline_whose_files_are_gone_is_cut_off(run, tmp_path):
    with tf.Graph().as_default() as graph:
        build(tmp_path / "gone")
    result = run(written(tmp_path / "a.pb", graph), f"output='{tmp_path}/b.pb'")
    assert result.synthetic_feeds and result.verification.share == 1
    assert len(result.optimized.transfers) < 0.6 * len(result.baseline.transfers)
    assert any("gone" in note and "cut at" in note for note in summary.notes(result))
    assert "IteratorGetNext" in {node.op for node in read_graph(tmp_path / "b.pb")[0].node}


def test_a_pipeline_that_would_write_files_is_never_tried(load, job, tmp_path):
    with tf.Graph().as_default() as graph:
        build(job[1], cache=tmp_path / "cache")
    workload = load("file", f"path='{written(tmp_path / 'a.pb', graph)}'")
    assert workload.synthetic and "would write files" in workload.remarks[-1]
    assert not list(tmp_path.glob("cache*"))


def test_a_pipeline_with_an_op_that_was_removed_is_cut_off(run, job, tmp_path):
    graph_def, _ = read_graph(job[0] / "graph.pbtxt")
    next(node for node in graph_def.node if node.op == "RepeatDataset").op = "RemovedDataset"
    result = run(written(tmp_path / "a.pb", graph_def))
    assert result.verification and "no op RemovedDataset" in result.remarks[-1]
    assert b"RemovedDataset" in result.optimized_graph


def test_a_pipeline_that_runs_dry_names_the_way_out(run, tmp_path):
    with tf.Graph().as_default() as graph:
        value = v1.data.make_one_shot_iterator(tf.data.Dataset.range(1)).get_next()
        v1.get_variable("sum", initializer=np.int64(1)).assign_add(value + 1, name="train")
    with pytest.raises(WorkloadError, match=r"End of sequence.*workload\.batches"):
        run(written(tmp_path / "a.pb", graph), "workload.fetches=[train]")


def test_a_graph_without_devices_is_dealt_out_only_if_asked(run, job, tmp_path):
    graphs = {}
    for ps in (0, 3):
        with tf.Graph().as_default() as graphs[ps]:
            build(job[1], ps)
    path = written(tmp_path / "a.pb", graphs[0])
    alone = run(path, "mode=optimize")
    assert not alone.baseline.transfers and "names no devices" in summary.notes(alone)[-1]
    dealt = run(path, "cluster.ps=3", f"output='{tmp_path}/b.pb'")
    assert len(dealt.optimized.transfers) < len(dealt.baseline.transfers)

    def tasks(graph_def):
        return {
            n.name: Device.parse(n.device).host for n in graph_def.node if n.op == "VarHandleOp"
        }

    assert tasks(read_graph(tmp_path / "b.pb")[0]) == tasks(graphs[3].as_graph_def())


def averaged_gradients(resource):
    """Each gradient passes through a Snapshot, and each update is an ApplyGradientDescent."""
    with tf.Graph().as_default() as graph, v1.device(v1.train.replica_device_setter(2)):
        weights = [v1.get_variable(f"w{k}", [3], use_resource=resource) for k in range(8)]
        loss = tf.reduce_sum(tf.square(tf.add_n(weights)))
        shared = [tf.raw_ops.Snapshot(input=each) for each in tf.gradients(loss, weights)]
        optimizer = v1.train.GradientDescentOptimizer(0.01)
        optimizer.apply_gradients(zip(shared, weights, strict=True), name="train")
        v1.global_variables_initializer()
    return graph.as_graph_def()


def renamed(graph_def, names):
    copy = copy_of(graph_def)
    for node in copy.node:
        node.op = names.get(node.op, node.op)
    return copy


@pytest.mark.parametrize("resource", [True, False])
def test_unknown_ops_stay_and_the_rest_is_optimized(four_ps, resource):
    stock = averaged_gradients(resource)
    update = "Resource" * resource + "ApplyGradientDescent"
    foreign = {"Snapshot": "HorovodAllreduce", update: "TheirOwnUpdate"}
    result = optimize_graph(renamed(stock, foreign), ["train"], keep=["init"])
    reads = [each for each in result.report.after.transfers if each.bytes and "ps" in each.source]
    assert len(reads) == 2
    states = []
    for graph_def in (stock, renamed(result.graph_def, {b: a for a, b in foreign.items()})):
        config = v1.ConfigProto(isolate_session_state=True)
        with tf.Graph().as_default(), v1.Session(four_ps.target, config=config) as session:
            tf.graph_util.import_graph_def(graph_def, name="")
            for k in range(8):
                assign = session.graph.get_operation_by_name(f"w{k}/Assign")
                session.run(assign, {assign.inputs[1]: [k, 1, 2]})
            session.run("train")
            read = "Read/ReadVariableOp" if resource else "read"
            states.append(session.run([f"w{k}/{read}:0" for k in range(8)]))
    np.testing.assert_allclose(*states, rtol=1e-6)
    assert states[0][0][0] == pytest.approx(-0.56)


def test_a_function_with_an_unknown_op_stays_a_call(run, tmp_path):
    with tf.Graph().as_default() as graph, v1.device(v1.train.replica_device_setter(1)):
        weights = [v1.get_variable(f"w{k}", [3]) for k in range(4)]
        shared = tf.function(lambda x: tf.raw_ops.Snapshot(input=x))(tf.add_n(weights))
    graph_def = graph.as_graph_def()
    (function,) = graph_def.library.function
    next(node for node in function.node_def if node.op == "Snapshot").op = "HorovodAllreduce"
    path = written(tmp_path / "a.pb", graph_def)
    result = run(path, "mode=optimize", f"workload.fetches=[{shared.name}]")
    assert len(result.report.after.transfers) == 1 and "HorovodAllreduce" in str(result.report)


def test_a_file_with_unknown_ops_can_be_rewritten_but_not_run(run, tmp_path):
    graph_def = renamed(averaged_gradients(True), {"Snapshot": "HorovodAllreduce"})
    path = written(tmp_path / "a.meta", v1.MetaGraphDef(graph_def=graph_def))
    result = run(path, "mode=optimize", f"output='{tmp_path}/b.meta'")
    assert result.report.changed and "HorovodAllreduce" in result.remarks[-1]
    nodes = read_graph(tmp_path / "b.meta")[0].graph_def.node
    assert [node.op for node in nodes].count("HorovodAllreduce") == 8
    with pytest.raises(WorkloadError, match=r"op HorovodAllreduce.*cluster\.op_libraries"):
        run(path)
    with pytest.raises(ConfigError, match=r"cluster\.op_libraries.*absent\.so"):
        run(path, "cluster.op_libraries=[absent.so]")


# TensorFlow's C interface, declared here since its headers take long to compile.
PASS_ON = """
void *TF_NewStatus(), *TF_NewOpDefinitionBuilder(const char *);
void TF_OpDefinitionBuilderAddAttr(void *, const char *);
void TF_OpDefinitionBuilderAddInput(void *, const char *);
void TF_OpDefinitionBuilderAddOutput(void *, const char *);
void TF_RegisterOpDefinition(void *, void *);
void TF_RegisterKernelBuilder(const char *, void *, void *);
void *TF_NewKernelBuilder(const char *, const char *, void *, void (*)(void *, void *), void *);
void TF_GetInput(void *, int, void **, void *), TF_SetOutput(void *, int, void *, void *);

static void compute(void *kernel, void *context) {
  void *status = TF_NewStatus(), *tensor;
  TF_GetInput(context, 0, &tensor, status);
  TF_SetOutput(context, 0, tensor, status);
}

__attribute__((constructor)) static void add_op(void) {
  void *status = TF_NewStatus(), *op = TF_NewOpDefinitionBuilder("PassOn");
  TF_OpDefinitionBuilderAddAttr(op, "T: type");
  TF_OpDefinitionBuilderAddInput(op, "input: T");
  TF_OpDefinitionBuilderAddOutput(op, "output: T");
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder("PassOn", TF_NewKernelBuilder("PassOn", "CPU", 0, compute, 0), status);
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_a_library_of_custom_ops_is_loaded_on_every_task(run, tmp_path):
    library = tmp_path / "pass_on.so"
    # Linking the real library is slow, and an empty one of its name leads the loader to it too.
    empty, cc = tmp_path / "empty.so", ["cc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none"]
    for source, words in (
        ("", ["-o", empty, "-Wl,-soname,libtensorflow_cc.so.2"]),
        (PASS_ON, ["-o", library, "-Wl,--no-as-needed", empty]),
    ):
        subprocess.run([*cc, *words], input=source, text=True, check=True)
    path = written(tmp_path / "a.pb", renamed(averaged_gradients(True), {"Snapshot": "PassOn"}))
    assert run(path, f"cluster.op_libraries=['{library}']").verification.changed == 3 * 8 * 3


@pytest.mark.parametrize("parser", ["ParseExample", "ParseExampleV2", "ParseSingleExample"])
def test_made_up_examples_suit_each_parser(load, started, tmp_path, parser):
    with tf.Graph().as_default() as graph:
        given = v1.placeholder(tf.string, [] if "Single" in parser else [None])
        options = {
            "serialized": tf.identity(given),
            "sparse_keys": ["bag"],
            "dense_keys": ["pair"],
            "dense_defaults": [tf.zeros([0])],  # so the feature is required
            "sparse_types": [tf.string],
            "dense_shapes": [[2]],
        }
        options |= {"num_sparse": 1} if parser != "ParseExample" else {}
        options |= {"names": tf.constant([], tf.string)} if "Single" not in parser else {}
        if "V2" in parser:
            none = tf.constant([], tf.string)
            options |= {"ragged_keys": none, "ragged_value_types": [], "ragged_split_types": []}
        parsed = getattr(tf.raw_ops, parser)(**options)
    names = parsed.sparse_values[0].name, parsed.dense_values[0].name
    path = written(tmp_path / "a.pb", graph)
    workload = load("file", f"path='{path}'", f"fetches={list(names)}")
    bag, pair = started(workload).run(names, workload.batch(0))
    assert len(bag) >= pair.size / 2 and pair.shape[-1] == 2 and pair.all()
