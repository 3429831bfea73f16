import codecs
import os

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from graphopt.errors import GraphError, GraphOptError, OutputError, WorkloadError
from graphopt.formats.files import read_graph

v1 = tf.compat.v1


def model(saver=True, resource=True, rows=7):
    with tf.Graph().as_default() as graph, v1.device(v1.train.replica_device_setter(2)):
        ids = v1.placeholder(tf.int64, [None], "ids")
        labels = v1.placeholder(tf.int32, [None], "labels")
        table = v1.get_variable("table", [rows, 4], use_resource=resource)
        kernel = v1.get_variable("kernel", [4, 3], use_resource=resource)
        logits = tf.nn.embedding_lookup(table, ids) @ kernel
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        step = v1.train.get_or_create_global_step()
        v1.train.AdagradOptimizer(0.1).minimize(tf.identity(loss, "loss"), step, name="train")
        tf.identity(table, "contents")
        v1.global_variables_initializer()
        if saver:
            v1.train.Saver()
    return graph


def meta(graph):
    with graph.as_default():
        savers = v1.get_collection("savers")
        return v1.train.export_meta_graph(saver_def=savers[0].saver_def if savers else None)


def saved(path, proto, text=False):
    path.write_bytes(str(proto).encode() if text else proto.SerializeToString())
    return f"path='{path}'"


@pytest.fixture(scope="module")
def graph_def():
    return model().as_graph_def()


@pytest.fixture
def file(tmp_path, graph_def):
    return saved(tmp_path / "my model.pb", graph_def)


@pytest.mark.parametrize(
    ("name", "is_meta", "text"),
    [
        ("a.pb", False, False),
        ("a.pbtxt", False, True),
        ("a.meta", True, False),
        ("text.pb", False, True),
        ("meta.pb", True, False),
        ("meta.pbtxt", True, True),
    ],
)
def test_every_form_trains_and_is_written_as_it_came(load, started, tmp_path, name, is_meta, text):
    graph = model(resource=not text)
    proto = meta(graph) if is_meta else graph.as_graph_def()
    workload = load("file", saved(tmp_path / name, proto, text))
    assert workload.graph == proto
    assert (workload.fetches, workload.setup_ops) == (("train",), ("init",))
    assert workload.synthetic
    session = started(workload)
    before = session.run("contents:0")
    session.run(workload.fetches, workload.batch(0))
    assert not np.array_equal(session.run("contents:0"), before)

    written = workload.form.write(workload.graph, tmp_path / "out")
    again, form = read_graph(written)
    assert (again, form.text, os.listdir(tmp_path / "out")) == (proto, text, [name])


def test_text_as_windows_saves_it(tmp_path, graph_def):
    text = f"# caf\N{LATIN SMALL LETTER E WITH ACUTE}\n{graph_def}".replace("\n", "\r\n")
    (tmp_path / "a.pbtxt").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert read_graph(tmp_path / "a.pbtxt")[0] == graph_def


def test_output_never_replaces_the_input(load, tmp_path, file):
    workload = load("file", file)
    source = tmp_path / "my model.pb"
    (tmp_path / "link").symlink_to(tmp_path)
    os.link(source, tmp_path / "same.pb")
    for output in (source, tmp_path, tmp_path / "link", tmp_path / "same.pb"):
        with pytest.raises(OutputError, match="is an input"):
            workload.form.write(v1.GraphDef(), output)
    with pytest.raises(OutputError, match="is an input"):
        workload.form.write(v1.GraphDef(), tmp_path / "new" / "..")
    with pytest.raises(OutputError, match="not a folder"):
        workload.form.destination(source / "below")
    assert read_graph(source)[0] == workload.graph


def test_a_failed_write_leaves_the_old_output(load, tmp_path, file, monkeypatch):
    workload = load("file", file)
    written = workload.form.write(workload.graph, tmp_path / "out")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OutputError, match="No space left"):
        workload.form.write(v1.GraphDef(), tmp_path / "out")
    assert list(written.parent.iterdir()) == [written]
    assert read_graph(written)[0] == workload.graph


def test_unusable_files_name_their_cause(load, tmp_path, graph_def):
    dangling = v1.GraphDef(node=[v1.NodeDef(name="a", op="NoOp", input=["^gone"])])
    cases = {
        "is empty": b"",
        "truncated": graph_def.SerializeToString()[:-20],
        "truncated or damaged": str(graph_def).encode()[:1000],
        "gone": dangling.SerializeToString(),
    }
    path = tmp_path / "a.pb"
    with pytest.raises(GraphError, match="No such file"):
        load("file", f"path='{path}'")
    for cause, data in cases.items():
        path.write_bytes(data)
        with pytest.raises(GraphError, match=cause):
            load("file", f"path='{path}'")
    os.truncate(path, 2**31)
    with pytest.raises(GraphError, match="2 GiB"):
        load("file", f"path='{path}'")


