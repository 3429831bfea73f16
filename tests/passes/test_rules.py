from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.errors import ConfigError
from graphopt.rewrite.rules import RULES_DIR, load_rules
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
    devices = [node.device for node in both.nodes.values() if node.op == op and node.device]
    return sorted(device.split("/device")[0] for device in devices)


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


def test_a_partition_needs_no_entries_for_common_ops(compare, rules):
    with model(2) as graph:
        x, scale = v1.placeholder(tf.float32, [None, 3]), v1.get_variable("scale", [1, 3])
        hidden = tf.concat([layer(x, "a") * tf.square(scale) + x, tf.nn.softmax(x)], 1)
        scores = tf.reduce_max(tf.tanh(hidden @ v1.get_variable("w", [6, 6])), 1)
        centred = scores - tf.reduce_mean(scores)  # across rows, so it must stay whole
    with compare(graph, centred, rules("partitions: {all: {}}")) as both:
        for rows in (5, 1, 0):
            both.run({x: np.random.default_rng(0).normal(size=[rows, 3])})
        for op in ("Relu", "Mul", "Softmax", "Max"):
            assert hosts(both, op) == ["/job:ps/task:0", "/job:ps/task:1"]
        assert hosts(both, "Mean") == hosts(both, "Square") == ["/job:worker/task:0"]


def test_own_entries_that_contradict_a_default_are_refused(compare, rules):
    with model(2) as graph:
        x = v1.placeholder(tf.float32, [None, 3])
        out = x @ tf.square(v1.get_variable("w", [3, 3]))
    with compare(graph, out, rules('partitions: {all: {split: {"MatMul:0": row}}}')) as both:
        assert "do not fit the default for a MatMul" in both.reasons()


def test_a_rule_with_no_split_puts_its_match_on_one_task(compare, rules):
    with model(1) as graph:
        norm = tf.reduce_sum(tf.square(v1.get_variable("w", [100])))
    rule = 'rules: {norm: {match: {out: "Sum(Square(ReadVariableOp(w)), axes)"}}}'
    with compare(graph, norm, rules(rule)) as both:
        both.run()
        before, after = (sum(each.bytes for each in made) for made in both.transfers())
        assert after < 400 <= before


def test_rules_match_what_later_rules_make(compare, rules):
    with model(1) as graph:
        x, y = v1.placeholder(tf.float32, [2]), v1.get_variable("y", [2])
        difference = x - y
        out = tf.multiply(difference, difference, name="out")
    overrides = rules("""
rules:
  distance: {match: {out: "Square(Sub(a, b))"}, into: "SquaredDifference(a, b)"}
  square: {match: {out: "Mul(a, a)"}, into: Square(a)}
""")
    with compare(graph, out, overrides) as both:
        both.run({x: [1, 2]})
        assert [each.kind for each in both.rewrites("fuse_and_shard")] == ["square", "distance"]
        assert both.nodes["out"].op == "SquaredDifference"


@pytest.mark.parametrize(
    ("into", "message"),
    [
        ("Abs(a)", "rule 'again' never ends"),
        ("Maximum(Abs(a), Abs(Neg(a)))", "rule 'again' never ends"),
        ("Less(a, 0)", "field into: .*another type"),
        ("Abs(b)", "field into: unknown input 'b'"),
        ("Abs(a, a)", "field into: Abs takes 1 input"),
        ("RandomShuffle(a)", "field into: .*not a stateless op"),
    ],
)
def test_a_rule_that_feeds_itself_or_cannot_be_built_is_stopped(rules, into, message):
    with model(1) as graph:
        out = tf.abs(v1.get_variable("w", [2]))
    overrides = rules(f'rules: {{again: {{match: {{out: Abs(a)}}, into: "{into}"}}}}')
    with pytest.raises(ConfigError, match=message):
        graphopt.optimize_graph(graph, [out], overrides=overrides)


def test_sharded_layers_are_not_sharded_again():
    with model(2) as graph:
        out = layer(v1.placeholder(tf.float32, [None, 3]), "graphopt/shard")
    once = graphopt.optimize_graph(graph, [out], overrides=using(EXAMPLE))
    twice = graphopt.optimize_graph(once.graph_def, [out], overrides=using(EXAMPLE))
    assert once.report.changed and not twice.report.changed


def test_a_table_rule_cannot_set_its_shards(tmp_path):
    path = tmp_path / "rules.yaml"
    shipped = (RULES_DIR / "embeddings.yaml").read_text()
    path.write_text(shipped.replace("    dedup: true", "    dedup: true\n    shards: 2"))
    with pytest.raises(ConfigError, match=r"field shards: .*num_shards"):
        load_rules([str(path)])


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
