import numpy as np
import pytest
import tensorflow as tf

from tests.harness import model, ps, v1

KEY = "passes.fuse_and_shard."
ONLY = ["pipeline=[fuse_and_shard]"]
MERGED = [KEY + "merge_tables=true"]
SHARDED = [KEY + "num_shards=3", KEY + "min_bytes=0"]
LAYOUTS = pytest.mark.parametrize(
    "layout", [[], MERGED, SHARDED], ids=["kept", "merged", "sharded"]
)
OPTIMIZERS = {
    "sgd": lambda: v1.train.GradientDescentOptimizer(0.1),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
    "ftrl": lambda: v1.train.FtrlOptimizer(0.1),
    "momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.9),
    "adam": lambda: v1.train.AdamOptimizer(0.01),
}


def table(name, rows=11, width=4, parts=1, resource=True):
    partitioner = v1.fixed_size_partitioner(parts) if parts > 1 else None
    return v1.get_variable(name, [rows, width], partitioner=partitioner, use_resource=resource)


def fit(outputs, optimizer="adagrad"):
    loss = tf.add_n([tf.reduce_sum(tf.sin(output + i)) for i, output in enumerate(outputs)])
    return [loss, OPTIMIZERS[optimizer]().minimize(loss)]


def every_form(resource=True):
    """Whole, mod, div and shared tables of mixed widths, with ids of mixed types and ranks."""
    flat, grid = v1.placeholder(tf.int64, [None]), v1.placeholder(tf.int32, [None, 2])
    shared = table("shared", 13, parts=2, resource=resource)
    lookup = v1.nn.embedding_lookup
    outputs = [
        lookup(table("whole", resource=resource), grid),
        lookup(table("mod", parts=3, resource=resource), flat),
        lookup(table("div", 14, 2, parts=3, resource=resource), grid, "div"),
        lookup(shared, flat),
        lookup(shared, grid),
    ]

    def feed(size, seed=0):
        ids = np.random.default_rng(seed).integers(0, 11, [size, 3])
        return {flat: ids[:, 0], grid: ids[:, 1:]}

    return outputs, feed


def count(both, op):
    """How many such ops the optimized step runs."""
    roots = [name.partition(":")[0] for name in tf.nest.flatten(both.fetches)]
    step = v1.graph_util.extract_sub_graph(both.result.graph_def, roots)
    return sum(node.op == op for node in step.node)


@pytest.mark.every(3)
@pytest.mark.parametrize("resource", [True, False], ids=["resource", "ref"])
@pytest.mark.parametrize(
    ("optimizer", "layout"),
    [(name, []) for name in OPTIMIZERS]
    + [(name, layout) for name in ("sgd", "ftrl", "adam") for layout in (MERGED, SHARDED)],
)
def test_training_ends_in_the_same_state(compare, optimizer, resource, layout):
    with model(2) as graph:
        outputs, feed = every_form(resource)
        step = fit(outputs, optimizer)
    with compare(graph, step, layout) as both:
        for seed, size in enumerate([9, 0, 1, 30]):
            both.run(feed(size, seed))
        assert count(both, "Unique") == count(both, "DynamicPartition") == 1, str(both.report)
        assert bool(both.report.layouts) == bool(layout), str(both.report)
        if not layout:
            assert len(both.transfers(feed(5))[1]) <= 10


@pytest.mark.every(5)
@LAYOUTS
@pytest.mark.parametrize("strategy", ["mod", "div"])
def test_a_bad_id_still_raises(compare, layout, strategy):
    with model(2) as graph:
        ids, good = v1.placeholder(tf.int64, [2]), v1.placeholder(tf.int64, [1])
        tables = [table(name, parts=2) for name in "abc"]
        lookups = zip(tables, [good, ids, good], strict=True)
        step = fit([v1.nn.embedding_lookup(t, i, strategy) for t, i in lookups])
    with compare(graph, step, layout) as both:
        both.run({ids: [0, 10], good: [1]})
        for bad in (-1, 11, 12, 2**32 + 1, -(2**63)):
            both.fails(tf.errors.InvalidArgumentError, {ids: [0, bad], good: [1]})
        with pytest.raises(tf.errors.InvalidArgumentError, match="b/part_"):
            both.optimized.run(both.fetches, {ids.name: [0, 99], good.name: [1]})


