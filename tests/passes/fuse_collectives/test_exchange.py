"""Sparse gradients share one exchange, and arrive as they do in stock TensorFlow."""

import pytest
import tensorflow as tf

import graphopt
from graphopt.cluster.collectives import collectives_run
from graphopt.cluster.mirrored import MirroredWorkers
from graphopt.passes.fuse_collectives.exchange import _KEY_PERIOD
from tests.replicas import (
    Both,
    all_reduce,
    assert_identical,
    replica_id,
    rewrites,
    settings,
    states,
    write_each,
)

ROWS = 13
Options = tf.distribute.experimental.CommunicationOptions


def table(row=(3,), dtype=tf.float32, rows=ROWS):
    return tf.Variable(tf.cast(tf.random.stateless_normal([rows, *row], [1, 2]), dtype))


def draw(shape, seed, dtype=tf.int64, below=ROWS):
    return tf.random.stateless_uniform(shape, [seed, replica_id()], 0, below, dtype)


def gradients_of(tables, size, seed=0):
    with tf.GradientTape() as tape:
        rows = [tf.gather(each, draw([size], seed + n)) for n, each in enumerate(tables)]
        loss = tf.add_n([tf.reduce_sum(tf.sin(each)) for each in rows])
    return tape.gradient(loss, tables)


def descend(variable, gradient):
    variable.scatter_sub(tf.IndexedSlices(0.1 * gradient.values, gradient.indices))


def mixed_tables(strategy, how, batches):
    with strategy.scope():
        kinds = [((), tf.float32), ((2, 2), tf.float64), ((3,), tf.float16), ((1,), tf.float32)]
        tables = [*(table(*kind) for kind in kinds), shared := table(), bagged := table()]

    def replica(sizes):
        size = sizes[replica_id()]
        with tf.GradientTape() as tape:
            rows = [
                tf.gather(each, draw([size], n, (tf.int32, tf.int64)[n % 2]))
                for n, each in enumerate(tables[:-1])
            ]
            ids = draw([size, 4], 9)
            bags = tf.RaggedTensor.from_tensor(ids, ids[:, 0] % 4 + 1)
            rows += [tf.gather(shared, ids), tf.nn.embedding_lookup_sparse(bagged, bags, None)]
            loss = tf.add_n([tf.reduce_sum(tf.sin(tf.cast(each, tf.float32))) for each in rows])
        return all_reduce(how, tape.gradient(loss, tables))

    both = Both(strategy, tf.function(lambda sizes: strategy.run(replica, (sizes,))))
    arrived = [both.compare(tf.constant(sizes)) for sizes in batches]
    assert both.details == ["6 sparse gradients, 0 with repeated ids summed"]
    assert both.collectives == 2
    return [each for step in arrived for each in step]


@pytest.mark.parametrize("how", ["SUM", "MEAN"])
def test_rows_of_any_kind_arrive_in_stock_order_from_full_small_and_empty_batches(two_workers, how):
    assert_identical(two_workers.call(mixed_tables, how, [(5, 5), (5, 2), (5, 0), (0, 300)]))


def updated_in_several_ways(strategy):
    def overwrite(variable, gradient):
        variable.scatter_update(gradient)

    def square(variable, gradient):
        variable.scatter_add(tf.IndexedSlices(gradient.values**2, gradient.indices))

    def clip(variable, gradient):
        descend(variable, tf.clip_by_norm(gradient, 0.5))

    writes = [descend, descend, descend, overwrite, square, clip]
    with strategy.scope():
        tables = [table([2 + n % 2]) for n in range(len(writes))]

    def replica(sizes):
        gradients = all_reduce("MEAN", gradients_of(tables, sizes[replica_id()]))
        for write, variable, gradient in zip(writes, tables, gradients, strict=True):
            write_each(write, [variable], [gradient])
        return all_reduce("SUM", tf.sqrt(tf.cast(draw([9], 0), tf.float32)))

    both = Both(strategy, tf.function(lambda sizes: strategy.run(replica, (sizes,))))
    for sizes in [(30, 30, 30, 30), (40, 0, 1, 7)]:
        totals = both.compare(tf.constant(sizes))
    assert both.details == ["6 sparse gradients, 3 with repeated ids summed, and 1 dense sums"]
    assert both.collectives == 2
    assert both.ops["ResourceGather"] == len(tables) * len(strategy.extended.worker_devices)
    assert not both.ops["ReadVariableOp"]
    for name in ("push_down", "fuse_and_shard", "coalesce_control"):  # nothing here is remote
        assert not rewrites(both.optimized.report, name)
    return [[*state, total] for state, total in zip(states(strategy, tables), totals, strict=True)]


