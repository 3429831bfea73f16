from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.errors import ConfigError
from graphopt.rewrite.rules import load_rules
from tests.harness import model, ps, v1

EXAMPLE = Path(__file__).parents[2] / "examples" / "dense_rules.yaml"


def using(path):
    return ["pipeline=[fuse_and_shard]", f"passes.fuse_and_shard.rules=['{path}']"]


@pytest.fixture
def rules(tmp_path):
    def write(text):
        path = tmp_path / "my rules.yaml"
        path.write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig", newline="")
        return using(path)

    return write


def layer(x, name):
    weights, bias = v1.get_variable(f"{name}/w", [3, 3]), v1.get_variable(f"{name}/b", [3])
    return tf.nn.relu(tf.nn.bias_add(x @ weights, bias), name=f"{name}/out")


def hosts(both, op):
    return sorted(node.device.split("/device")[0] for node in both.nodes.values() if node.op == op)


def test_the_example_shards_layers_by_row_and_keeps_them_sharded(compare):
    with model(2) as graph:
        x = v1.placeholder(tf.float32, [None, 3])
        out = layer(layer(x, "a"), "b")
    with compare(graph, out, using(EXAMPLE)) as both:
        for rows in (5, 1, 0):
            both.run({x: np.random.default_rng(0).normal(size=[rows, 3])})
        assert hosts(both, "MatMul") == ["/job:ps/task:0"] * 2 + ["/job:ps/task:1"] * 2
        assert len(hosts(both, "SplitV")) == len(hosts(both, "ConcatV2")) == 1
        assert "a/out" not in both.nodes  # a feed of it would be ignored


def test_equal_splits_are_merged_and_training_is_unchanged(compare):
    with model(2) as graph:
        x = v1.placeholder(tf.float32, [None, 3])
        loss = tf.reduce_sum(layer(x, "a") * layer(x, "b") + layer(x, "c"))
        train = v1.train.AdagradOptimizer(0.1).minimize(loss)
    with compare(graph, [loss, train], using(EXAMPLE)) as both:
        both.run({x: np.ones([4, 3]) * [1, -1, 2]})
        assert len(both.rewrites("fuse_and_shard")) == 3
        assert len(hosts(both, "SplitV")) == 1


def test_a_match_that_hides_a_used_value_is_refused(compare):
    with model(2) as graph:
        x = v1.placeholder(tf.float32, [2, 3])
        out = layer(x, "a") + graph.get_tensor_by_name("matmul:0")
    with compare(graph, out, using(EXAMPLE)) as both:
        assert "used outside" in both.reasons()


def test_a_match_that_would_make_a_cycle_is_refused(compare, rules):
    with model(2) as graph:
        v1.get_variable("v", [])
        x = v1.placeholder(tf.float32, [4])
        first = tf.exp(x)
        out = first * tf.sin(first)
    overrides = rules("""
rules:
  product:
    match: {out: "Mul(first, other)", first: Exp(x)}
    split: {x: row, other: row}
    merge: {out: concat, first: concat}
""")
    with compare(graph, out, overrides) as both:
        assert "cycle" in both.reasons()


@pytest.mark.parametrize("split", ["mod", "range"])
def test_a_hash_table_lookup_by_id(compare, rules, split):
    with model(2) as graph:
        with ps(1):
            keys = tf.constant([1, 2, 7], tf.int64)
            table = v1.lookup.StaticHashTable(
                tf.lookup.KeyValueTensorInitializer(keys, keys * 10), -1
            )
            v1.Variable(0.0)
        with ps(0):
            v1.Variable(0.0)
        ids = v1.placeholder(tf.int64, [None])
        found = table.lookup(ids)
    overrides = rules(f"""
rules:
  find:
    match:
      found: LookupTableFindV2(handle, keys, default)
    split: {{handle: broadcast, keys: {split}, default: broadcast}}
    merge: {{found: stitch}}
    dedup: true
    shards: 3
    id_limit: 8
""")
    with compare(graph, found, overrides) as both:
        assert list(both.run({ids: [7, -3, 1, 7, 99]})) == [70, -1, 10, 70, -1]
        assert len(hosts(both, "LookupTableFindV2")) == 3


PARTITION = """
partitions:
  tower:
    local_ops: [Softmax, Identity]
    split: {"MatMul:0": row, "MatMul:1": broadcast, "BiasAdd:1": broadcast, "Sum:1": broadcast}
    merge: {"Sum:0": sum, "Relu:0": concat}
"""


def test_a_partition_takes_the_largest_convex_part(compare, rules):
    with model(2) as graph:
        x = v1.placeholder(tf.float32, [None, 3])
        hidden = tf.nn.softmax(layer(x, "small"))
        total = tf.reduce_sum(layer(layer(hidden, "a"), "b"), 0)
    with compare(graph, total, rules(PARTITION)) as both:
        both.run({x: np.random.default_rng(0).normal(size=[5, 3])})
        assert hosts(both, "Relu").count("/job:worker/task:0") == 1
        assert hosts(both, "Sum") == ["/job:ps/task:0", "/job:ps/task:1"]
    with pytest.raises(ConfigError, match="partition 'tower', field merge: no entry Sum:0"):
        graphopt.optimize_graph(
            graph, [total], overrides=rules(PARTITION.replace("Sum:0", "Abs:0"))
        )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MatMul(x, weights)", "MatMul(x, weights", "field match.product: cannot parse"),
        ("MatMul(x, weights)", "MatMul(x, open('f'))", "field match.product: .* is not an op"),
        ("MatMul(x, weights)", "MatMul(x, out)", "field match: .* through itself"),
        ("x: row", "x: rows", "field split.x: .*did you mean 'row'"),
        ("x: row, ", "", "field split: the input 'x' has no split"),
        ("{out: concat}", "{}", "field merge: the output 'out' has no merge"),
        ("rank: 1", "rank: one", "field where.bias: field 'rank' cannot be 'one'"),
        ("merge:", "marge:", "unknown field 'marge'"),
    ],
)
def test_a_wrong_rule_is_named_with_its_field(tmp_path, old, new, message):
    path = tmp_path / "rules.yaml"
    path.write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=f"rule 'dense_layer'.*{message}"):
        load_rules([str(path)])
