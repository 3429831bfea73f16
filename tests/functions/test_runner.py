"""The runner takes tf.function steps."""

from collections import Counter
from pathlib import Path

import pytest

from graphopt.config.loading import load_run_config
from graphopt.errors import ConfigError, VerificationError, WorkloadError
from graphopt.experiment.runner import Runner

HERE = Path(__file__).parent
FACTORY = ["workload=python", f"workload.factory='{HERE}/models.py:build'"]
QUICK = ["timing.blocks=6", "timing.block_steps=1", "timing.warmup_steps=1"]


def run(*words):
    with Runner() as runner:
        return runner.run(load_run_config([*QUICK, *words]))


def links(measurement):
    return Counter((each.source, each.destination) for each in measurement.transfers)


def test_the_built_in_workload_in_a_loop_on_two_workers():
    small = ["tables=4", "row_scale=0.01", "batch=16", "hidden=[8]", "steps_per_call=2"]
    result = run("workload=criteo_tf2", *(f"workload.{w}" for w in small), "cluster.workers=2")
    assert result.verification.tensors == 1 + 2 * (4 * 2 + 4)  # the loss; weights, accumulators
    assert len(result.optimized.transfers) < len(result.baseline.transfers)
    hosts = {transfer.source for transfer in result.optimized.transfers}
    assert hosts == {"/job:ps/task:0", "/job:ps/task:1", "/job:worker/task:0"}
    assert len(result.optimized.times.by_worker_ms) == 2
    assert len(result.one_host.by_worker_ms) == 2, result.why_no_one_host


def test_a_factory_builds_under_the_strategy_and_its_partitioner():
    result = run(*FACTORY, "workload.shard_bytes=256")
    assert result.verification.tensors == 1 + 4 * 2
    assert result.baseline.stored_bytes == {"/job:ps/task:0": 2048, "/job:ps/task:1": 2048}
    # The least there can be: each ps task gets ids and gradients, and sends rows and "done".
    assert links(result.optimized) == dict.fromkeys(links(result.baseline), 2)
    # Stock sends each table's rows apart. The four share ids and gradients, which go once.
    assert sorted(links(result.baseline).values()) == [2, 2, 4 + 1, 4 + 1]
    assert result.baseline.bytes > 0
    assert result.metrics()["one_host/step_ms"] > 0


def test_a_lost_update_is_caught():
    with pytest.raises(VerificationError, match=r"table_\d.*the update was lost"):
        run(*FACTORY, "+workload.args.lose_an_update=true")


def test_variables_that_outlive_the_factory_are_never_stepped():
    with pytest.raises(WorkloadError, match="share variables"):
        run(*FACTORY, "+workload.args.reuse=true")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["mode=optimize"], "mode=optimize: .*not written to a file"),
        (["output=out"], "output: .*not written to a file"),
        (["timing.trace=true"], "no step trace"),
        (["passes.fuse_and_shard.merge_tables=true"], "variable_partitioner"),
        (["workload.batches=batches.npz"], "makes the dataset"),
        (["cluster=remote", "cluster.spec={ps:['127.0.0.1:1']}"], "cluster=local only"),
    ],
)
def test_settings_for_graphs_are_refused_before_any_work(words, message):
    with pytest.raises(ConfigError, match=message):
        run("workload=criteo_tf2", *words)
