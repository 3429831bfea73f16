"""A damaged rule file gets a short error that names it, or else works as some other rule."""

import copy

import pytest
import tensorflow as tf
import yaml
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import graphopt
from graphopt.errors import ConfigError
from graphopt.rewrite.rules import RULES_DIR, load_rules
from tests.fuzz.test_promise import GRAPHS, SEED
from tests.harness import model

v1 = tf.compat.v1
TEXT = (RULES_DIR / "embeddings.yaml").read_bytes()
PARTITION = {"scope": "dense", "split": {"MatMul:0": "row"}, "merge": {"Relu:0": "concat"}}
ENTRIES = [{"rules": {name: rule}} for name, rule in yaml.safe_load(TEXT)["rules"].items()]
ENTRIES.append({"partitions": {"layer": {**PARTITION, "local_ops": ["Sum"], "shards": 2}}})
JUNK = [None, True, -1, 1 << 70, 0.5, "", "ids", "table", "row", "_", "(", "[", "${x}", "${", "???"]
JUNK += [[], ["ids"], [[]], {}, {1: 2}, {"ids": []}, "Nope(ids)", "Unique(ids)[9]", "Neg(" * 2000]
JUNK += ["Unique()", "Unique(*ids)", "Unique(...)", "9 ** 9 ** 9", "rows // 0", "a\nb", "\0"]
KEYS = ["rank", "dtype", "attrs", "value", "name", "beside", "indexes", "shards", "yields", 1, ""]

many = settings(max_examples=5 * GRAPHS, database=None, deadline=None)


def dicts_in(entry):
    inner = (value for value in entry.values() if isinstance(value, dict) and value)
    return [entry, *(found for value in inner for found in dicts_in(value))]


@st.composite
def damaged_fields(draw):
    content = copy.deepcopy(draw(st.sampled_from(ENTRIES)))
    holder = draw(st.sampled_from(dicts_in(content)[::-1]))
    key = draw(st.sampled_from(list(holder)) | st.sampled_from(KEYS))
    if draw(st.integers(0, 5)) == 5:
        holder.pop(key, None)
    else:
        holder[key] = draw(st.sampled_from(JUNK))
    return yaml.safe_dump(content, sort_keys=False).encode()


@st.composite
def damaged_bytes(draw):
    start = draw(st.integers(0, len(TEXT)))
    return TEXT[:start] + draw(st.binary(max_size=2)) + TEXT[start + draw(st.integers(0, 400)) :]


@pytest.fixture(scope="module")
def graph_def():
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [None])
        for index, make in enumerate(
            [v1.train.AdagradOptimizer, v1.train.GradientDescentOptimizer]
        ):
            rows = tf.gather(v1.get_variable(f"table_{index}", [8, 2]), ids)
            with tf.name_scope("dense"):
                top = tf.nn.relu(rows @ tf.ones([2, 2]))
            make(0.1).minimize(tf.reduce_sum(top), name=f"train_{index}")
    return graph.as_graph_def()


@seed(SEED)
@many
@given(content=damaged_fields() | damaged_fields() | damaged_bytes())
def test_damage_never_ends_in_a_traceback(tmp_path_factory, graph_def, content):
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_bytes(content)
    try:
        load_rules([str(path)])
    except ConfigError as error:
        assert path.name in str(error) and len(str(error)) < 600
        return
    overrides = ["pipeline=[fuse_and_shard]", f"passes.fuse_and_shard.rules=[{path}]"]
    try:
        graphopt.optimize_graph(graph_def, ["train_0", "train_1"], overrides=overrides)
    except ConfigError as error:
        assert len(str(error)) < 600