@pytest.mark.every(2)
@pytest.mark.parametrize(("count", "devices"), [(3, 0), (2, 2), (1, 2)])
def test_repeats_are_summed_only_for_updates_that_add_and_no_replica_reads_a_table(count, devices):
    with MirroredWorkers(count, devices) as workers:
        found = workers.call(updated_in_several_ways)
    assert_identical([replica for worker in found for replica in worker])


def steps_in_a_loop(strategy):
    with strategy.scope():
        tables = [table(rows=200), table([5], rows=200)]

    def replica(turn):
        # Turns have the same instance keys, and ever more distinct ids.
        ids = draw([100], turn, below=tf.cast(turn * turn * 10 + 1, tf.int64))
        with tf.GradientTape() as tape:
            loss = tf.add_n([tf.reduce_sum(tf.sin(tf.gather(each, ids))) for each in tables])
        write_each(descend, tables, all_reduce("MEAN", tape.gradient(loss, tables)))
        return loss

    @tf.function
    def steps():
        total = 0.0
        for turn in tf.range(5):
            total += strategy.reduce("SUM", strategy.run(replica, (turn,)), None)
        return total

    both = Both(strategy, steps)
    both.compare(tolerance=1e-3)
    assert both.collectives == 2
    both.compare(tolerance=1e-3)
    return states(strategy, tables)[0]


def test_a_loop_of_steps_sends_messages_of_other_sizes_in_each_turn(two_workers):
    assert_identical(two_workers.call(steps_in_a_loop))


def with_options(strategy):
    with strategy.scope():
        tables = [table() for _ in range(4)]

    def replica():
        gradients = gradients_of(tables, 4)
        ring = tf.distribute.experimental.CommunicationImplementation.RING
        return [
            all_reduce("SUM", gradients[:2], Options(timeout_seconds=77, implementation=ring)),
            all_reduce("SUM", gradients[2:], Options(timeout_seconds=88)),
        ]

    both = Both(strategy, tf.function(lambda: strategy.run(replica)))
    both.compare()
    attrs = [node.attr for node in both.nodes if node.op.startswith("Collective")]
    return sorted((each["timeout_seconds"].f, each["communication_hint"].s) for each in attrs)


def test_communication_options_are_kept_and_never_mixed(two_workers):
    assert two_workers.call(with_options) == [[(77, b"ring")] * 2 + [(88, b"auto")] * 2] * 2


def with_thresholds(strategy):
    with strategy.scope():
        tables = [table() for _ in range(3)]

    def replica():
        write_each(descend, tables, all_reduce("SUM", gradients_of(tables, 20)))
        return all_reduce("SUM", tf.cast(draw([2], 0), tf.float32))

    step, found = tf.function(lambda: strategy.run(replica)), {}
    for word in ("min_tables=4", "max_tables=2", "sum_repeats=false", "max_gathered_bytes=0"):
        (both := Both(strategy, step, settings(word))).compare()
        found[word] = both.collectives, both.details
    return found


def test_the_settings_act(two_workers):
    detail = "{} sparse gradients, {} with repeated ids summed".format
    assert two_workers.call(with_thresholds)[0] == {
        "min_tables=4": (16, []),
        "max_tables=2": (4, [detail(2, 2) + ", and 1 dense sums", detail(1, 1)]),
        "sum_repeats=false": (2, [detail(3, 0) + ", and 1 dense sums"]),
        "max_gathered_bytes=0": (3, [detail(3, 3)]),
    }


def bytes_sent(strategy, rows):
    with strategy.scope():
        tables = [table([8], rows=rows) for _ in range(2)]

    def replica(ids):
        gradients = [
            tf.IndexedSlices(tf.gather(t, ids), ids, tf.constant([rows, 8])) for t in tables
        ]
        write_each(descend, tables, all_reduce("SUM", gradients))

    signature = [tf.TensorSpec([None], tf.int32)]
    step = graphopt.optimize(tf.function(lambda ids: strategy.run(replica, (ids,)), signature))
    batches = tf.range(50), tf.range(500), tf.range(500) % 50
    return [collectives_run(step.get_concrete_function(), [ids], ())[-1][1] for ids in batches]


