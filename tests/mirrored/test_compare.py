"""`graphopt.compare` on one host and on mirrored workers. See tests/functions for ps tasks."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.comparison import steps
from graphopt.config.registry import registered
from graphopt.errors import ClusterError, ConfigError, VerificationError, WorkloadError
from tests.mirrored import models
from tests.mirrored.models import BATCH, ROWS, TABLES, bits, step_and_tables
from tests.mirrored.support import compare

IDS = np.arange(BATCH)
LAST = "coalesce_control"


def on_one_host(dropout=0.0):
    return step_and_tables(tf.distribute.get_strategy(), dropout)


def through_iterator(step):
    return tf.function(lambda iterator: step(next(iterator)))


def test_a_batch_is_verified_and_every_bit_restored(capsys):
    step, tables = on_one_host(dropout=0.5)
    tables[0][ROWS - 1].assign([np.nan, -0.0, np.inf, 1e-42])
    calls, before = [], bits(tables)

    @tf.function
    def counted(ids):
        tf.numpy_function(lambda: calls.append(None), [], [])
        return step.python_function(ids)

    result = compare(counted, (IDS,))
    assert bits(tables) == before and result.verification.tensors == 1 + TABLES
    assert result.speedup.low <= result.speedup.ratio <= result.speedup.high
    printed = capsys.readouterr().out
    assert f"{result.speedup.ratio:.2f}x (95% interval" in printed
    assert f"It took {len(calls)} steps on your variables, which were then restored" in printed


def test_an_iterator_is_only_timed_and_may_run_out():
    step, tables = on_one_host()
    before, step = bits(tables), through_iterator(step)
    result = compare(step, (iter(models.batches()),))
    assert result.speedup and not result.verification and "Not verified" in str(result)
    with pytest.raises(WorkloadError, match="ran out after 5 steps"):
        compare(step, (iter(models.batches().take(5)),))
    assert bits(tables) == before


def test_a_wrong_rewrite_is_caught_and_undone(monkeypatch):
    monkeypatch.setitem(registered(), LAST, registered()[LAST])  # to put it back
    models.lose_an_update()
    step, tables = on_one_host()
    before = bits(tables)
    with pytest.raises(VerificationError, match="the update was lost"):
        compare(step, (IDS,))
    assert bits(tables) == before


def test_gathering_rows_in_one_step_does_not_make_the_other_copy_the_table(monkeypatch):
    table, copied = tf.Variable(tf.ones([4096, 4])), []

    def gather_rows(graph, settings, report):
        for old in [node for node in graph if node.op == "GatherV2"]:
            read, ids = old.inputs[0].node, old.inputs[1]
            build = graphopt.Builder(graph, old.name, graphopt.placement(graph)[old])
            rows = build.node("ResourceGather", read.inputs[0], ids, dtype=old.output().dtype)
            report.rewrote("planted", old.name)
            graph.replace({old: rows})

    def read_is_a_copy():
        return not np.shares_memory(*(memoryview(table.read_value()) for _ in range(2)))

    monkeypatch.setitem(registered(), LAST, replace(registered()[LAST], function=gather_rows))
    monkeypatch.setattr(steps, "device_waiter", lambda: lambda: copied.append(read_is_a_copy()))
    assert compare(lambda ids: tf.gather(table.value(), ids), (IDS,)).verification
    assert sum(copied) == len(copied) / 2  # after each optimized step, and no stock one
    assert not read_is_a_copy()


def test_a_lookup_table_that_cannot_be_restored_is_not_trained_on_one_batch():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def step(ids):
        table.insert(ids, table.lookup(ids) + 1)

    with pytest.raises(ConfigError, match="writes to a lookup table"):
        compare(step, (IDS,))
    assert table.size() == 0
    result = compare(through_iterator(step), (iter(tf.data.Dataset.from_tensors(IDS).repeat()),))
    assert table.lookup(tf.constant(0, tf.int64)) == result.steps
    assert "stand as training" in str(result)


def test_it_takes_no_step_when_disabled(monkeypatch):
    monkeypatch.setenv("GRAPHOPT_DISABLE", "1")
    result = compare(pytest.fail)
    assert "GRAPHOPT_DISABLE" in str(result) and result.log_to_mlflow() is None


def test_the_result_goes_to_a_new_run_or_the_active_one(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/runs.db")
    monkeypatch.chdir(tmp_path)
    result = compare(on_one_host()[0], (IDS,))
    new = result.log_to_mlflow()
    import mlflow

    assert mlflow.get_run(new).data.metrics["speedup"] == result.speedup.ratio
    with mlflow.start_run() as active:
        assert result.log_to_mlflow() == active.info.run_id
    logged = mlflow.get_run(active.info.run_id).data
    assert logged.metrics["graphopt/baseline/step_ms"] == result.stock.median_ms
    assert logged.tags["graphopt/verified"] == "true"


def compare_own_batch(strategy):
    step, tables = step_and_tables(strategy, dropout=0.25)
    ids = strategy.experimental_distribute_values_from_function(
        lambda context: tf.range(BATCH + context.replica_id_in_sync_group)
    )
    before = bits(tables)
    result = compare(step, (ids,))
    assert bits(tables) == before and result.verification
    assert "fuse_collectives" in result.report.in_one_line()
    iterator = iter(strategy.distribute_datasets_from_function(lambda _: models.batches()))
    assert compare(through_iterator(step), (iterator,)).speedup and bits(tables) == before
    step(ids)  # the job goes on
    return result.speedup, result.is_first_worker, bits(tables)


@pytest.mark.parametrize("kind", ["one device", "central storage"])
def test_the_strategies_that_keep_one_copy(kind):
    central = tf.distribute.experimental.CentralStorageStrategy
    strategy = tf.distribute.OneDeviceStrategy("CPU:0") if kind == "one device" else central()
    step, tables = step_and_tables(strategy)
    before = bits(tables)
    with strategy.scope():
        assert compare(step, (IDS,)).verification.tensors == 1 + TABLES
    assert bits(tables) == before


def test_two_devices_of_one_host():
    with graphopt.MirroredWorkers(1, gpus=2) as workers:
        (before,) = workers.call(lambda _: set(sys.modules))
        workers.call(compare_own_batch)
        (after,) = workers.call(lambda _: set(sys.modules))
    assert "graphopt.comparison" in after - before
    assert not {"mlflow", "matplotlib", "scipy", "jinja2"} & (after - before)


def test_two_workers_agree_and_one_alone_does_not_wait_for_ever():
    def only_the_first(strategy):
        step, _ = step_and_tables(strategy)
        if not strategy.cluster_resolver.task_id:
            compare(step, (IDS,), timeout_s=1)

    with graphopt.MirroredWorkers(2) as workers:
        speedups, firsts, states = zip(*workers.call(compare_own_batch), strict=True)
        assert speedups[0] == speedups[1] and states[0] == states[1] and firsts == (True, False)
        with pytest.raises(ClusterError, match=r"task:1 at \S+ did not come this far"):
            workers.call(only_the_first)
