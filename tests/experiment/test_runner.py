import json
from collections import Counter
from contextlib import nullcontext

import pytest
import tensorflow as tf

from graphopt.cluster import devices, session
from graphopt.config.loading import load_run_config
from graphopt.errors import ClusterError, ConfigError, OutputError, WorkloadError
from graphopt.experiment import runner as runner_module
from graphopt.experiment import timing
from graphopt.experiment.result import Speedup, UnwrittenOutput
from graphopt.experiment.runner import Runner
from tests.experiment.support import QUICK, config_for, node_of

PS_0, PS_1, WORKER = "/job:ps/task:0", "/job:ps/task:1", "/job:worker/task:0"
SMALL_CRITEO = ["workload.tables=6", "workload.row_scale=0.01", "workload.batch=32", *QUICK]


@pytest.fixture
def no_cluster(monkeypatch):
    monkeypatch.setattr(runner_module, "LocalCluster", lambda *_: pytest.fail("tasks started"))
    with Runner() as runner:
        yield runner


def test_a_whole_run(runner, tmp_path):
    stages = []
    config = load_run_config([*SMALL_CRITEO, f"output='{tmp_path}/'"])
    result = runner.run(config, lambda stage, done, total: stages.append(stage))
    assert len(result.optimized.transfers) < len(result.baseline.transfers) / 2
    assert result.cluster == {"ps": 2, "worker": 1}
    assert result.speedup.low <= result.speedup.ratio <= result.speedup.high
    assert len(result.baseline.times.all_ms) == len(result.optimized.times.all_ms) == 12
    assert result.synthetic_feeds and not result.emulated_gpus
    assert result.input_hash != result.optimized_hash
    assert stages.index("verify") < stages.index("time")
    assert [str(path) for path in tmp_path.iterdir()] == [result.output]
    figures = ["step_ms", "step_ms_p95", "first_step_s", "transfers", "bytes", "nodes"]
    assert all(result.metrics()[f"optimized/{figure}"] > 0 for figure in figures)


@pytest.mark.parametrize(("high", "written"), [(0.99, False), (1.01, True)])
def test_a_graph_that_was_measured_as_slower_is_not_written(
    run, monkeypatch, tmp_path, high, written
):
    monkeypatch.setattr(timing, "speedup_of", lambda *_: Speedup(0.8, 0.7, high))
    refusal = pytest.raises(UnwrittenOutput, match=r"slower than stock, at 0\.80x")
    with nullcontext() if written else refusal:
        assert run("waits_on_many", f"output='{tmp_path}/'").report.changed
    assert any(tmp_path.iterdir()) == written


def test_transfers_are_those_that_ran(run):
    result = run("lookup", "pipeline=[]", "+workload.args.optimizer=GradientDescent")
    assert result.input_hash == result.optimized_hash
    stock = result.baseline
    assert stock.bytes == result.optimized.bytes
    sent = {transfer.tensor: transfer for transfer in stock.transfers}
    assert stock.counted and stock.stored_bytes == {PS_0: 50 * 4 * 4, PS_1: 4 * 4}
    assert (sent["ids:0"].source, sent["ids:0"].destination) == (WORKER, PS_0)
    assert sent["ids:0"].bytes == 64 * 8
    assert stock.bytes_by_route()[PS_0, WORKER] == 64 * 4 * 4
    assert {transfer.bytes for name, transfer in sent.items() if name[0] == "^"} == {0}


def test_the_dependency_optimizer_can_be_switched_off_for_both(run):
    words = ["pipeline=[]", "verify.enabled=false", "timing.enabled=false"]
    on = run("waits_on_many", *words)
    off = run("waits_on_many", *words, "timing.dependency_optimizer=false")
    assert len(off.baseline.transfers) == len(off.optimized.transfers) > len(on.baseline.transfers)
    assert on.verification is None and on.speedup is None


def test_a_trace_shows_the_ops_of_every_task(run):
    events = json.loads(run("lookup", "timing.trace=true").optimized.trace)["traceEvents"]
    assert {"ResourceSparseApplyAdagrad", "ResourceApplyAdagrad"} <= {e["name"] for e in events}


def test_points_share_the_workload_and_the_tasks(monkeypatch):
    made = Counter()
    for name in ("load_workload", "LocalCluster"):
        real = getattr(runner_module, name)
        monkeypatch.setattr(
            runner_module, name, lambda *a, n=name, r=real: made.update([n]) or r(*a)
        )
    with Runner() as runner:
        runner.run(config_for("lookup"))
        runner.run(config_for("lookup", "pipeline=[]"))
        assert made == {"load_workload": 1, "LocalCluster": 1}
        assert runner.run(config_for("lookup", "cluster.ps=1")).cluster["ps"] == 1
        assert made == {"load_workload": 2, "LocalCluster": 2}


def test_a_graph_is_verified_once_and_timed_each_time(run):
    def verifies(*words):
        stages = []
        result = run("lookup", *words, progress=lambda stage, *_: stages.append(stage))
        assert result.verification and "time" in stages
        return "verify" in stages

    assert verifies("workload.seed=7")
    assert not verifies("workload.seed=7", "passes.fuse_transfers.max_bytes=1000000")
    assert verifies("workload.seed=7", "pipeline=[]")
    assert verifies("workload.seed=7", "verify.steps=4")