@pytest.mark.every(2)
@pytest.mark.parametrize("layout", [[], SHARDED], ids=["kept", "sharded"])
def test_sparse_lookups_with_every_combiner(compare, layout):
    with model(2) as graph:
        ids, weights = (v1.sparse_placeholder(t, [None, None]) for t in (tf.int64, tf.float32))
        outputs = []
        for combiner in ("sum", "mean", "sqrtn"):
            for parts, weighted in ((1, weights), (2, None)):
                for lookup in (v1.nn.embedding_lookup_sparse, v1.nn.safe_embedding_lookup_sparse):
                    params = table(f"t{len(outputs)}", parts=parts)
                    outputs.append(lookup(params, ids, weighted, combiner=combiner))
        step = fit(outputs)
    where = [[0, 0], [0, 1], [2, 0], [2, 1]]
    feed = {}
    for tensor, values in ((ids, [3, 3, 10, 0]), (weights, [0.5, 1, 2, 3])):
        feed |= {tensor.indices: where, tensor.values: values, tensor.dense_shape: [4, 2]}
    with compare(graph, step, layout) as both:
        both.run(feed)
        both.run(feed)
        assert len(both.rewrites("fuse_and_shard")) >= 24


@pytest.mark.parametrize("resource", [True, False], ids=["resource", "ref"])
def test_max_norm_sampled_softmax_and_clipped_gradients(compare, resource):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [3])
        tables = [table(f"t{n}", parts=n, resource=resource) for n in (1, 2)]
        hidden = sum(v1.nn.embedding_lookup(t, ids, max_norm=1.0) for t in tables)
        weights, biases = table("w", parts=2, resource=resource), v1.get_variable("b", [11])
        loss = tf.reduce_sum(
            v1.nn.sampled_softmax_loss(weights, biases, ids[:, None], hidden, 4, 11)
        )
        optimizer = OPTIMIZERS["adagrad"]()
        gradients, variables = zip(*optimizer.compute_gradients(loss), strict=True)
        clipped, _ = tf.clip_by_global_norm(gradients, 0.5)
        train = optimizer.apply_gradients(zip(clipped, variables, strict=True))
    with compare(graph, [loss, train]) as both:
        for _ in range(3):
            both.run({ids: [1, 1, 10]})
        before, after = both.transfers({ids: [1, 2, 3]})
        assert len(after) < len(before) * 0.7, str(both.report)


def test_a_bare_sparse_apply_still_sees_every_repeat(compare):
    with model(2) as graph:
        ids, updates = v1.placeholder(tf.int64, [3]), []
        for name in "ab":
            params = table(name, resource=False)
            with v1.colocate_with(params):
                slot = v1.Variable(tf.ones([11, 4]), use_resource=False)
            rows = v1.nn.embedding_lookup(params, ids)
            apply = tf.raw_ops.SparseApplyAdagrad
            updates.append(apply(var=params, accum=slot, lr=0.1, grad=rows * 2, indices=ids).op)
        train = tf.group(updates)
    with compare(graph, train, MERGED) as both:
        both.run({ids: [4, 4, 4]})
        assert not both.report.layouts
        assert "SparseApplyAdagrad" in both.reasons()


