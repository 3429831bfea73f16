"""Takes a workload through the stages of a run, and keeps what the next run can use again."""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Self

from graphopt.cluster.devices import Needs
from graphopt.cluster.local import LocalCluster, start_launcher
from graphopt.cluster.remote import find_cluster
from graphopt.cluster.tasks import Cluster
from graphopt.config.cluster import ClusterConfig
from graphopt.config.run import RunConfig
from graphopt.errors import OutputError, VerificationError, WorkloadError
from graphopt.experiment import summary
from graphopt.experiment.graph_trial import GraphTrial
from graphopt.experiment.measuring import measure, target_of, watch
from graphopt.experiment.mirrored_run import run_mirrored
from graphopt.experiment.result import (
    Progress,
    RunResult,
    UnwrittenOutput,
    Verification,
    no_progress,
)
from graphopt.experiment.strategy_run import run_on_coordinator
from graphopt.experiment.trial import Trial
from graphopt.experiment.verify import wire_type
from graphopt.workloads import StrategyWorkload, Workload, load_workload


class Runner:
    """`with Runner() as runner: runner.run(config)`, as often as a sweep has points.

    Runs share the built workload and the local cluster for as long as those fit, but no state.
    A graph that has passed verification there is not verified again.
    """

    def __init__(self) -> None:
        self.workload: Workload | StrategyWorkload | None = None  # the last run's
        self._loaded_for: object = None
        self._local: tuple[object, LocalCluster] | None = None  # with what it was started for
        self._tasks = ExitStack()
        self._verified: dict[str, Verification | None] = {}  # of this workload

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_cluster()

    def run(
        self, config: RunConfig, progress: Progress = no_progress, write: bool = True
    ) -> RunResult:
        """Raises GraphOptError if the run fails. The runner can then still be used.

        With `write=False`, `output=` is checked but not written.
        """
        runs, remote = config.mode == "benchmark", None
        if runs and config.cluster.kind == "remote" and not config.cluster.is_mirrored:
            remote, _ = find_cluster(config.cluster)
        elif runs:
            start_launcher()  # it imports TensorFlow while the workload is built
        progress("load", 0, None)
        workload = self._load(config, remote)
        if config.cluster.is_mirrored:
            return run_mirrored(workload, config, progress)
        if isinstance(workload, StrategyWorkload):
            return run_on_coordinator(config, progress)
        if config.output:
            workload.form.destination(Path(config.output))
        progress("optimize", 0, None)
        trial: Trial = GraphTrial(workload, config)
        result = trial.outline()
        if runs:
            needs = trial.needs()
            progress("start the cluster", 0, None)
            try:
                cluster = remote or self._local_cluster(needs, config.cluster)
                key = _verification_key(result, needs, cluster, config)
                result = replace(result, verification=self._verified.get(key))
                watchdog = watch(cluster, needs, config.cluster.timeout_s)
                result = measure(trial, result, needs, watchdog, config, progress)
                self._verified[key] = result.verification
            except VerificationError, WorkloadError:
                raise
            except BaseException:  # a task may be lost, or still busy with a step
                self._stop_cluster()
                raise
        if config.output and write:
            try:
                _refuse_if_slower(result)
                result = replace(result, output=str(trial.write(Path(config.output))))
            except OutputError as error:
                raise UnwrittenOutput(str(error), result) from None
        return result

    def _load(self, config: RunConfig, remote: Cluster | None) -> Workload | StrategyWorkload:
        target = target_of(config, remote)
        key = (deepcopy(config.workload), target)
        if self.workload is None or self._loaded_for != key:
            self.workload, self._loaded_for = load_workload(config.workload, target), key
            self._verified.clear()
        return self.workload

    def _local_cluster(self, needs: Needs, config: ClusterConfig) -> Cluster:
        devices = (needs.jobs, needs.gpus, needs.streams)
        key = (devices, tuple(config.op_libraries))  # both are set when a task starts
        if self._local is None or self._local[0] != key:
            self._stop_cluster()
            tasks = LocalCluster(*devices, config.timeout_s, config.op_libraries)
            self._local = key, self._tasks.enter_context(tasks)
        return self._local[1]

    def _stop_cluster(self) -> None:
        self._local = None
        self._tasks.close()


def _refuse_if_slower(result: RunResult) -> None:
    if result.speedup and summary.is_slower(result):
        raise OutputError(
            "output was not written: the optimized graph is slower than stock, at "
            f"{summary.interval(result.speedup)}. timing.enabled=false writes it anyway"
        )


def _verification_key(result: RunResult, needs: Needs, cluster: Cluster, config: RunConfig) -> str:
    """All but the workload that a verification's outcome depends on."""
    settings = config.verify, config.timing.dependency_optimizer, wire_type(config)
    return repr((result.optimized_hash, needs, cluster.spec, settings))