def test_optimize_mode_needs_no_cluster(no_cluster, tmp_path):
    result = no_cluster.run(config_for("lookup", "mode=optimize", f"output='{tmp_path}/'"))
    assert result.baseline.transfers and not result.baseline.counted and not result.cluster
    assert "speedup" not in result.metrics()
    with tf.Graph().as_default():
        tf.compat.v1.train.import_meta_graph(result.output)


def test_mistakes_come_before_the_cluster(no_cluster, tmp_path):
    file = tmp_path / "file"
    file.write_text("kept")
    with pytest.raises(OutputError):
        no_cluster.run(config_for("lookup", f"output='{file}/out.meta'"))
    with pytest.raises(ConfigError, match=r"cluster\.gpus is 1, but the graph uses 2"):
        no_cluster.run(config_for("two_gpus", "cluster.gpus=1"))
    with pytest.raises(WorkloadError, match=r"\(WriteFile\), which writes files"):
        no_cluster.run(config_for("saves", f"+workload.args.path='{file}'"))
    assert file.read_text() == "kept"


def test_a_dataset_may_be_cached_in_memory_but_not_in_the_users_files(run, tmp_path):
    with pytest.raises(WorkloadError, match=r"\(CacheDataset\w*\), which writes files"):
        run("caches", f"+workload.args.path='{tmp_path}/cache'")
    assert run("caches", "+workload.args.path=''").verification


def test_a_failing_step_gets_a_short_error(run):
    with pytest.raises(
        WorkloadError, match=r"stock graph failed: .*7 is not in \[0, 3\)"
    ) as caught:
        run("bad_id")
    assert "\n" not in str(caught.value)


@pytest.fixture
def last_states(monkeypatch):
    """Each stepper's state as its session closes."""
    states = []

    def observe(self, trace, real=session._SessionStepper.observe):
        for worker in self.workers:
            worker(0)
        states.append(self.get_state())
        return real(self, trace)

    monkeypatch.setattr(session._SessionStepper, "observe", observe)
    return states


def test_workers_step_at_once_on_the_same_state(run, last_states):
    result = run("counter", "cluster.workers=3")
    for state in last_states[:2]:  # three verified steps, then one by each worker
        assert state["count"] == state["total"] == len(state["table (keys)"]) == 6
    assert result.cluster["worker"] == len(result.optimized.times.worker_medians_ms) == 3
    assert result.metrics()["baseline/worker_2/step_ms"] > 0


def test_a_workers_own_variables_are_initialised_and_kept_apart(run, last_states):
    run("counts_on_the_worker", "cluster.workers=2", "timing.enabled=false")
    assert last_states == [{"own": 4, "shared": 5}] * 2


def test_a_workers_copy_runs_on_that_worker(run, monkeypatch):
    copies, real = [], session.worker_copy
    monkeypatch.setattr(session, "worker_copy", lambda *a: copies.append(real(*a)) or copies[-1])
    run("calls_a_function", "cluster.workers=2", "timing.one_host=false")
    for copy in copies:
        tasks = {str(devices.task_of(node.device)) for node in devices.all_nodes(copy)}
        assert "/job:worker/task:1" in tasks and WORKER not in tasks
    assert len(copies) == 2


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="it has real GPUs")
class TestWithoutGpus:
    @staticmethod
    def onto_streams(graph_def):
        devices.spread_gpus(graph_def, 2)
        node_of(graph_def, "tower_1").device = f"{WORKER}/device:GPU:3"

    def test_each_logical_gpu_is_a_device_of_its_own(self, run, plant):
        plant(self.onto_streams, streams_per_gpu=2)
        result = run("two_gpus", "pipeline=[]", "timing.trace=true")
        assert result.emulated_gpus and result.verification
        assert ran_on(result.baseline, "tower_0") == "CPU:1"
        assert ran_on(result.baseline, "tower_1") == "CPU:3"  # stream 0 of the second GPU
        assert ran_on(result.optimized, "tower_1") == "CPU:4"

    def test_a_missing_stream_is_found_before_the_first_step(self, run, cluster):
        with pytest.raises(ClusterError, match=rf"needs GPU:1 on {WORKER} at 127.*cluster.gpus=2"):
            run("two_gpus", spec=cluster.spec)

    def test_soft_placement_cannot_hide_a_missing_stream(self, run, cluster, monkeypatch):
        monkeypatch.setattr(devices, "check_devices", lambda *_: False)
        with pytest.raises(ClusterError, match=r"nothing ran on .*GPU:\d.*moved to .*CPU:0"):
            run("two_gpus", spec=cluster.spec)


def ran_on(measurement, node):
    events = json.loads(measurement.trace)["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    (pid,) = {e["pid"] for e in events if e["ph"] == "X" and e["args"]["name"] == node}
    return names[pid].split()[0].rpartition("device:")[2]