def test_a_write_between_two_lookups_is_seen(compare):
    with model(2) as graph:
        ids, params, other = v1.placeholder(tf.int64, [2]), table("a"), table("b")
        before = [v1.nn.embedding_lookup(t, ids) for t in (params, other)]
        with tf.control_dependencies(before):
            written = params.assign_add(tf.ones([11, 4]), read_value=False)
        with tf.control_dependencies([written]):
            after = [v1.nn.embedding_lookup(t, ids) for t in (params, other)]
        change = tf.add_n(after) - tf.add_n(before)
    with compare(graph, change, ["pipeline=[fuse_and_shard]"]) as both:
        np.testing.assert_allclose(both.run({ids: [1, 1]}), 1, atol=1e-5)
        assert count(both, "Unique") == 2


@pytest.mark.parametrize("grappler", [True, False])
def test_lookups_in_a_loop_and_a_branch(compare, v1_control_flow, grappler):
    def summed(ids):
        return sum(tf.reduce_sum(v1.nn.embedding_lookup(t, ids)) for t in tables)

    with model(2) as graph:
        ids, taken = v1.placeholder(tf.int64, [None]), v1.placeholder(tf.bool, [])
        tables = [table("a", parts=2), table("b", resource=False)]
        _, looped = tf.while_loop(
            lambda i, _: i < 3, lambda i, t: (i + 1, t + summed(ids + i)), [np.int64(0), 0.0]
        )
        result = looped + tf.cond(taken, lambda: summed(ids * 2), lambda: 0.0)
    with compare(graph, result, grappler=grappler) as both:
        both.run({ids: [1, 5, 1], taken: True})
        both.run({ids: [8], taken: False})
        assert len(both.rewrites("fuse_and_shard")) == 4, str(both.report)


def test_a_replaced_tensor_cannot_be_fed_in_vain(compare):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [2])
        rows = v1.nn.embedding_lookup(table("a", parts=2), ids, name="lookup")
        step = fit([rows])
    with compare(graph, step, [*ONLY, KEY + "dedup=false"]) as both:
        both.run({ids: [1, 1]})
        both.run({ids: [1, 2], rows: np.ones([2, 4])})
        with pytest.raises(TypeError, match="does not exist"):
            both.optimized.run(both.fetches, {ids.name: [1, 2], "lookup/floordiv:0": [0, 0]})


@pytest.mark.every(3)
@pytest.mark.parametrize("resource", [True, False], ids=["resource", "ref"])
@pytest.mark.parametrize("shards", [1, 2, 3, 5, None])
def test_checkpoints_open_in_both_directions(compare, tmp_path, shards, resource):
    with model(2) as graph:
        outputs, feed = every_form(resource)
        step = fit(outputs)
        saver = v1.train.Saver(sharded=resource).as_saver_def()
    layout = [KEY + f"num_shards={shards}", KEY + "min_bytes=0"] if shards else MERGED
    with compare(graph, step, layout) as both:
        assert "mod/part_1/Adagrad" in both.report.layouts, both.reasons()
        for index, (writer, reader) in enumerate(
            [(both.stock, both.optimized), (both.optimized, both.stock)]
        ):
            writer.run(both.fetches, {t.name: v for t, v in feed(9, index).items()})
            path = {saver.filename_tensor_name: str(tmp_path / f"model {index}")}
            writer.run(saver.save_tensor_name, path)
            reader.run(saver.restore_op_name, path)
            both.assert_same_state()
            both.run(feed(9, 7))


def test_new_variables_are_listed_and_alias_nothing(compare, four_ps):
    with model(2) as graph:
        outputs, _ = every_form()
        step = fit(outputs)
        unready = v1.report_uninitialized_variables()
        first = v1.global_variables()[0]
    with compare(graph, step, MERGED) as both, tf.Graph().as_default():
        old = {n.attr["shared_name"].s for n in both.meta.graph_def.node if n.op == "VarHandleOp"}
        new = [n for n in both.nodes.values() if n.op == "VarHandleOp" and "merged" in n.name]
        assert len({node.attr["shared_name"].s for node in new} - old) == len(new)
        v1.train.import_meta_graph(both.result.meta_graph_def)
        with v1.Session(
            four_ps.target, config=v1.ConfigProto(isolate_session_state=True)
        ) as session:
            count_before = len(session.run(unready.name))
            session.run(first.initializer.name)
            assert len(session.run(unready.name)) == count_before - 1
            session.run(v1.global_variables_initializer())
            assert not len(session.run(unready.name))
            np.testing.assert_array_equal(
                both.state(session)["whole"], both.state(both.stock)["whole"]
            )