def test_an_unknown_fetch_gets_a_suggestion(load, file):
    with pytest.raises(GraphError, match="'trian'; did you mean train"):
        load("file", file, "fetches=[trian]")


def test_ambiguous_ops_are_listed(load, tmp_path):
    with tf.Graph().as_default() as graph:
        weight = v1.get_variable("weight", [])
        for name in ("generator", "critic"):
            v1.train.GradientDescentOptimizer(0.1).minimize(weight * weight, name=name)
    for proto in (graph.as_graph_def(), meta(graph)):
        with pytest.raises(WorkloadError, match=r"workload\.fetches from: generator, critic"):
            load("file", saved(tmp_path / "a.pb", proto))

    with tf.Graph().as_default() as graph:
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="w", name="w")
        for name in ("zeros", "ones"):
            tf.raw_ops.AssignVariableOp(resource=handle, value=1.0, name=name)
        tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32, name="read")
    path = saved(tmp_path / "b.pb", graph.as_graph_def())
    with pytest.raises(WorkloadError, match=r"no train op.*read:0"):
        load("file", path)
    with pytest.raises(WorkloadError, match=r"workload\.init, with one of: zeros, ones"):
        load("file", path, "fetches=[read:0]")
    assert load("file", path, "fetches=[read:0]", "init=[ones]").setup_ops == ("ones",)


def test_a_step_that_would_wait_for_ever_can_only_be_rewritten(load, tmp_path):
    with tf.Graph().as_default() as graph:
        tf.identity(tf.queue.FIFOQueue(1, tf.float32).dequeue(name="next"), "out")
    words = saved(tmp_path / "a.pb", graph.as_graph_def()), "fetches=[out:0]"
    with pytest.raises(WorkloadError, match=r"next .* waits for input"):
        load("file", *words)
    assert load("file", *words, runs=False).fetches == ("out:0",)
    np.savez(tmp_path / "b.npz", **{"next@0": 1.0, "next@1": 2.0})
    assert load("file", *words, f"batches='{tmp_path}/b.npz'").batch(1) == {"next:0": 2}


def test_a_step_must_fill_the_very_queue_that_it_waits_on(load, tmp_path):
    with tf.Graph().as_default() as graph:
        first, second = (tf.queue.FIFOQueue(1, tf.float32, name=name) for name in "ab")
        tf.group(first.enqueue(1.0), first.dequeue(), name="same")
        tf.group(first.enqueue(1.0), second.dequeue(), name="other")
        first.enqueue(first.dequeue(), name="circle")
    path = saved(tmp_path / "a.pb", graph.as_graph_def())
    assert load("file", path, "fetches=[same]").fetches == ("same",)
    for fetch, queue in {"other": "b", "circle": "a"}.items():
        with pytest.raises(WorkloadError, match=f"from the queue {queue}, "):
            load("file", path, f"fetches=[{fetch}]")


def test_synchronised_replicas_are_refused_at_once(load, tmp_path):
    with tf.Graph().as_default() as graph:
        optimizer = v1.train.SyncReplicasOptimizer(v1.train.AdagradOptimizer(0.1), 1)
        loss = v1.get_variable("weight", []) ** 2
        own = optimizer.minimize(loss, v1.train.get_or_create_global_step())
    path = saved(tmp_path / "a.meta", meta(graph))
    for words in ([], [f"fetches=['{own.name}']"]):
        with pytest.raises(WorkloadError, match=r"queue \S*sync_token_q.*optimizer that it wraps"):
            load("file", path, *words)


@pytest.fixture
def checkpoint(tmp_path, four_ps):
    config = v1.ConfigProto(isolate_session_state=True)
    with model().as_default(), v1.Session(four_ps.target, config=config) as s:
        s.run("init")
        v1.train.Saver().save(s, str(tmp_path / "my run" / "model"), write_meta_graph=False)
        return tmp_path / "my run", s.run("contents:0")


@pytest.mark.parametrize(
    ("kind", "name"), [("meta", ""), ("saver", "model"), ("no saver", "model.index")]
)
def test_a_checkpoint_is_restored(load, started, tmp_path, checkpoint, kind, name):
    folder, contents = checkpoint
    graph = model(saver=kind != "no saver")
    path = saved(tmp_path / "a.pb", meta(graph) if kind == "meta" else graph.as_graph_def())
    workload = load("file", path, f"checkpoint='{folder / name}'")
    assert np.array_equal(started(workload).run("contents:0"), contents)


