"""Finds the addresses of a cluster that someone else has started."""

import json
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import wait
from typing import Any
from unittest import mock

from graphopt.cluster.health import in_background
from graphopt.cluster.tasks import Cluster, Task
from graphopt.config.cluster import MAX_TASKS, ClusterConfig
from graphopt.errors import ClusterError, ConfigError

_ADDRESS = re.compile(r"(?:(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9a-fA-F:.]+\]):(\d{1,5})")
# A batch script has only the job's variables, while TensorFlow's resolver reads the step's.
_SLURM_STAND_INS = {
    "SLURM_STEP_NODELIST": "SLURM_JOB_NODELIST",
    "SLURM_STEP_TASKS_PER_NODE": "SLURM_TASKS_PER_NODE",
    "SLURM_STEP_NUM_TASKS": "SLURM_NTASKS",
    "SLURM_PROCID": "SLURM_PROCID",
}


def find_cluster(config: ClusterConfig) -> tuple[Cluster, Task | None]:
    """The cluster, and which of its tasks this process is, where the environment says so."""
    if config.spec is None:
        return _from_tf_config()
    if config.spec == "slurm":
        return _from_slurm(config)
    if config.spec == "kubernetes":
        return _from_kubernetes(config), None
    return _checked(config.spec, "cluster.spec"), None


def _checked(spec: Any, source: str) -> Cluster:
    if not isinstance(spec, Mapping) or not spec:
        raise ConfigError(f"{source} must give each job's addresses, as in {{ps: [host:2222]}}")
    seen = set()
    for job, addresses in spec.items():
        if not isinstance(addresses, list):
            raise ConfigError(f"{source}: {job} must be a list of host:port, not {addresses!r}")
        for address in addresses:
            match = _ADDRESS.fullmatch(str(address))
            if not match or not 0 < int(match[1]) < 65536:
                raise ConfigError(f"{source}: {address!r} in {job} is not a host:port")
            if address in seen:
                raise ConfigError(f"{source}: two tasks have the address {address}")
            seen.add(address)
    return Cluster({str(job): list(addresses) for job, addresses in spec.items() if addresses})


def _from_tf_config() -> tuple[Cluster, Task | None]:
    if not os.environ.get("TF_CONFIG"):
        raise ConfigError("cluster=remote needs cluster.spec, or TF_CONFIG in the environment")
    try:
        settings = json.loads(os.environ["TF_CONFIG"])
        spec, task = settings.get("cluster"), settings.get("task")
        own = Task(task["type"], int(task.get("index", 0))) if task else None
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f"TF_CONFIG is not JSON with a cluster and a task: {error}") from None
    return _checked(spec, "TF_CONFIG's cluster"), own


def _from_slurm(config: ClusterConfig) -> tuple[Cluster, Task]:
    import tensorflow as tf

    variables = {}
    for name, stand_in in _SLURM_STAND_INS.items():
        variables[name] = os.environ.get(name) or os.environ.get(stand_in, "")
        if not variables[name]:
            raise ConfigError(f"cluster.spec=slurm needs a Slurm job: {stand_in} is not set")
    try:
        workers = int(variables["SLURM_STEP_NUM_TASKS"]) - config.ps_tasks
        if workers < 1:
            raise ConfigError(
                f"cluster.ps={config.ps_tasks} leaves none of Slurm's tasks for a worker"
            )
        with mock.patch.dict(os.environ, variables):
            resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
                {"ps": config.ps_tasks, "worker": workers},
                port_base=config.port,
                # It lists only the tasks that it can give a GPU to, but need not hand them out.
                gpus_per_node=MAX_TASKS,
                gpus_per_task=1,
                auto_set_gpu=False,
            )
            spec = resolver.cluster_spec().as_dict()
    except (RuntimeError, ValueError) as error:
        raise ConfigError(f"cluster.spec=slurm: {error}") from None
    return _checked(spec, "Slurm"), Task(*resolver.get_task_info())


def _from_kubernetes(config: ClusterConfig) -> Cluster:
    import tensorflow as tf

    try:
        import kubernetes  # type: ignore[import-not-found, unused-ignore]
    except ImportError:
        raise ConfigError("cluster.spec=kubernetes needs `pip install kubernetes`") from None

    def look_up() -> Any:
        kubernetes.config.load_config()  # a kubeconfig, or else the pod's service account
        resolver = tf.distribute.cluster_resolver.KubernetesClusterResolver(
            {job: [selector] for job, selector in config.labels.items()},
            tf_server_port=config.port,
            override_client=kubernetes.client.CoreV1Api(),
        )
        spec = resolver.cluster_spec().as_dict()
        for job, selector in config.labels.items():
            if not spec.get(job):
                raise RuntimeError(f"no pod has the label {selector}")
        return spec

    deadline, problem = time.monotonic() + config.timeout_s, "its API server does not answer"
    while (left := deadline - time.monotonic()) > 0:
        if not wait([answer := in_background(look_up)], left).done:
            break
        if (error := answer.exception()) is None:
            return _checked(answer.result(), "Kubernetes")
        problem = " ".join(str(error).split())[:200]
        if not isinstance(error, RuntimeError):  # which is how a pod that is late shows
            break
        time.sleep(0.5)
    raise ClusterError(f"cannot find the tasks in Kubernetes: {problem}")