def test_the_message_grows_with_the_distinct_rows_and_not_with_the_tables(two_workers):
    (few, many, repeated), _ = small = two_workers.call(bytes_sent, 500)
    assert two_workers.call(bytes_sent, 100_000) == small
    assert few == repeated
    for sent, rows in [(few, 100), (many, 1000)]:
        assert 1 <= sent / (rows * (8 * 4 + 8)) <= 17 / 16 + 0.01


def with_an_id_out_of_range(strategy):
    with strategy.scope():
        tables = [table(), table()]

    def replica(ids):
        slices = [tf.IndexedSlices(tf.ones([1, 3]), ids, tf.constant([ROWS, 3])) for _ in tables]
        write_each(descend, tables, all_reduce("SUM", slices))

    both = Both(strategy, tf.function(lambda ids: strategy.run(replica, (ids,))))
    both.compare(tf.constant([ROWS - 1], tf.int64))
    assert both.details == ["2 sparse gradients, 2 with repeated ids summed"]
    for bad in (ROWS, -1, 1 << 40, -(1 << 62)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            both.optimized(tf.constant([bad], tf.int64))


def test_a_bad_id_fails_and_never_reaches_another_table():
    with MirroredWorkers(2) as workers:
        workers.call(with_an_id_out_of_range)


def side_by_side(strategy, write, width):
    """TensorFlow cuts the gradient of over 16 joined tensors with one split."""
    with strategy.scope():
        tables = [table([width]) for _ in range(18)]

    def replica(sizes):
        size = sizes[replica_id()]
        with tf.GradientTape() as tape:
            rows = [tf.gather(each, draw([size], n)) for n, each in enumerate(tables)]
            joined = tf.concat([tf.ones([size, 3]), *rows], 1)
            loss = tf.reduce_sum(tf.sin(joined * tf.range(3.0 + 18 * width) / 50))
        write_each(write, tables, all_reduce("SUM", tape.gradient(loss, tables)))

    both = Both(strategy, tf.function(lambda sizes: strategy.run(replica, (sizes,))))
    for sizes in [(20, 20), (0, 7)]:
        both.compare(tf.constant(sizes))
    cuts = [node for node in both.nodes if node.op == "SplitV" and "graphopt" not in node.name]
    assert not cuts
    return states(strategy, tables)[0]


def add_squares(variable, gradient):
    variable.scatter_add(tf.IndexedSlices(gradient.values**2, gradient.indices))


@pytest.mark.every(2)
@pytest.mark.parametrize(("write", "width"), [(descend, 4), (add_squares, 5), (descend, 1100)])
def test_gradients_that_lie_side_by_side_are_not_cut_apart(two_workers, write, width):
    assert_identical(two_workers.call(side_by_side, write, width))


def with_lengths_that_differ(strategy):
    with strategy.scope():
        tables = [table(), table()]

    def replica(counts):
        slices = [
            tf.IndexedSlices(tf.ones([count, 3]), tf.range(2), tf.constant([ROWS, 3]))
            for count in tf.unstack(counts)
        ]
        write_each(descend, tables, all_reduce("SUM", slices))

    both = Both(strategy, tf.function(lambda counts: strategy.run(replica, (counts,))))
    both.compare(tf.constant([2, 2]))
    before = states(strategy, tables)
    with pytest.raises(tf.errors.OpError, match="a row for each id"):
        both.optimized(tf.constant([1, 3]))
    assert_identical([*before, *states(strategy, tables)])


def test_ids_and_rows_of_different_lengths_fail_even_if_their_totals_agree():
    with MirroredWorkers(1, 2) as workers:
        workers.call(with_lengths_that_differ)


def keys_a_period_apart(strategy):
    def step_of(width):
        with strategy.scope():
            own = table([width])

        def replica():
            rows = tf.IndexedSlices(tf.ones([2, width]), tf.range(2), tf.constant([ROWS, width]))
            write_each(descend, [own], all_reduce("SUM", [rows]))

        return graphopt.optimize(tf.function(lambda: strategy.run(replica)))

    narrow, wide = step_of(4), step_of(6)
    narrow(), wide()
    counters = strategy.extended._collective_keys._instance_key_table
    start = {group: dict(devices) for group, devices in counters.items()}
    narrow()
    for group, devices in start.items():
        counters[group] |= {device: key + _KEY_PERIOD for device, key in devices.items()}
    wide()
    return len(rewrites(wide.report))


def test_a_key_that_comes_round_again_meets_no_message_of_another_shape(two_workers):
    assert two_workers.call(keys_a_period_apart) == [1, 1]
