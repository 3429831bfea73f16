import sys
import textwrap

import numpy as np
import pytest

from graphopt.errors import ConfigError, WorkloadError

HEADER = "import numpy as np\nimport tensorflow as tf\nv1 = tf.compat.v1\n"


@pytest.fixture
def build(load, tmp_path, monkeypatch):
    """Loads the factory `build` with this body."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def build(body, *settings, parameters=""):
        source = f"{HEADER}def build({parameters}):\n" + textwrap.indent(textwrap.dedent(body), " ")
        (tmp_path / "my model.py").write_text(source)
        return load("python", f"factory='{tmp_path}/my model.py:build'", *settings)

    return build


REGRESSION = """
x = v1.placeholder(tf.float32, [None, 2], "x")
loss = tf.reduce_sum((x @ v1.get_variable("w", [2, 1])) ** 2, name="loss")
train = v1.train.GradientDescentOptimizer(0.01).minimize(loss, name="train")
"""


@pytest.mark.parametrize(
    ("result", "fetches"),
    [
        ("None", ("train",)),
        ("train", ("train",)),
        ("train, loss", ("train", "loss:0")),
        ("{'a': loss, 'b': 'train'}", ("loss:0", "train")),
    ],
)
def test_a_factory_returns_what_it_would_run(build, started, result, fetches):
    workload = build(f"{REGRESSION}return {result}")
    assert (workload.fetches, workload.synthetic) == (fetches, True)
    devices = {node.name: node.device for node in workload.graph_def.node}
    assert (devices["w"], devices["loss"]) == ("/job:ps/task:0", "/job:worker/task:0")
    session, feed = started(workload), workload.batch(0)
    before = session.run("loss:0", feed)
    session.run(workload.fetches, feed)
    assert session.run("loss:0", feed) < before


def test_a_factory_takes_arguments_and_gives_batches(build):
    body = f"{REGRESSION}return [train, loss], lambda step: {{x: np.full((size, 2), step + ps)}}"
    workload = build(body, "+workload.args.size=3", parameters="ps, size=1")
    assert not workload.synthetic
    assert np.array_equal(workload.batch(5)["x:0"], np.full((3, 2), 7))


def test_a_module_is_found_in_the_current_folder(load, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    own_graph = "def build():\n with tf.Graph().as_default():\n  return tf.add(1, 2, 'three')"
    (tmp_path / "model_here.py").write_text(HEADER + own_graph)
    assert load("python", "factory=model_here:build").fetches == ("three:0",)


def test_tables_and_iterators_are_initialised(build, started):
    workload = build("""
        words = v1.data.make_initializable_iterator(tf.data.Dataset.from_tensors(["b"]).repeat())
        pairs = tf.lookup.KeyValueTensorInitializer(["a", "b"], [4, 5])
        return tf.lookup.StaticHashTable(pairs, -1).lookup(words.get_next())
    """)
    assert not workload.synthetic
    assert started(workload).run(workload.fetches[0]).tolist() == [5]


def test_made_up_feeds_fit_and_use_their_tables(build, started):
    workload = build("""
        def table(name, rows, parts=1):
            return v1.get_variable(name, [rows, 2], partitioner=v1.fixed_size_partitioner(parts))

        ids = v1.placeholder(tf.int64, [None, 2], "ids")
        bags = v1.sparse_placeholder(tf.int64, [None, None], "bags")
        classes = v1.placeholder(tf.int32, [None], "classes")
        words = v1.placeholder(tf.string, [None], "words")
        spec = {"age": tf.io.FixedLenFeature([2], "float32"), "tags": tf.io.VarLenFeature("string")}
        parts = [
            v1.nn.embedding_lookup(table("few", 3), ids[:, 0]),
            v1.nn.embedding_lookup(table("many", 9, 2), ids[:, 1], "div"),
            v1.nn.safe_embedding_lookup_sparse(table("tags", 5, 2), bags),
            tf.one_hot(classes, 4),
            tf.strings.to_number(words)[:, None],
            tf.io.parse_example(v1.placeholder(tf.string, [None], "examples"), spec)["age"],
        ]
        return tf.nn.dropout(tf.concat(parts, 1), v1.placeholder(tf.float32, name="rate"))
    """, "batch=300")  # fmt: skip
    feed = workload.batch(0)
    assert feed["ids:0"].max(axis=0).tolist() == [2, 8]
    assert (feed["bags/values:0"].max(), feed["classes:0"].max()) == (4, 3)
    assert started(workload).run(workload.fetches[0], feed).shape == (300, 13)


def test_a_factory_may_return_an_assignment(build, started):
    workload = build('return v1.get_variable("seen", initializer=1.0).assign_add(2.0)')
    session = started(workload)
    assert [session.run(workload.fetches) for _ in range(2)] == [(3,), (5,)]


TRACED = """\
@tf.function
def step():
    return tf.ones([2]) + tf.ones([3])
return step()
"""


@pytest.mark.parametrize(
    ("body", "settings", "cause"),
    [
        ("return 1 / 0", (), r"my model.py:5: ZeroDivisionError"),
        ("return (", (), "SyntaxError"),
        (TRACED, (), r"my model.py:7: ValueError: Dimensions must be equal, but are 2 and 3"),
        ("return tf.keras.layers.Reshape([3])(tf.ones([1, 2]))", (), r"py:5: .*\b3\b"),
        ("return 3", (), "not a int"),
        ("return tf.no_op()", ("+workload.args.size=3",), "unexpected keyword argument 'size'"),
        (f"{REGRESSION}return train, lambda step: {{}}", (), "no values for x"),
        (f"{REGRESSION}return train, lambda: {{}}", (), "batch function.*TypeError"),
        ("return tf.numpy_function(np.sin, [1.0], tf.float32)", (), "calls Python"),
    ],
)
def test_a_faulty_factory_is_named(build, body, settings, cause):
    with pytest.raises(WorkloadError, match=cause):
        build(body, *settings)


def test_an_absent_factory_is_named(load):
    with pytest.raises(ConfigError, match=r"workload\.factory"):
        load("python", "factory=my_model")
    for factory, cause in [
        ("absent.py:build", "no file absent.py"),
        ("absent:build", "No module named 'absent'"),
        ("json:build", "no function 'build'"),
    ]:
        with pytest.raises(WorkloadError, match=cause):
            load("python", f"factory={factory}")