def test_a_table_that_the_step_reads_whole_stays(compare):
    with model(2) as graph:
        ids, params = v1.placeholder(tf.int64, [2]), table("a")
        with ps():
            norm = tf.nn.l2_loss(params)
        result = v1.nn.embedding_lookup(params, ids) * norm
    with compare(graph, result, SHARDED) as both:
        both.run({ids: [1, 1]})
        assert "L2Loss uses all of it in the step" in both.reasons()
        assert not both.report.layouts


def test_a_pooled_table_can_be_sharded(compare):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [4, 50])
        params = v1.get_variable("wide", [2000, 128])
        pooled = tf.reduce_mean(v1.nn.embedding_lookup(params, ids), axis=1)
        step = fit([pooled])
    with compare(graph, step, SHARDED) as both:
        both.run({ids: np.arange(200).reshape(4, 50) * 9})
        kinds = {rewrite.kind for rewrite in both.rewrites("fuse_and_shard")}
        assert {"pooled_lookup", "table sharded"} <= kinds, str(both.report)


def test_a_wide_id_does_not_wrap_beside_a_narrow_one(compare):
    with model(1) as graph:
        narrow, wide = (v1.placeholder(dtype, [None]) for dtype in (tf.int32, tf.int64))
        params = table("a")
        result = tf.gather(params, narrow) + tf.gather(params, wide)
    with compare(graph, result) as both:
        both.run({narrow: [0], wide: [1]})
        both.fails(tf.errors.InvalidArgumentError, {narrow: [0], wide: [2**32 + 1]})


def test_one_tensor_as_both_ids_and_values(compare):
    with model(1) as graph:
        ids, counts = v1.placeholder(tf.int32, [None]), v1.Variable(np.zeros(5, "int32"))
        update = tf.raw_ops.ResourceScatterAdd(resource=counts.handle, indices=ids, updates=ids)
    with compare(graph, update) as both:
        both.run({ids: [1, 1, 2]})


def test_a_slot_with_one_value_a_row(compare):
    with model(1) as graph:
        ids, params = v1.placeholder(tf.int64, [None]), table("a")
        slot = v1.Variable(tf.ones([11]))
        gradient = tf.sin(tf.gather(params, ids))
        with ps():
            unique, index = tf.unique(ids)
            total = tf.math.unsorted_segment_sum(gradient, index, tf.shape(unique)[0])
            squares = tf.IndexedSlices(tf.reduce_mean(total**2, 1), unique)
            train = tf.group(
                slot.scatter_add(squares), params.scatter_sub(tf.IndexedSlices(total, unique))
            )
    with compare(graph, train) as both:
        both.run({ids: [1, 1, 2]})


def test_a_gradient_scaled_on_the_worker_crosses_once(compare):
    with model(1) as graph:
        ids, gradient = v1.placeholder(tf.int32, [64]), v1.placeholder(tf.float32, [64, 256])
        scatter = tf.raw_ops.ResourceScatterSub
        tables = [table(name, 500, 256) for name in "ab"]
        updates = [scatter(resource=t.handle, indices=ids, updates=0.1 * gradient) for t in tables]
        train = tf.group(updates)
    with compare(graph, train) as both:
        feed = {ids: np.arange(64), gradient: np.ones([64, 256])}
        both.run(feed)
        assert sum(transfer.bytes for transfer in both.transfers(feed)[1]) < 2.1 * 64 * 256 * 4