def test_a_checkpoint_that_does_not_fit_is_refused(load, tmp_path, file, checkpoint):
    folder, _ = checkpoint
    with pytest.raises(WorkloadError, match="no checkpoint at"):
        load("file", file, f"checkpoint='{folder}/other'")
    larger = saved(tmp_path / "a.pb", model(rows=9).as_graph_def())
    with pytest.raises(WorkloadError, match=r"table has shape \[7, 4\]"):
        load("file", larger, f"checkpoint='{folder}'")
    with model(saver=False).as_default() as graph:
        v1.get_variable("extra", [])
    with pytest.raises(WorkloadError, match="lacks extra"):
        load("file", saved(tmp_path / "b.pb", graph.as_graph_def()), f"checkpoint='{folder}'")
    (folder / "model.index").write_bytes(b"damaged")
    with pytest.raises(WorkloadError, match="cannot read"):
        load("file", file, f"checkpoint='{folder}'")


def test_batches_are_single_stacked_or_numbered(load, tmp_path, file):
    def batches(**arrays):
        np.savez(tmp_path / "b.npz", **arrays)
        workload = load("file", file, f"batches='{tmp_path}/b.npz'")
        assert not workload.synthetic
        return [[workload.batch(step)[n].tolist() for step in range(3)] for n in workload.feeds]

    assert batches(ids=[[1], [2]], labels=[0]) == [[[1], [2], [1]], [[0], [0], [0]]]
    for column in ({"labels": [[0], [1]]}, {"labels@0": [[0], [1]]}, {"labels": [[[0], [1]]]}):
        assert batches(ids=[3, 4], **column) == [[[3, 4]] * 3, [[0, 1]] * 3]
    numbered = {"ids@0": [1], "ids@1": [2, 3], "labels:0@0": [0], "labels:0@1": [1, 2]}
    assert batches(**numbered) == [[[1], [2, 3], [1]], [[0], [1, 2], [0]]]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"ids": [1]}, "no values for labels"),
        ({"idz": [1]}, "did you mean ids"),
        ({"ids": [1.5], "labels": [0]}, "do not fit int64"),
        ({"ids": [1], "labels": [2**40]}, "do not fit int32"),
        ({"ids": [[[1, 2]]], "labels": [0]}, "has shape"),
        ({"ids": [[1, 2]] * 3, "labels": [[0, 1]] * 2}, "needs one batch, or batches 0 to 2"),
        ({"ids": [[1]] * 3, "labels": [[0]] * 3}, "one batch of 3 examples, or 3 batches of 1"),
        ({"ids": [1, 2, 3], "labels": [[0, 1]] * 3}, "one batch of 3 examples, or 3 batches of 2"),
        ({"ids": np.array(["a"], object)}, r"ids holds Python objects.*ids\.astype\(str\)"),
        ({}, "no arrays"),
    ],
)
def test_wrong_batches_name_their_cause(load, tmp_path, file, arrays, cause):
    np.savez(tmp_path / "b.npz", **arrays)
    with pytest.raises(GraphOptError, match=cause):
        load("file", file, f"batches='{tmp_path}/b.npz'")


@pytest.fixture(scope="module")
def sound_files():
    with tf.Graph().as_default() as small, v1.device("/job:ps"):  # text is slow to parse
        v1.scatter_sub(tf.Variable([1.0, 2.0]), v1.placeholder(tf.int32, [None]), 1.0)
    binary, text = meta(model()), meta(small)
    return [
        *(proto.SerializeToString() for proto in (binary, binary.graph_def)),
        *(str(proto).encode() for proto in (text, text.graph_def)),
    ]


@settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(form=st.integers(0, 3), random=st.randoms(use_true_random=True), data=st.data())
def test_a_damaged_file_loads_or_gets_a_short_error(
    load, tmp_path, sound_files, form, random, data
):
    content = sound_files[form]
    start = random.randrange(len(content))
    removed = data.draw(st.sampled_from([0, 1, 1, 1, 30, 3000, len(content)]))
    inserted = data.draw(st.binary(max_size=2) | st.sampled_from([b"9", b"-", b"}", b":"]))
    (tmp_path / "a.pb").write_bytes(content[:start] + inserted + content[start + removed :])
    try:
        workload = load("file", f"path='{tmp_path}/a.pb'")
    except GraphOptError as error:
        assert "\n" not in str(error) and len(str(error)) < 600
    else:
        assert workload.fetches and set(workload.batch(1)) == set(workload.feeds)
