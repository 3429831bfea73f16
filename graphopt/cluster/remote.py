"""Finds the addresses of a cluster that someone else has started."""

import json
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import wait
from typing import Any

from graphopt.cluster.health import in_background
from graphopt.cluster.slurm import slurm_tasks
from graphopt.cluster.tasks import MIRRORED_JOBS, Cluster, Task
from graphopt.config.cluster import ClusterConfig
from graphopt.errors import ClusterError, ConfigError

_ADDRESS = re.compile(r"(?:(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9a-fA-F:.]+\]):(\d{1,5})")


def find_cluster(config: ClusterConfig) -> tuple[Cluster, Task | None]:
    """The cluster, and which of its tasks this process is, where the environment says so."""
    if config.spec is None:
        return _from_tf_config()
    if config.spec == "slurm":
        return _from_slurm(config)
    if config.spec == "kubernetes":
        return _from_kubernetes(config), None
    return _checked(config.spec, "cluster.spec"), None


def find_workers(config: ClusterConfig) -> tuple[Cluster, Task]:
    """The mirrored workers, with the one that leads first, and which of them this process is."""
    if config.spec not in (None, "slurm"):
        raise ConfigError(
            "a mirrored worker must know which it is: use TF_CONFIG, or cluster.spec=slurm"
        )
    found, own = find_cluster(config)
    if "ps" in found.spec:
        raise ConfigError("cluster.strategy=mirrored has no ps tasks, but TF_CONFIG names some")
    cluster = Cluster({job: found.spec[job] for job in MIRRORED_JOBS if job in found.spec})
    if own is None or own not in cluster.tasks:
        raise ConfigError(
            f"TF_CONFIG's task must be one of its chief and workers, and is {own or 'not given'}"
        )
    if config.workers not in (1, len(cluster.tasks)):
        raise ConfigError(
            f"cluster.workers={config.workers}, but the cluster has {len(cluster.tasks)}; "
            "all take part, so leave it out"
        )
    return cluster, own


def leads(config: ClusterConfig) -> bool:
    """Where several hosts run the same command, only one should record it."""
    if not (config.is_mirrored and config.kind == "remote"):
        return True
    cluster, own = find_workers(config)
    return own == cluster.tasks[0]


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
    addresses, own = slurm_tasks(config.port)
    ps = 0 if config.is_mirrored else config.ps_tasks
    if ps >= len(addresses):
        raise ConfigError(f"cluster.ps={ps} leaves none of Slurm's tasks for a worker")
    cluster = _checked({"ps": addresses[:ps], "worker": addresses[ps:]}, "Slurm")
    return cluster, Task("ps", own) if own < ps else Task("worker", own - ps)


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
